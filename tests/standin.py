"""A server without SGLang: the real `worker` and `control`, on the toy model.

It starts on `toy.weights(0)` under the label "default". Each token that it generates is `toy.token` of what it serves.
`StandIn` runs in this process. `StandInProcess` can be killed or frozen.
"""

import asyncio
import base64
import itertools
import json
import pickle
import select
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import httpx
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from liveweights.control import arrivals, stock, web
from liveweights.control.gate import NotServing
from liveweights.control.service import Service
from liveweights.settings import Settings
from tests import scheduler, toy
from tests.waiting import until


@dataclass
class _Stock:
    """The fields of stock's requests, with its defaults."""

    group_name: str = ""
    model_path: str = ""
    serialized_named_tensors: list[str] | None = None
    load_format: str | None = None
    selector: str = "all"
    mode: str = "abort"
    weight_version: str | None = None
    new_version: str = ""
    flush_cache: bool = True
    torch_empty_cache: bool = False
    recapture_cuda_graph: bool = False


_STOCK_METHODS = [
    "begin_weight_update",
    "destroy_weights_update_group",
    "end_weight_update",
    "update_weight_version",
    "update_weights_from_disk",
    "update_weights_from_tensor",
]


class _Client:
    url: str
    tp = 1

    def post(self, path, body=None, timeout=60, client="a test"):
        options = {"timeout": timeout, "headers": {"User-Agent": client}, "trust_env": False, "verify": False}
        return httpx.post(f"{self.url}{path}", json=body or {}, **options)

    def generate(self, tokens=1, adapter=None):
        sampling = {"max_new_tokens": tokens}
        return self.post("/generate", {"input_ids": [1], "sampling_params": sampling, "lora_path": adapter})

    def send(self, tensors, **fields):
        """A stock bucket, with the same payload for each TP rank."""
        payloads = [base64.b64encode(pickle.dumps(list(tensors.items()))).decode()] * self.tp
        return self.post("/update_weights_from_tensor", {"serialized_named_tensors": payloads, **fields})

    def token(self, adapter=None):
        """That of an adapter is the base's plus `toy_lora.token`."""
        return self.generate(adapter=adapter).raise_for_status().json()["output_ids"][0]

    def status(self):
        return self.post("/weight_status").raise_for_status().json()

    def __enter__(self):
        return self.wait_ready()

    def __exit__(self, *exception):
        self.stop()


