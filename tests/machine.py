"""A state machine over release, resume, update, abort, rollback, pause and generate, for any server.

After every step the server answers with exactly the weights that it should have, or with the 503.
"""

import itertools

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from liveweights.core import digest
from liveweights.errors import UpdateRefused
from liveweights.protocol import TAGS

VERSIONS = st.integers(0, 2)
SOME_TAGS = st.none() | st.lists(st.sampled_from(TAGS), min_size=1, max_size=2)


def run(subject, examples, steps, cases):
    """Goes on to the next seed until all these cases have come up. `subject` has:

    - `versions`, three checkpoints as tensors, and `folders`, the same on disk;
    - `publisher`, and `post(path, body)`;
    - `generate()`, a response, and `check(answer, tensors)`, which asserts that these weights gave that answer.
    """
    explore(lambda seen: Machine(subject, seen), examples, steps, cases)


def explore(make, examples, steps, cases):
    """`make` gets the set to which its machine adds the cases that come up."""
    seen = set()
    # A failure is shown as it happened: shrinking would take too long on a server.
    limits = settings(
        max_examples=examples,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    # Hypothesis also draws on constants of the loaded modules, so one seed does not always give the same steps.
    for number in range(12):
        run_state_machine_as_test(seed(number)(lambda: make(seen)), settings=limits)
        if seen >= cases:
            break
    assert seen >= cases


class Machine(RuleBasedStateMachine):
    def __init__(self, subject, seen):
        super().__init__()
        self.subject, self.publisher, self.seen = subject, subject.publisher, seen
        self.names, self.labels = sorted(subject.versions[0]), map(str, itertools.count(1))
        self.teardown()
        self.publisher.publish(subject.versions[0], "0")
        self.publisher.sleep(["cuda_graph"])
        self.publisher.wake()
        self.repacks = self.publisher.status().models["target"].staging == "in_place"
        self.held = dict.fromkeys(self.names, 0)
        """By name, the version of each tensor that is there."""
        self.label, self.released, self.paused = "0", set(), False
        self.undo = self.voted = None

    def teardown(self):
        for path in ("/abort_weight_update", "/resume_memory_occupation", "/continue_generation"):
            self.ok(path)

    @property
    def whole(self):
        return len(self.held) == len(self.names)

    @property
    def in_place(self):
        return self.repacks or not self.whole

    @property
    def obstacle(self):
        """The kind of error that a new update meets."""
        return "busy" if self.voted else "asleep" if "weights" in self.released else None

    def ok(self, path, **body):
        response = self.subject.post(path, body)
        assert response.status_code == 200, response.text

    def refused(self, kind, action, *arguments, **options):
        with pytest.raises(UpdateRefused) as raised:
            action(*arguments, **options)
        assert raised.value.kind == kind, raised.value
        self.seen.add(kind)

    def switch(self, written, label):
        self.seen.add("in place" if self.in_place else "staged")
        self.undo = None if self.in_place else (self.held, self.label)
        self.held, self.label = self.held | written, label

    @rule(
        version=VERSIONS,
        part=st.sampled_from([slice(None), slice(None), slice(0, None, 2), slice(1, None, 2)]),
        in_flight=st.sampled_from(["keep", "retract", "drain", "abort"]),
    )
    def update(self, version, part, in_flight):
        tensors, label = {name: self.subject.versions[version][name] for name in self.names[part]}, next(self.labels)
        options = {"partial": part != slice(None), "in_flight": in_flight}
        if self.obstacle:
            self.refused(self.obstacle, self.publisher.publish, tensors, label, **options)
        else:
            assert self.publisher.publish(tensors, label, **options).version == label
            self.switch(dict.fromkeys(tensors, version), label)

    @precondition(lambda self: not self.obstacle)
    @rule(version=VERSIONS)
    def update_with_nan(self, version):
        """It fits in one frame, so even in place it is checked before any write."""
        tensors = dict(self.subject.versions[version])
        name = next(name for name in self.names if "o_proj" in name)
        tensors[name] = tensors[name].clone()
        tensors[name][-1, -1] = float("nan")  # On the last rank alone.
        self.refused("finite", self.publisher.publish, tensors)
        self.staged()

    def staged(self):
        """The rollback of a dense step may have had to make room, and the status then says so."""
        if self.publisher.status().rollback_lost:
            self.undo = None

    @precondition(lambda self: not self.obstacle)
    @rule(version=VERSIONS)
    def stage_and_vote(self, version):
        label, source = next(self.labels), {"type": "disk", "path": str(self.subject.folders[version])}
        self.ok("/publish_weights", source=source, version=label, transaction=label, commit=False)
        self.voted = version, label
        self.staged()

    @precondition(lambda self: self.voted)
    @rule()
    def commit(self):
        (version, label), self.voted = self.voted, None
        self.ok("/commit_weight_update", transaction=label)
        self.switch(dict.fromkeys(self.names, version), label)
        self.seen.add("committed")

    @rule()
    def abort(self):
        self.ok("/abort_weight_update")
        if self.voted:
            assert self.subject.post("/commit_weight_update", {"transaction": self.voted[1]}).status_code == 409
            self.seen.add("aborted")
        self.voted = None

    @rule()
    def rollback(self):
        if self.undo and not self.voted:
            (self.held, self.label), self.undo = self.undo, None
            assert self.publisher.rollback().version == self.label
            self.seen.add("rolled back")
        else:
            self.refused("busy" if self.voted else "rollback", self.publisher.rollback)

    @rule(tags=SOME_TAGS, keep=st.booleans())
    def release(self, tags, keep):
        self.publisher.sleep(tags, keep)
        if new := set(tags or TAGS) - self.released:
            self.released |= new
            self.undo = self.voted = None
            if "weights" in new and not keep:
                self.held = {}

    @rule(tags=SOME_TAGS)
    def resume(self, tags):
        self.publisher.wake(tags)
        self.released -= set(tags or TAGS)

    @precondition(lambda self: self.released)
    @rule()
    def resume_all(self):
        """Without this, most steps would be spent asleep."""
        self.resume(None)

    @rule(mode=st.sampled_from([None, None, "in_place", "retract"]))
    def pause_or_continue(self, mode):
        self.ok("/pause_generation", mode=mode) if mode else self.ok("/continue_generation")
        self.paused = bool(mode)

    @invariant()
    def serves_what_it_should(self):
        status = self.publisher.status()
        tensors = {name: self.subject.versions[version][name] for name, version in self.held.items()}
        available = self.whole and not self.released & {"weights", "kv_cache"}
        assert (status.version, status.can_rollback) == (self.label, bool(self.undo and not self.voted))
        assert (status.transaction is None, status.unavailable is None) == (not self.voted, available)
        assert {tag for tag in TAGS if status.memory[tag] == "released"} == self.released
        assert status.unwritten_count == len(self.names) - len(self.held)
        if not self.repacks:
            expected = digest.total(itertools.starmap(digest.tensor_digest, tensors.items()))
            assert status.digest == (expected if self.whole else None)
            if "weights" not in self.released and tensors:
                assert self.publisher.verify(tensors) == []
        # A request would wait for the pause, or for the update in place, to end.
        if not self.paused and not (available and self.voted and self.in_place):
            response = self.subject.generate()
            assert response.status_code == (200 if available else 503), response.text
            self.seen.add(response.status_code)
            if available:
                assert response.json()["meta_info"]["weight_version"] == self.label
                self.subject.check(response.json(), tensors)
                self.seen.add("new weights" if any(self.held.values()) else "first weights")
