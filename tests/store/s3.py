"""An S3 server on loopback, and a proxy before it that records, delays or denies requests."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import fsspec

from liveweights.transport.ports import reserve_port

WEED = shutil.which("weed", path=os.pathsep.join([f"{sys.prefix}/tools/bin", os.environ["PATH"]]))
NO_WEED = f"needs SeaweedFS: micromamba create -y -p {sys.prefix}/tools -c conda-forge seaweedfs"


@contextlib.contextmanager
def seaweedfs(folder):
    """Gives the storage options of a server with the bucket `weights`."""
    identity = {"name": "test", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    reservations = {flag: reserve_port() for flag in flags}
    ports = {flag: reservation.getsockname()[1] for flag, reservation in reservations.items()}
    command = [
        *(WEED, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"),
        *(
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            "-s3.localSocket=s3.sock",
            "-filer.localSocket=filer.sock",
        ),
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    options = {
        "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}",
        "key": "dummy",
        "secret": "dummy",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"proxies": {}},
    }
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env={}, stdout=log, stderr=log, start_new_session=True)
    try:
        deadline = time.monotonic() + 90
        while True:
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0:
                    break
            time.sleep(0.1)
        fsspec.filesystem("s3", **options).mkdir("weights")
        yield options
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait(30)
        for reservation in reservations.values():
            reservation.close()
        for flag, port in ports.items():  # No flag moves these sockets.
            if flag.endswith(".grpc"):
                Path(f"/tmp/seaweedfs-{flag.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


def environment(options):
    """The variables that give a server's process these storage options."""
    return {
        "AWS_ENDPOINT_URL": options["endpoint_url"],
        "AWS_ACCESS_KEY_ID": options["key"],
        "AWS_SECRET_ACCESS_KEY": options["secret"],
        "AWS_DEFAULT_REGION": options["client_kwargs"]["region_name"],
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }


class Request(NamedTuple):
    method: str
    target: str
    range: str | None


class Proxy(socketserver.ThreadingTCPServer):
    """Holds each request for `delay` seconds, and answers 403 where `denies` says so. `options` lead through it."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, options, delay=0.0, denies=lambda request: False):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream = ("127.0.0.1", urlsplit(options["endpoint_url"]).port)
        self.options = options | {"endpoint_url": f"http://127.0.0.1:{self.server_address[1]}"}
        self.delay, self.denies, self.requests = delay, denies, []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def take(self):
        """The requests since the last call."""
        requests, self.requests = self.requests, []
        return requests


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with socket.create_connection(self.server.upstream) as upstream, contextlib.suppress(OSError):
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._pass_replies, args=(upstream,), daemon=True)
            replies.start()
            try:
                self._pass_requests(upstream)
            finally:
                upstream.shutdown(socket.SHUT_RDWR)
                replies.join()

    def _pass_requests(self, upstream):
        while lines := list(iter(lambda: self.rfile.readline().rstrip().decode(), "")):
            headers = {name.lower(): value for name, value in (re.split(": ?", line, maxsplit=1) for line in lines[1:])}
            method, target, _ = lines[0].split()
            request = Request(method, unquote(target), headers.get("range"))
            self.server.requests.append(request)
            if self.server.denies(request):
                self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                return
            time.sleep(self.server.delay)
            upstream.sendall("\r\n".join([*lines, "", ""]).encode())
            upstream.sendall(self.rfile.read(int(headers.get("content-length", 0))))

    def _pass_replies(self, upstream):
        buffer = memoryview(bytearray(1 << 20))
        with contextlib.suppress(OSError):
            while size := upstream.recv_into(buffer):
                self.connection.sendall(buffer[:size])
            self.connection.shutdown(socket.SHUT_RDWR)
