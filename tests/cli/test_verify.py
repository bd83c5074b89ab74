"""`liveweights verify`."""

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from liveweights import UpdateRefused
from liveweights.cli.commands import app
from tests import toy


def test_a_part_is_verified_but_a_checkpoint_with_nothing_served_is_no_proof(start, tmp_path):
    (server,) = start()

    def verify(tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return CliRunner().invoke(app, ["verify", str(tmp_path), f"--url={server.url}"], catch_exceptions=False)

    assert verify({toy.Q: toy.weights(0)[toy.Q]}).exit_code == 0
    assert verify({toy.Q: toy.weights(1)[toy.Q]}).exit_code == 1
    with pytest.raises(UpdateRefused, match="Nothing was compared"):
        verify({toy.IGNORED: torch.ones(4)})
