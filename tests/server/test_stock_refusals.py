"""Bad input, on every stock route that it can reach. Each refusal names its cause and leaves the model as it was."""

import base64
import contextlib
import pickle

import pytest
import torch

from tests.server.harness import NORM, Q
from tests.server.senders import TensorSender, flatten, post_later, regaining_its_memory, serialize, transaction
from tests.server.stock import (
    SENDERS,
    TRANSPORTS,
    accepted,
    checksum,
    connect,
    each_layout,
    each_tp,
    norm,
    ranks,
    refused,
)


def spoiled(tensor, value, at=-1):
    tensor = tensor.clone()
    tensor.view(-1)[at] = value
    return tensor


def faults(tensors):
    """A whole model with one thing wrong, and the words that its refusal must have."""
    q = tensors[Q]
    prefixed = {f"policy.{name}" if "norm" in name else name: tensor for name, tensor in tensors.items()}
    return [
        (tensors | {NORM: torch.ones(7)}, NORM, "(64,)", "(7,)"),
        (tensors | {Q: torch.cat([q, q])}, Q, "(64, 64)", "(128, 64)"),
        (tensors | {Q: q[:32]}, Q, "(64, 64)", "(32, 64)"),
        (tensors | {Q: q.flatten()}, Q, "(4096,)"),
        (prefixed, "policy.model.layers.0.input_layernorm.weight (nearest: model.layers.0.input_layernorm.weight)"),
        # At TP 2, each of these lies in the half of one rank.
        (tensors | {Q: spoiled(q, torch.nan)}, Q, "NaN"),
        (tensors | {Q: spoiled(q, -torch.inf, at=0)}, Q, "infinity"),
        (tensors | {Q: spoiled(q.double(), 1e300)}, Q, "infinity"),
        (tensors | {Q: q.to(torch.int8)}, Q, "int8"),
    ]


@contextlib.contextmanager
def unchanged(server):
    before = checksum(server), server.status()["digest"]
    yield
    assert (checksum(server), server.status()["digest"]) == before
    server.assert_serves(server.start)


@each_layout
@pytest.mark.parametrize("route", SENDERS)
def test_a_wrong_tensor_is_refused_and_the_sender_can_go_on(server, route, b):
    with connect(server, route) as sender:
        with unchanged(server):
            for tensors, *words in faults(b.tensors):
                refused(sender.send(tensors, weight_version="b"), *words, 'Version "a" is still being served')
        accepted(sender.send(b.tensors, weight_version="b"))
    server.assert_serves(b)


@each_tp
@pytest.mark.parametrize("route", TRANSPORTS)
def test_a_wrong_tensor_takes_its_transaction_with_it(server, route, b):
    with connect(server, route) as sender, unchanged(server):
        for tensors, *words in faults(b.tensors):
            server.ok("/begin_weight_update")
            accepted(sender.send(norm(b), weight_version="b"))
            refused(sender.send(tensors), *words)
            refused(server.post("/end_weight_update"), *words)


@each_tp
def test_an_exchange_is_a_whole_checkpoint_unless_a_transaction_is_open(server, b):
    tensors = {name: tensor for name, tensor in b.tensors.items() if ".layers.1." not in name}
    with unchanged(server):
        refused(connect(server, "ipc-0.4.2").send(tensors), "missing", "model.layers.1.")


@each_tp
@pytest.mark.parametrize("route", TRANSPORTS)
def test_a_label_has_a_limit(server, route, b):
    with connect(server, route) as sender, unchanged(server):
        refused(sender.send(b.tensors, weight_version="v" * 257), "weight_version", "256")
        refused(server.post("/update_weight_version", new_version="v" * 257), "256")


@each_tp
@pytest.mark.parametrize("route", TRANSPORTS)
def test_a_bucket_is_refused_while_a_publisher_holds_the_transaction(server, route, b):
    server.ok("/publish_weights", source={"type": "disk", "path": b.path}, commit=False, owner="the other trainer")
    with connect(server, route) as sender, unchanged(server):
        refused(sender.send(b.tensors), "the other trainer")
        refused(server.post("/begin_weight_update"), "the other trainer")
        server.ok("/abort_weight_update")
        accepted(sender.send(server.start.tensors))
        server.publish(server.start)


@each_tp
def test_a_server_without_a_draft_says_so(server, b):
    with unchanged(server):
        refused(server.post("/begin_weight_update", selector="draft"), "no draft")
        refused(server.post("/weights_checker", action="reset_tensors", selector="draft"), "no draft")
        for route in ("tensor", "broadcast"):
            with connect(server, route) as sender:
                refused(sender.send(norm(b), selector="draft"), "no draft")
                assert server.status()["groups"] == ([sender.name] if route == "broadcast" else [])


