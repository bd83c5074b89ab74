"""What a request reports about a token comes from the version that sampled it."""

import base64
import json

import pytest
import torch

from tests.server.harness import OVERLAP, PROMPT, Server
from tests.waiting import until

TOKENS = 200


@pytest.fixture(scope="module")
def moes(make_version):
    return {label: make_version(label, "qwen3_moe", seed) for seed, label in enumerate("abc")}


@pytest.fixture(scope="module", params=[OVERLAP, pytest.param({}, marks=pytest.mark.slow)], ids=["overlap", "plain"])
def moe(request, moes):
    flags = ["--enable-return-routed-experts", "--enable-return-hidden-states", "--dtype=float32"]
    with Server(moes["a"], *flags, "--chunked-prefill-size=64", env=request.param) as server:
        yield server
        print(server.process.log()[-4000:])


def answer_across(server, updates, **more):
    """The last chunk of a stream. Each update comes once the version before it has sampled a token."""
    chunks = []
    body = {
        "input_ids": PROMPT,
        "sampling_params": {"max_new_tokens": TOKENS, "temperature": 0, "ignore_eos": True},
        "top_logprobs_num": 2,
        "token_ids_logprob": [5],
        "logprob_start_len": 0,
        **dict.fromkeys(["stream", "return_logprob", "return_routed_experts", "return_hidden_states"], True),
    }

    def read():
        with server.http.stream("POST", "/generate", json=body | more) as response:
            chunks.extend(line for line in response.iter_lines() if line.startswith("data: {"))

    reading, label = server.pool.submit(read), "a"
    for update, next_label in updates:
        until(lambda label=label: reading.done() or (chunks and f'"weight_version":"{label}"' in chunks[-1]))
        update()
        label = next_label
    reading.result()
    return json.loads(chunks[-1][5:])


@pytest.mark.parametrize("way", ["in_flight", "stock pause"])
def test_tokens_keep_what_they_were_sampled_with_across_retractions(moe, moes, way):
    def update(version):
        # Paused, so that the request cannot end while the update is staged.
        moe.ok("/pause_generation", mode="in_place" if way == "in_flight" else "retract")
        if way == "in_flight":
            moe.publish(version, in_flight="retract")
        else:
            moe.ok("/update_weights_from_disk", model_path=version.path, weight_version=version.label)
        moe.ok("/continue_generation")

    moe.publish(moes["a"])
    skipped = 0 if way == "in_flight" else 3
    updates = [(lambda label=label: update(moes[label]), label) for label in "bc"]
    answer = answer_across(moe, updates, routed_experts_start_len=skipped)
    meta, tokens = answer["meta_info"], torch.tensor(PROMPT + answer["output_ids"])
    assert [span["version"] for span in meta["weight_versions"]] == ["a", "b", "c"]

    # Row i is the position from which token i + 1 was predicted. The prompt's rows belong to the first token's version.
    routes, states, logprobs = [], [], []
    for span in meta["weight_versions"]:
        model = moes[span["version"]].model().float()
        with torch.no_grad():
            output = model(tokens[None, :-1], output_router_logits=True, output_hidden_states=True)
        rows = slice(span["start"] and len(PROMPT) - 1 + span["start"], len(PROMPT) - 1 + span["end"])
        routes.append(torch.stack(output.router_logits, 1).topk(2).indices[rows])
        states.append(output.hidden_states[-1][0, rows])
        logprobs.append(output.logits[0, rows].log_softmax(-1))
    routes, states, logprobs = torch.cat(routes), torch.cat(states), torch.cat(logprobs)

    def assert_close(reported, expected):
        torch.testing.assert_close(torch.tensor(reported), expected, atol=0.01, rtol=0)

    def both(field):
        return meta[f"input_{field}_logprobs"][1:] + meta[f"output_{field}_logprobs"]

    assert_close([row[0] for row in both("token")], logprobs.gather(1, tokens[1:, None])[:, 0])
    assert_close([[entry[0] for entry in row] for row in both("top")], logprobs.topk(2).values)
    assert_close([row[0][0] for row in both("token_ids")], logprobs[:, 5])
    reported = torch.frombuffer(bytearray(base64.b64decode(meta["routed_experts"])), dtype=torch.int32).view(-1, 2, 2)
    assert reported.sort().values.tolist() == routes[skipped:].sort().values.tolist()
    of_prompt, *of_tokens = meta["hidden_states"]
    assert_close(of_prompt + of_tokens, states)
