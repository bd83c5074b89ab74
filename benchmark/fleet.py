"""Four real servers on one node."""

from benchmark import rig
from benchmark.rig import heading, judge, ms, show
from benchmark.stock import Stock
from liveweights import Publisher

SERVERS, ROUNDS = 4, 7


def main():
    path, versions = rig.smollm()
    heading(f"{SERVERS} servers on one node, from the trainer until all serve")
    with rig.servers(path, "--max-total-tokens=1024", stock=SERVERS, ours=SERVERS) as servers:
        urls, receipts = [server.url for server in servers], []
        with Stock(*urls[:SERVERS]) as stock, Publisher(urls[SERVERS:]) as publisher:
            ways = {f"stock by {name}": way for name, way in stock.ways.items()}
            ways["liveweights"] = lambda tensors: receipts.append(publisher.publish(tensors))
            took = rig.race({name: lambda n, way=way: way(versions[n % 2]) for name, way in ways.items()}, ROUNDS)
            assert publisher.verify(versions[ROUNDS % 2]) == []
    for name, seconds in took.items():
        show(name, ms(seconds))
    ours = took.pop("liveweights")
    judge(f"against {min(took, key=took.get)}", min(took.values()) / ours, at_least=3)
    copies = receipts[-1].bytes_sent / rig.nbytes(versions[0])
    judge("copies of the update that the trainer sends", copies, at_most=1.2, form="{:.3f}")


if __name__ == "__main__":
    main()
