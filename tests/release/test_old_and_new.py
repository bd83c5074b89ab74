"""The released `Publisher` on today's real server, today's on the released one, and each on a fleet of both."""

import contextlib
import json

import pytest

from tests.release.trainer import PROMPT
from tests.server.harness import assert_greedy, logprobs, run_with_sglang

SCENARIOS = ["shm", "broadcast", "delta", "refusal", "sleep", "rolling", "pull"]


def cases():
    for trainer, other in (("released", "today"), ("today", "released")):
        for scenario in SCENARIOS:
            yield trainer, other, scenario
            marks = () if scenario in ("delta", "rolling") else pytest.mark.slow
            yield pytest.param(trainer, "today+released", scenario, marks=marks)


@pytest.fixture(scope="module")
def servers(start):
    with contextlib.ExitStack() as stack:
        yield {age: stack.enter_context(start(age, LIVEWEIGHTS_TIMEOUT="120")) for age in ("released", "today")}


@pytest.mark.parametrize(("trainer", "fleet", "scenario"), list(cases()))
def test_a_trainer_of_one_age_on_servers_of_another(
    trainer, fleet, scenario, servers, environments, checkpoints, released_store, tmp_path
):
    urls = [servers[age].reset().url for age in fleet.split("+")]
    arguments = [scenario, tmp_path / "generated", released_store, *(each.path for each in checkpoints), *urls]
    result = run_with_sglang("-m", "tests.release.trainer", *arguments, env=environments[trainer])
    assert result.returncode == 0, result.stdout[-5000:]

    generated = json.loads((tmp_path / "generated").read_text())
    assert generated[-1][0] == "b"
    for label, answer in generated:
        assert answer["meta_info"]["weight_version"] == label
        assert_greedy(checkpoints["ab".index(label)], PROMPT, logprobs(answer))
