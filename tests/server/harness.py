"""Real SGLang servers on tiny random models, and what tests ask of them."""

import contextlib
import functools
import json
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch
from safetensors.torch import load_file

from liveweights import Publisher
from liveweights.adapters.process import ServerProcess
from liveweights.transport.ports import reserve_port
from tests.models import make_checkpoint, make_model
from tests.server.forking import forked_starts, run_forked
from tests.server.senders import TensorSender
from tests.waiting import until

# Environments. They combine: `env=STOCK | OVERLAP`.
STOCK = {"SGLANG_PLUGINS": "liveweights_cpu"}  # SGLang's own weight updates: the platform without the plugin
OVERLAP = {"LIVEWEIGHTS_CPU_OVERLAP": "1"}  # the scheduler loop that GPUs use
JOURNAL = {"LIVEWEIGHTS_SHADOW": "journal", "LIVEWEIGHTS_COMMIT": "copy"}  # how GPUs stage and commit
MSGPACK = {"SGLANG_USE_PICKLE_IPC": "0"}

# For `make_checkpoint(folder, "llama", seed, **DRAFT_CONFIG)`: the target's vocabulary, in another shape.
DRAFT_CONFIG = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}

ROOT = Path(__file__).parents[2]
TIMEOUT = 8
"""How long these servers let a sender stay silent."""
TOLERANCE = 0.2
"""In nats, between a bfloat16 server and transformers in float32. Another seed's model is off by several."""
CUSTOM_LOADER = "loaders.load_doubled"
PROMPT = [1, 17, 42, 99, 250, 7, 133, 64]
Q = "model.layers.0.self_attn.q_proj.weight"
NORM = "model.norm.weight"


def python_path(*folders):
    """These folders before the inherited PYTHONPATH, which may hold another SGLang release."""
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


# Whatever starts with these values shares one preloaded process.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONPATH": python_path(ROOT / "tests/server/plugins")}


def run_with_sglang(*arguments, env=None):
    """Run `python -m ...` or `python -c ...` with SGLang already imported. `stdout` also holds stderr."""
    return run_forked(*arguments, env=ENVIRONMENT | (env or {}), cwd=ROOT)


def standalone_draft(draft_path):
    """Flags for a STANDALONE draft. On a CPU both models are then served in float32, unless `--dtype` is given."""
    return [
        "--speculative-algorithm=STANDALONE",
        f"--speculative-draft-model-path={draft_path}",
        "--speculative-num-steps=2",
        "--speculative-eagle-topk=1",
        "--speculative-num-draft-tokens=3",
    ]


class Version:
    """A checkpoint, as a folder and as tensors."""

    def __init__(self, folder, family, seed, **config):
        self.label = Path(folder).name
        self.path = str(make_checkpoint(folder, family, seed, **config))
        self.model = lambda: make_model(family, seed, **config)

    @property
    def tensors(self):
        """A copy, which a test may change."""
        return {name: tensor.clone() for name, tensor in load_file(f"{self.path}/model.safetensors").items()}


