"""TRL's real trainers on a real server, and the client's methods one by one."""

import os
import subprocess
import sys

import pytest
import torch

from liveweights import Conflict, UpdateRefused
from liveweights.adapters.trl import Client, WeightTransfer
from tests.server.harness import NORM, PROMPT, ROOT, Q, python_path


@pytest.fixture
def client(tp1):
    client = Client(tp1.url)
    yield client
    client.close()


def metadata(tensors):
    return [(name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)) for name, tensor in tensors.items()]


def expected_logprobs(version, tokens, temperature=1.0):
    with torch.no_grad():
        return (version.model().float()(torch.tensor([tokens])).logits[0] / temperature).log_softmax(-1)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.16.0", "1.20.0"])
def test_grpo_rloo_and_async_grpo_train(tp1, a, tmp_path, version):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if version == "1.16.0":
        target = str(tmp_path / "trl")
        environment["PYTHONPATH"] = python_path(target)
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", target, f"trl=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    command = [sys.executable, "-m", "tests.server.trl_runs", tp1.url, a.path, tmp_path / "out"]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-6000:]
    assert f"trained with TRL {version}" in run.stdout


def test_single_tensors_are_copied_and_become_one_transaction(tp1, client, a, b):
    with client.weight_update():
        for name, tensor in b.tensors.items():
            client.update_named_param(name, tensor)
            tensor.zero_()  # as when FSDP frees what it has gathered
        client.reset_prefix_cache()
        tp1.assert_serves(a)
    tp1.assert_serves(b, "1")

    client.update_named_param(Q, a.tensors[Q])
    client.update_named_param(NORM, a.tensors[NORM])
    assert client.generate([PROMPT], max_tokens=1)["versions"] == [["2"]]
    assert sorted(client.publisher.verify(b.tensors)) == [Q, NORM]
    client.publisher.rollback()
    tp1.assert_serves(b, "1")


def test_an_update_that_fails_sends_nothing_and_leaves_nothing_behind(tp1, client, a, b):
    with pytest.raises(ZeroDivisionError), client.weight_update():
        client.update_named_param(Q, b.tensors[Q])
        raise ZeroDivisionError
    client.update_named_param(NORM, b.tensors[NORM])
    client.update_named_param(f"module2.{Q}", b.tensors[Q])
    with pytest.raises(UpdateRefused, match=f"nearest: {Q}"):
        client.reset_prefix_cache()
    client.reset_prefix_cache()
    tp1.assert_serves(a)

    client.update_model_params(b.model())
    tp1.assert_serves(b, "1")


def test_a_refused_stream_is_read_to_its_end_for_the_other_ranks(tp1, client, a, b):
    for tensors, message in (({"x": torch.ones(1)} | b.tensors, "Not in the model"), ({Q: b.tensors[Q]}, "missing")):
        for listed in (metadata(tensors), []):
            stream = iter(tensors.items())
            with pytest.raises(UpdateRefused, match=message):
                client.update_named_params(listed, stream)
            assert next(stream, None) is None
    tp1.assert_serves(a)


def test_the_weight_transfer_never_pauses(tp1, b):
    transfer = WeightTransfer(tp1.url)
    with pytest.raises(Conflict, match="init_weight_transfer"):
        transfer.send_weights(iter(b.tensors.items()))
    transfer.init_weight_transfer()
    transfer.pause()
    transfer.send_weights(iter(b.tensors.items()))
    tp1.assert_serves(b, "1")
    transfer.resume()
    transfer.destroy()
    assert transfer.receipt.digest == tp1.status()["digest"]


def test_generate_returns_ranked_logprobs_after_the_temperature(client, a):
    prompts = [PROMPT, PROMPT[:3]]
    more = {"ignore_eos": True, "logit_bias": None}
    output = client.generate(prompts, n=2, temperature=0.7, top_k=50, max_tokens=3, logprobs=2, generation_kwargs=more)
    assert output["prompt_ids"] == prompts
    assert [len(tokens) for tokens in output["completion_ids"]] == [3] * 4
    for index, tokens in enumerate(output["completion_ids"]):
        prompt = prompts[index // 2]
        expected = expected_logprobs(a, prompt + tokens, 0.7)[len(prompt) - 1 : -1]
        for token, values, ids, row in zip(
            tokens, output["logprobs"][index], output["logprob_token_ids"][index], expected, strict=True
        ):
            assert token in ids and len(ids) in (2, 3) and values == sorted(values, reverse=True)
            assert values == pytest.approx(row[ids].tolist(), abs=0.2)
    assert client.generate(["text"], logprobs=None)["logprobs"] is None


def test_chat_is_generate_on_the_template(client):
    chat = client.chat([[{"role": "user", "content": "hi"}]], n=2, temperature=0, max_tokens=3)
    plain = client.generate(["user: hi\nassistant: "], n=2, temperature=0, max_tokens=3)
    for key in ("prompt_ids", "completion_ids", "logprob_token_ids", "versions"):
        assert chat[key] == plain[key]


def test_a_teacher_scores_what_follows_the_prompt(client, a):
    sequences, lengths = [PROMPT, PROMPT[:5], PROMPT[:2]], [3, 1, 2]
    output = client.get_sequence_logprobs(sequences, lengths, top_logprobs=4, chunk_size=2)
    for index, (sequence, length) in enumerate(zip(sequences, lengths, strict=True)):
        assert output["actual_token_ids"][index] == [[token] for token in sequence[length:]]
        expected = expected_logprobs(a, sequence)[length - 1 : -1]
        for values, ids, width in (("logprobs", "logprob_token_ids", 4), ("actual_logprobs", "actual_token_ids", 1)):
            chosen = torch.tensor(output[ids][index], dtype=torch.long).view(len(expected), width)
            found = torch.tensor(output[values][index]).view(len(expected), width)
            torch.testing.assert_close(found, expected.gather(1, chosen), atol=0.2, rtol=0)


def test_what_it_cannot_do_is_refused(client):
    assert client.get_world_size() == 1
    assert client.get_server_info()["model_config"]["dtype"] == "bfloat16"
    for call, message in (
        (lambda: client.generate([PROMPT], features=[{}]), "Image"),
        (lambda: client.generate([PROMPT], return_sampling_mask=True), "return_sampling_mask"),
        (lambda: client.generate([PROMPT], generation_kwargs={"structured_outputs": {"json": {}}}), "json"),
        (lambda: client.generate([PROMPT], top_p=7), "top_p"),
        (lambda: client.generate([PROMPT], generation_kwargs={"best_of": 2}), "best_of"),
        (lambda: client.get_sequence_logprobs([PROMPT], [2], temperature=2), "temperature"),
        (lambda: client.get_sequence_logprobs([PROMPT], [99]), "prompt_lengths"),
    ):
        with pytest.raises(UpdateRefused, match=message):
            call()
