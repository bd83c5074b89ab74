import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import fsspec
import pytest

from liveweights.store import Store


@pytest.fixture(scope="session")
def s3_options(tmp_path_factory):
    """A SeaweedFS server on loopback, with the bucket `weights`."""
    weed = shutil.which("weed", path=os.pathsep.join([f"{sys.prefix}/tools/bin", os.environ["PATH"]]))
    if weed is None:
        pytest.skip(f"needs SeaweedFS: micromamba create -y -p {sys.prefix}/tools -c conda-forge seaweedfs")
    folder = tmp_path_factory.mktemp("s3")
    identity = {"name": "test", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    with ExitStack() as stack:
        ports = {
            f"{part}.port{kind}": stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
    command = [
        *(weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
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
        for flag, port in ports.items():  # No flag moves these sockets.
            if flag.endswith(".grpc"):
                Path(f"/tmp/seaweedfs-{flag.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


@pytest.fixture(params=["folder", "memory", "s3"])
def open_store(request, tmp_path):
    """Opens one store again and again, as separate processes would. Its path would match nothing as a glob."""
    if request.param == "s3":
        place = f"s3://weights/{uuid.uuid4().hex}/run [1]", request.getfixturevalue("s3_options")
    else:
        place = (tmp_path / "run [1]" if request.param == "folder" else f"memory://{uuid.uuid4().hex}/run [1]", None)
    return lambda **options: Store(*place, **options)
