"""What a fleet asks Ray for by default."""

import functools
import os

import pytest

from liveweights import UpdateRefused
from liveweights.fleet import Fleet, local_ray
from liveweights.fleet.resources import default_resources
from tests.fleet.launch import Toy


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [
        ([], 1),
        (["--tp-size=2", "--mem-fraction-static", 0.5], 2),
        (["--tp", 2, "--data-parallel-size", "3"], 6),
        (["--tensor-parallel-size=4", "--dp-size=4", "--enable-dp-attention"], 4),
        (["--tp-size=4", "--attn-dp-size=2", "--ep-size=4"], 4),
        (["--tp-size=2", "--device=cpu"], None),
    ],
)
def test_one_gpu_for_each_rank_where_ray_has_any(flags, gpus):
    assert default_resources(flags, {"CPU": 8, "GPU": 8}).get("GPU") == gpus
    assert default_resources(flags, {"CPU": 8}) == {"CPU": 1}


@pytest.mark.parametrize("flag", ["--tp-size=two", "--config=server.yaml"])
def test_ranks_that_cannot_be_counted_are_refused(flag):
    with pytest.raises(UpdateRefused, match="ranks"):
        default_resources([flag], {"GPU": 8})


@pytest.mark.slow
def test_each_server_sees_gpus_of_its_own(hatchery, tmp_path):
    """Ray hands out the GPUs that it is told of, whether or not they exist."""

    def launch(folder, *arguments, **options):
        (folder / os.environ["CUDA_VISIBLE_DEVICES"]).touch()
        return Toy(*arguments, **options)

    launch = functools.partial(launch, tmp_path)
    with local_ray(num_cpus=2, num_gpus=4), Fleet(hatchery.path, "--tp-size=2", size=2, launch=launch):
        seen = [file.name.split(",") for file in tmp_path.iterdir()]
    assert list(map(len, seen)) == [2, 2] and sorted(seen[0] + seen[1]) == ["0", "1", "2", "3"]