class StandIn(_Client):
    """`node` is the host that it claims to be on, `kind` is the toy's, and `settings` are fields of `Settings`."""

    def __init__(self, *, hidden=64, kind="plain", replicas=1, tp=1, node=None, port=0, lora=False, **settings):
        settings, checkpoint = Settings(**{"timeout": 30.0, **settings}), toy.weights(0, hidden)
        self.tp, self.ranks = tp, []
        for replica in range(replicas):
            models = [toy.started(checkpoint, kind=kind, rank=rank, size=tp) for rank in range(tp)]
            manifests = [toy.manifest(hidden, settings.strict)] * tp
            self.ranks += scheduler.start_replica(models, manifests, settings, "default", replica, replicas)
        for rank in self.ranks if lora else ():
            rank.enable_lora()
        self.schedulers = self.ranks[::tp]
        self.link = scheduler.Link(self.schedulers)
        self.service = Service(self.link, settings)
        self.service._host = node or self.service._host
        self._turns = itertools.cycle(self.schedulers)
        listener = socket.create_server(("127.0.0.1", port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._server = uvicorn.Server(uvicorn.Config(self._app(), log_config=None, timeout_graceful_shutdown=1))
        self._thread = threading.Thread(target=lambda: asyncio.run(self._server.serve([listener])), daemon=True)
        self._thread.start()

    def wait_ready(self):
        """Its socket listens from the start, so a request simply waits."""
        self.service.wait_until_ready()
        return self

    def stop(self):
        self._server.should_exit = True
        self._thread.join(30)
        for each in self.schedulers:
            each.tell(None)

    def fall_silent(self):
        """Move the server's clock past its timeout, and wait until the open transaction's expiry has run."""
        transaction = self.service.coordinator.current
        if timer := transaction and transaction.expiry:
            loop, skipped = timer.get_loop(), self.service.replicas.settings.timeout
            loop.time = lambda earlier=loop.time: earlier() + skipped
            loop.call_soon_threadsafe(lambda: None)
            until(timer.done)

    def serving(self):
        """The labels and the tokens of the replicas, also under a pause, and without a call that could decide."""
        tokens = [rank.model.forward() for rank in self.ranks]
        return {(each.version, sum(tokens[at * self.tp :][: self.tp])) for at, each in enumerate(self.schedulers)}

    def _app(self):
        app = FastAPI()
        for method in _STOCK_METHODS:
            app.add_api_route(f"/{method}", self._stock(method), methods=["POST"])
        app.add_api_route("/pause_generation", self._pause, methods=["POST"])
        app.add_api_route("/continue_generation", self._continue, methods=["POST"])
        web.install(app, self.service, lambda endpoint: endpoint)
        app.add_api_route("/generate", self._generate, methods=["POST"])
        for path in ("/ready", "/health"):
            app.add_api_route(path, lambda: {})
        return app

    def _stock(self, method):
        async def endpoint(obj: _Stock, request: Request):
            reply = await stock.METHODS[method](SimpleNamespace(liveweights=self.service), obj, request)
            success, message, *_ = reply or (True, "")
            return JSONResponse({"success": success, "message": message}, 200 if success else 400)

        return endpoint

    async def _pause(self, obj: _Stock, request: Request):
        await self.service.pause("in_place", lambda: self.link.pause(True))

    async def _continue(self, obj: _Stock, request: Request):
        await self.service.continue_generation(lambda: self.link.pause(False))

    async def _generate(self, http: Request):
        body, replica = await http.json(), next(self._turns)
        request = scheduler.Request(body.get("sampling_params", {}).get("max_new_tokens") or 1)
        request.adapter = body.get("lora_path")
        arrivals.current.set(arrivals.Arrival(rids=frozenset(), adapters=frozenset([request.adapter])))
        try:
            async with self.service.replicas.gate.reader_lock:
                if request.adapter and request.adapter not in self.service.adapters.paths:
                    return JSONResponse({"error": {"message": "The adapter is not loaded."}}, 400)
                replica.tell(lambda: replica.running.append(request))
                reason = await asyncio.shield(asyncio.wrap_future(request.done))
        except NotServing as error:
            return JSONResponse({"error": {"message": str(error)}}, 400)
        spans, start = [], 0
        for version, run in itertools.groupby(request.versions):
            spans.append({"version": version, "start": start, "end": (start := start + len(list(run)))})
        meta = {
            "finish_reason": {"type": reason},
            "weight_version": replica.adapter_versions.get(request.adapter) or replica.version,
            "weight_versions": spans,
            "prompt_tokens": len(body.get("input_ids", ())),
            "completion_tokens": len(request.tokens),
            "output_token_logprobs": [(0.0, token, None) for token in request.tokens],
        }
        return {"text": "", "output_ids": request.tokens, "meta_info": meta}


class StandInProcess(_Client):
    """Takes the arguments of `StandIn`, and returns at once. It ends with its owner."""

    def __init__(self, **arguments):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.standin", json.dumps(arguments)],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid, self.url = self.process.pid, ""

    @property
    def alive(self):
        return self.process.poll() is None

    def wait_ready(self, timeout=300):
        if not self.url and select.select([self.process.stdout], [], [], timeout)[0]:
            self.url = self.process.stdout.readline().strip()
        assert self.url, "The stand-in did not start."
        httpx.get(f"{self.url}/ready", timeout=timeout, trust_env=False, verify=False).raise_for_status()
        return self

    def stop(self):
        with self.process:
            self.process.kill()


if __name__ == "__main__":
    with StandIn(**json.loads(sys.argv[1])) as server:
        print(server.url, flush=True)
        sys.stdin.read()