class Server:
    """Starts on `start`. `with` waits for it, and stops it afterwards.

    It is forked from a process that has imported SGLang. With `forked=False` it starts as a user's does, in a minute.
    """

    def __init__(self, start, *flags, env=None, key=None, forked=True):
        self.start, self.key = start, key
        env = {**ENVIRONMENT, "LIVEWEIGHTS_TIMEOUT": str(TIMEOUT), **(env or {})}
        flags = [f"--weight-version={start.label}", *flags, *([f"--admin-api-key={key}"] if key else [])]
        # SGLang lets go of the port that it picks for its ranks, long before they listen. Replicas cannot share one.
        if not any("dp-size" in str(flag) for flag in flags):
            weakref.finalize(self, (reservation := reserve_port()).close)
            flags.append(f"--nccl-port={reservation.getsockname()[1]}")
        with forked_starts() if forked else contextlib.nullcontext():
            self.process = ServerProcess(start.path, *flags, env=env, timeout=900)
        self.url = self.process.url
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=300, trust_env=False, limits=limits)
        self.pool = ThreadPoolExecutor(32)
        self._outputs = {}

    def __enter__(self):
        self.process.__enter__()
        return self

    def __exit__(self, *exception):
        self.process.stop()
        self.pool.shutdown(cancel_futures=True)
        self.http.close()

    def post(self, path, /, **body):
        return self.http.post(path, json=body)

    def ok(self, path, /, **body):
        """The JSON of a reply that must be a 200."""
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json() if response.content else None

    def status(self):
        return self.ok("/weight_status")

    def publisher(self, **options):
        return Publisher(self.url, api_key=self.key, **options)

    def publish(self, version, **options):
        with self.publisher() as publisher:
            return publisher.publish(version.tensors, version.label, **options)

    def send_tensors(self, tensors, **more):
        """One bucket by stock's route, with the values in the request."""
        sender = TensorSender(self.url, self.status()["tp_size"], by_value=True)
        return self.post(sender.route, **sender.request(tensors) | more)

    def generate(self, tokens=4, prompt=PROMPT, **more):
        return self.ok("/generate", **_greedy(tokens, prompt), **more)

    def stream(self, tokens, prompt=PROMPT, **more):
        """Start a request, and wait for its first token. Returns a future of its last chunk, and its chunks so far."""
        body, chunks = _greedy(tokens, prompt) | {"stream": True} | more, []

        def read():
            with self.http.stream("POST", "/generate", json=body) as response:
                for line in response.iter_lines():
                    if line.startswith("data: {"):
                        chunks.append(json.loads(line[5:]))
            return chunks[-1]

        last = self.pool.submit(read)
        until(lambda: chunks or last.done())
        return last, chunks

    def output(self, tokens=4):
        """Greedy tokens with their logprobs, with no prefix from the cache."""
        return logprobs(self.generate(tokens, extra_key=str(time.monotonic_ns())))

    def assert_serves(self, version, label=True):
        """Serving memory holds this version. Generation matches transformers, and to the bit what it was before."""
        with self.publisher() as publisher:
            assert publisher.verify(version.tensors) == []
        answer = self.generate(2, extra_key=str(time.monotonic_ns()))
        assert_greedy(version, PROMPT, logprobs(answer))
        assert logprobs(answer) == self._outputs.setdefault(version.path, logprobs(answer))
        if label:
            assert answer["meta_info"]["weight_version"] == (version.label if label is True else label)

    def reset(self):
        """Undo whatever a test left behind."""
        assert self.process.alive, self.process.log()[-5000:]
        self.post("/end_weight_update", abort=True)  # The released server refuses this when nothing is open.
        self.ok("/abort_weight_update")
        self.ok("/resume_memory_occupation")
        self.ok("/continue_generation")
        for group in self.status()["groups"]:
            self.ok("/destroy_weights_update_group", group_name=group)
        self.publish(self.start, in_flight="abort")
        if self.start.path not in self._outputs:
            self.assert_serves(self.start)
        return self


def assert_greedy(version, prompt, output):
    """By transformers, each of these (token, logprob) pairs is the likeliest that this version has, at that value."""
    tokens, found = zip(*output, strict=True)
    rows = _reference_logprobs(version.model, (*prompt, *tokens))[len(prompt) - 1 : -1]
    for expected in (rows[range(len(tokens)), tokens], rows.amax(-1)):
        error = (torch.tensor(found) - expected).abs().max()
        assert error < TOLERANCE, f"Version {version.label} gives {expected.tolist()}, and the server {found}."


@functools.cache
def _reference_logprobs(build_model, tokens):
    with torch.no_grad():
        return build_model().float()(torch.tensor([tokens])).logits[0].log_softmax(-1)


def logprobs(answer):
    return [(token, logprob) for logprob, token, _ in answer["meta_info"]["output_token_logprobs"]]


def _greedy(tokens, prompt):
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}


@contextlib.contextmanager
def on_demand(recipes):
    """Gives a function that returns the server of a recipe, started at its first use."""
    running = {}
    with contextlib.ExitStack() as stack:

        def get(name):
            # A test that ends a server fails by itself, and does not take the later ones with it.
            if name not in running or not running[name].process.alive:
                running[name] = stack.enter_context(recipes[name]())
            return running[name]

        yield get
