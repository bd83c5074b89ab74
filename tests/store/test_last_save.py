import subprocess
import sys

import torch

from liveweights import Store

AT_EXIT = """
import atexit, sys, torch
from liveweights import Store
Store(sys.argv[1]).publish({"w": torch.zeros(64)}, "1")
atexit.register(lambda: Store(sys.argv[1]).publish({"w": torch.ones(64)}, "2"))
"""


def test_a_version_can_be_saved_as_the_trainer_exits(tmp_path):
    subprocess.run([sys.executable, "-c", AT_EXIT, tmp_path], check=True)
    assert torch.equal(Store(tmp_path).load("2")["w"], torch.ones(64))
