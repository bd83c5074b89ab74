"""A server without SGLang: the real core, manager, service and routes, on the toy model.

It starts on `toy.weights(0)` under the label "default". Each token that it generates is `toy.token` of what it serves.
`StandIn` runs in this process. `StandInProcess` can be killed or frozen.
"""

import asyncio
import itertools
import json
import select
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import msgspec
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from liveweights import ops
from liveweights.control import web
from liveweights.control.gate import NotServing
from liveweights.control.routes import ROUTES, Route
from liveweights.control.service import Service
from liveweights.protocol import DiskSource, Done
from liveweights.settings import Settings
from tests import scheduler, toy


class _Client:
    url: str

    def post(self, path, body=None, timeout=60):
        return httpx.post(f"{self.url}{path}", json=body or {}, timeout=timeout, trust_env=False, verify=False)

    def generate(self, tokens=1):
        return self.post("/generate", {"input_ids": [1], "sampling_params": {"max_new_tokens": tokens}})

    def token(self):
        return self.generate().raise_for_status().json()["output_ids"][0]

    def status(self):
        return self.post("/weight_status").raise_for_status().json()

    def __enter__(self):
        return self.wait_ready()

    def __exit__(self, *exception):
        self.stop()


class StandIn(_Client):
    """`node` is the host that it claims to be on, `kind` is the toy's, and `settings` are fields of `Settings`."""

    def __init__(self, *, hidden=64, kind="plain", replicas=1, node=None, port=0, **settings):
        settings, checkpoint = Settings(**{"timeout": 30.0, **settings}), toy.weights(0, hidden)
        self.schedulers = [scheduler.Scheduler(settings, checkpoint, kind, i, replicas) for i in range(replicas)]
        self.link = scheduler.Link(self.schedulers)
        self.service = Service(self.link, settings)
        self.service._host = node or self.service._host
        self._turns = itertools.cycle(self.schedulers)
        listener = socket.create_server(("127.0.0.1", port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._server = uvicorn.Server(uvicorn.Config(self._app(), log_config=None, timeout_graceful_shutdown=1))
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(listener)), daemon=True)
        self._thread.start()

    def wait_ready(self):
        """Its socket listens from the start, so a request simply waits."""
        return self

    def stop(self):
        self._server.should_exit = True
        self._thread.join(30)
        for each in self.schedulers:
            each.tell(None)

    async def _serve(self, listener):
        await self.service.replicas.state()
        if store := self.service.replicas.settings.follow:
            self._following = asyncio.create_task(self.service.follower.follow(store))
            await asyncio.to_thread(self.service.follower.level.wait, 60)
        await self._server.serve([listener])

    def _app(self):
        app = FastAPI()
        web.add_routes(app, self.service, ROUTES | _STOCK_ROUTES, lambda endpoint: endpoint)
        app.add_middleware(web.Availability, service=self.service)
        app.add_api_route("/generate", self._generate, methods=["POST"])
        for path in ("/ready", "/health"):
            app.add_api_route(path, lambda: {})
        return app

    async def _generate(self, http: Request):
        body, replica = await http.json(), next(self._turns)
        request = scheduler.Request(body.get("sampling_params", {}).get("max_new_tokens") or 1)
        try:
            async with self.service.replicas.gate.reader_lock:
                replica.tell(lambda: replica.running.append(request))
                reason = await asyncio.shield(asyncio.wrap_future(request.done))
        except NotServing as error:
            return JSONResponse({"error": {"message": str(error)}}, 400)
        spans, start = [], 0
        for version, run in itertools.groupby(request.versions):
            spans.append({"version": version, "start": start, "end": (start := start + len(list(run)))})
        meta = {
            "finish_reason": {"type": reason},
            "weight_version": replica.version,
            "weight_versions": spans,
            "prompt_tokens": len(body.get("input_ids", ())),
            "completion_tokens": len(request.tokens),
            "output_token_logprobs": [(0.0, token, None) for token in request.tokens],
        }
        return {"text": "", "output_ids": request.tokens, "meta_info": meta}


class _Stock(msgspec.Struct):
    group_name: str = ""
    model_path: str = ""
    weight_version: str | None = None


def _stock(act):
    async def handle(service, body):
        if (work := act(service, body)) is not None:
            await work
        return Done("Success")

    return Route(_Stock, handle)


def _from_disk(service, body):
    commit = ops.Commit(version=body.weight_version, in_flight="drain")
    return service.sessions.bucket(DiskSource(path=body.model_path), None, commit)


_STOCK_ROUTES = {
    "/destroy_weights_update_group": _stock(lambda service, body: service.leave(body.group_name)),
    "/begin_weight_update": _stock(lambda service, _: service.sessions.begin("target")),
    "/end_weight_update": _stock(lambda service, _: service.sessions.end()),
    "/update_weights_from_disk": _stock(_from_disk),
    "/pause_generation": _stock(lambda service, _: service.replicas.link.pause(True)),
    "/continue_generation": _stock(lambda service, _: service.replicas.link.pause(False)),
}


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
