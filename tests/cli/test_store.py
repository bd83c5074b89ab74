import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from liveweights.cli.store import app
from liveweights.errors import UpdateRefused
from liveweights.store import Store
from liveweights.transport.disk import Checkpoint
from tests.store.weights import fill, labels, raw, weights


def run(*arguments):
    root = typer.Typer()
    root.add_typer(app, name="store")
    return CliRunner().invoke(root, ["store", *map(str, arguments)], catch_exceptions=False)


def test_list_shows_labels_as_text(tmp_path):
    store = fill(Store(tmp_path), [0])
    version = store.publish(weights(1), "[/red]:x:\x1b")
    for arguments in ([tmp_path], ["list", tmp_path]):
        _, first, second = run(*arguments).output.splitlines()
        assert "100.00%" in first and "keyframe" in first
        assert second.split()[:2] == ["[/red]:x:\\x1b", version.digest] and f"{version.changed:.2%}" in second


def test_pin_prune_export_verify(tmp_path):
    root = tmp_path / "store"
    store = fill(Store(root), range(4))
    for command, label in [("pin", 0), ("pin", 1), ("unpin", 0)]:
        assert run(command, root, label).exit_code == 0
    assert "dropped: 2" in run("prune", root, "--keep", 1).output and labels(store) == ["1", "3"]
    run("export", root, 1, tmp_path / "out")
    assert raw(Checkpoint(tmp_path / "out").tensors) == raw(weights(1))
    assert "checked: 2" in run("verify", root).output
    next(root.glob("data/*/deltas.bin")).write_bytes(b"")
    result = run("verify", root)
    assert result.exit_code == 1 and "deltas.bin" in result.output


def test_storage_options(s3_options):
    fill(Store("s3://weights/cli", s3_options), [0])
    assert "keyframe" in run("s3://weights/cli", "--storage-options", json.dumps(s3_options)).output
    with pytest.raises(UpdateRefused, match="JSON object"):
        run("s3://weights/cli", "--storage-options", "[]")


@pytest.mark.parametrize("command", [["list"], ["verify"], ["prune", "--keep", "1"]])
def test_a_mistyped_path_is_refused(tmp_path, command):
    with pytest.raises(UpdateRefused, match="has no versions"):
        run(*command, tmp_path / "typo")


def test_help_does_not_import_torch():
    assert "prune" in run("--help").output
    code = "import sys, liveweights.cli.store; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