class Touch:
    """Unpickling it would create a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def send_bytes(server, payloads, **fields):
    encoded = [base64.b64encode(payload).decode() for payload in payloads]
    return server.post(TensorSender.route, serialized_named_tensors=encoded, **fields)


@each_tp
def test_a_payload_that_is_not_tensors(server, b, tmp_path):
    size, weight = ranks(server), b.tensors[NORM]
    cut, outside = flatten(norm(b)), flatten(norm(b))
    cut["flattened_tensor"] = cut["flattened_tensor"][:-2].clone()
    outside["metadata"][0].start_idx = 10**6
    values = [None, 7, {NORM: weight}, [(NORM, "text")], [(7, weight)], [(NORM,)], Touch(tmp_path / "touched")]
    values += [[(NORM, weight.to("meta"))], [(NORM, weight.to_sparse())], cut, outside]
    payloads = [b"plain text", b"", pickle.dumps([(NORM, weight)])[:-20], *map(pickle.dumps, values)]
    with unchanged(server):
        for payload in payloads:
            for load_format in (None, "flattened_bucket"):
                refused(send_bytes(server, [payload] * size, load_format=load_format), "serialized_named_tensors")
        good = serialize([(NORM, weight)], by_value=True)
        for count in (0, size + 1):
            refused(send_bytes(server, [good] * count), f"each of {size} ranks, got {count}")
        refused(send_bytes(server, [good] * (size - 1) + [b"plain text"]), "serialized_named_tensors")
        refused(send_bytes(server, [good] * size, load_format="flat"), "'flat'", "direct", "flattened_bucket")
        refused(send_bytes(server, [good] * size, load_format="os.getcwd"), "'os.getcwd'")
        assert server.post(TensorSender.route, serialized_named_tensors=["not base64!"]).is_client_error
    assert not (tmp_path / "touched").exists()


@each_tp
def test_a_handle_to_memory_that_is_gone(server, b):
    payloads = []
    for _ in range(ranks(server)):
        payloads.append(serialize(list(norm(b).items())))
        pickle.loads(payloads[-1])
    with unchanged(server):
        refused(send_bytes(server, payloads), "serialized_named_tensors")


@each_tp
@pytest.mark.parametrize("route", ["tensor", "flat-tensor"])
def test_a_bucket_that_is_refused_unread_gives_its_memory_back_to_the_sender(server, b, route):
    sender = connect(server, route)
    with unchanged(server), regaining_its_memory():
        refused(sender.send({NORM: b.tensors[NORM].clone()}, weight_version="x" * 10_000), "weight_version")
        refused(sender.send({NORM: b.tensors[NORM].clone()}, load_format="flat"), "'flat'")
        for count in {1, 5} - {ranks(server)}:
            for_others = TensorSender(server.url, count, flattened=route == "flat-tensor")
            refused(for_others.send({NORM: b.tensors[NORM].clone()}), f"got {count}")
        server.ok("/begin_weight_update")
        server.ok("/abort_weight_update")
        refused(sender.send({NORM: b.tensors[NORM].clone()}), "is over")
        server.post("/end_weight_update")


@each_tp
def test_lists_that_do_not_describe_a_bucket(server, b):
    bucket = {NORM: b.tensors[NORM], Q: b.tensors[Q]}
    with unchanged(server):
        with connect(server, "broadcast") as sender:
            refused(sender.send(bucket, names=[NORM]), "differ in length", "1, 2 and 2")
            refused(server.post(sender.route, **sender.request(bucket) | {"group_name": "x"}), "'x'", sender.name)
            refused(sender.send(bucket, load_format="flat"), "'flat'", "flattened_bucket")
        # With no sizes the bytes cannot be taken. The sender gets out of its collective because the group closes.
        for fields, word in [
            ({"dtypes": ["bfloat16"]}, "differ in length"),
            ({"dtypes": ["bfloat16", "bf16"]}, "'bf16'"),
            ({"shapes": [[64], [-64, 64]]}, "negative"),
            ({"shapes": [[64], [2**62, 64]]}, "at most"),
        ]:
            with connect(server, "broadcast") as sender:
                refused(sender.send(bucket, **fields), word, "form it again")
                assert server.status()["groups"] == []


@each_tp
def test_an_exchange_that_breaks_the_protocol(server, b, tmp_path):
    sender, buffer = connect(server, "ipc-0.4.2"), torch.zeros(256, dtype=torch.uint8)
    entry = {"name": NORM, "dtype": torch.bfloat16, "shape": (64,), "offset": 0}

    def handle():
        return serialize(torch.multiprocessing.reductions.reduce_tensor(buffer))

    scripts = [
        ([lambda: b"plain text"], "protocol"),
        ([lambda: pickle.dumps(None)], "protocol"),
        ([lambda: pickle.dumps(Touch(tmp_path / "touched"))], "protocol"),
        ([handle, lambda: pickle.dumps([{"name": NORM}])], "protocol"),
        ([handle, lambda: pickle.dumps([entry | {"offset": 200}])], NORM),
        ([handle, lambda: pickle.dumps([entry | {"offset": -128}])], NORM),
        ([handle, lambda: pickle.dumps([entry]), lambda: pickle.dumps(RuntimeError("a worker failed"))], "gave up"),
    ]
    with unchanged(server):
        for messages, word in scripts:
            with sender.sockets() as (handles, sockets):
                reply = post_later(server.url, sender.route, zmq_handles=handles)
                for message in messages:
                    for each in sockets:
                        each.send(message())
                    answers = [each.recv() for each in sockets]
                assert all(word in answer.decode() for answer in answers)
                refused(reply.result(), word)
        refused(server.post(sender.route, zmq_handles={"GPU-1": "ipc://@nobody"}), "CPU-0", "GPU-1")
        refused(server.post(sender.route, zmq_handles=dict.fromkeys(handles, "inproc://x")), "ipc://")
        refused(server.post(sender.route, zmq_handles=dict.fromkeys(handles, "ipc://" + "x" * 200)), "zmq_handles")
    assert not (tmp_path / "touched").exists()


def test_a_refusal_on_one_replica_holds_back_the_other(dp2, b):
    sender, bad = connect(dp2, "tensor"), {NORM: spoiled(b.tensors[NORM], torch.nan)}
    with unchanged(dp2):
        refused(sender.send_per_rank([norm(b), bad]), NORM)
        with pytest.raises(RuntimeError, match=NORM), transaction(dp2.url):
            refused(sender.send_per_rank([bad, norm(b)]), NORM)
