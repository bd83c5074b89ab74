"""A stock client, a client of whole updates and an operator make their calls in any order, and may die at any time."""

import itertools

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from safetensors.torch import save_file

from tests import machine, toy
from tests.standin import StandIn

BUCKETS = 3
FRAMES = {
    "begin": ("/begin_weight_update", "/end_weight_update"),
    "pause": ("/pause_generation", "/continue_generation"),
}


class Model:
    """Versions are numbers. What was acknowledged last is served, or one that has arrived whole since."""

    def __init__(self):
        self.served, self.previous, self.whole = 0, None, set()

    def observe(self, version):
        if version != self.served:
            assert version in self.whole
            self.previous, self.served, self.whole = self.served, version, self.whole - {version}

    def roll_back(self):
        self.served, self.previous = self.previous, None


class TwoClients(RuleBasedStateMachine):
    def __init__(self, server, frame, folder, seen):
        super().__init__()
        self.server, self.frame, self.folder, self.seen = server, frame, folder, seen
        self.model, self.versions, self.tokens = Model(), itertools.count(1), {}
        self.scripts = {"stock": None, "whole": None}
        self.teardown()
        server.post("/publish_weights", {"source": self.saved(0), "version": "0"}).raise_for_status()

    def teardown(self):
        for path, body in (("/end_weight_update", {"abort": True}), ("/abort_weight_update", {})):
            self.server.post(path, body).raise_for_status()
        self.server.post("/continue_generation").raise_for_status()

    def saved(self, version):
        save_file(toy.weights(version), path := self.folder / f"{version}.safetensors")
        return {"type": "disk", "path": str(path)}

    def acknowledged(self, version, case):
        self.serves_one_version_under_its_label()
        assert self.model.served == version
        self.seen.add(case)

    def stock_update(self, version, spoiled, retries):
        """Stops after each call. A client that meets a refusal sends the bucket again, or gives up."""
        (begin, end), pairs = FRAMES[self.frame], list(toy.weights(version).items())
        if not self.server.post(begin).is_success:
            return
        for index in range(BUCKETS):
            yield
            bucket = dict(pairs[index::BUCKETS])
            if index == spoiled:
                bad = bucket | {name: tensor / 0 for name, tensor in list(bucket.items())[-1:]}
                assert self.server.send(bad, weight_version=str(version)).status_code == 400
                yield
            reply = (retries or index != spoiled) and self.server.send(bucket, weight_version=str(version))
            if not (reply and reply.is_success):
                self.seen.add("late bucket" if reply and "is over" in reply.text else "gave up")
                self.server.post(end)
                return
        self.model.whole.add(version)
        yield
        was_open = self.server.service.stock.session
        reply = self.server.post(end)
        # Without an open transaction, an update under a pause was committed earlier, and may have been replaced since.
        if reply.is_success and was_open:
            self.acknowledged(version, "stock")
        elif reply.is_success:
            assert version not in self.model.whole

    def whole_update(self, version, route):
        source, label = self.saved(version), str(version)
        self.model.whole.add(version)
        self.serves_one_version_under_its_label()
        if route == "disk":
            body = {"model_path": source["path"], "weight_version": label}
            reply = self.server.post("/update_weights_from_disk", body, client="another")
        else:
            body = {
                "source": source,
                "version": label,
                "transaction": f"{id(self)}-{label}",
                "commit": route == "publish",
            }
            reply = self.server.post("/publish_weights", body)
        if reply.is_success and route == "vote":
            self.model.whole.remove(version)
            yield
            self.model.whole.add(version)
            reply = self.server.post("/commit_weight_update", {"transaction": body["transaction"]})
        if reply.is_success:
            self.acknowledged(version, route)
        else:
            self.model.whole.remove(version)
            self.seen.add(reply.status_code)

    @precondition(lambda self: not self.scripts["stock"])
    @rule(spoiled=st.sampled_from([None, None, *range(BUCKETS)]), retries=st.booleans())
    def start_stock(self, spoiled, retries):
        self.scripts["stock"] = self.stock_update(next(self.versions), spoiled, retries)
        self.go_on("stock", 2)

    @precondition(lambda self: not self.scripts["whole"])
    @rule(route=st.sampled_from(["disk", "publish", "vote"]))
    def start_whole(self, route):
        self.server.status()  # As a publisher does. It may commit a complete update under a pause.
        self.scripts["whole"] = self.whole_update(next(self.versions), route)
        self.go_on("whole", 1)

    @precondition(lambda self: any(self.scripts.values()))
    @rule(client=st.sampled_from(["stock", "stock", "whole"]), calls=st.integers(1, 4))
    def go_on(self, client, calls):
        for _ in range(calls):
            if self.scripts[client] and next(self.scripts[client], "done"):
                self.scripts[client] = None
            self.serves_one_version_under_its_label()

    @rule(event=st.sampled_from(["stock", "whole", "abort", "silence", "rollback"]))
    def trouble(self, event):
        if event in self.scripts:
            self.scripts[event] = None
        elif event == "abort":
            self.server.post("/abort_weight_update", client="an operator").raise_for_status()
        elif event == "silence":
            self.server.fall_silent()
        else:
            self.server.status()
            self.serves_one_version_under_its_label()
            if self.model.previous is not None and self.server.post("/rollback_weights").is_success:
                self.model.roll_back()
                self.seen.add("rolled back")

    @invariant()
    def serves_one_version_under_its_label(self):
        ((label, token),) = self.server.serving()
        if label not in self.tokens:
            self.tokens[label] = toy.token(toy.weights(int(label)), self.server.ranks[0].model.kind, self.server.tp)
        assert token == self.tokens[label]
        assert self.server.service.known_status().version == label
        self.model.observe(int(label))


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize(
    "options",
    [{"tp": 2}, {"replicas": 2, "kind": "derived", "commit": "copy"}],
    ids=["two ranks", "two replicas, by the loader"],
)
def test_one_published_version_is_served_and_no_acknowledged_one_is_lost(frame, options, tmp_path):
    cases = {"stock", "disk", "publish", "vote", 409, "gave up", "late bucket", "rolled back"}
    with StandIn(timeout=300, **options) as server:
        machine.explore(lambda seen: TwoClients(server, frame, tmp_path, seen), 4, 40, cases)
