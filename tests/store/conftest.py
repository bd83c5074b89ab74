import uuid

import pytest

from liveweights.store import Store
from tests.store import s3


@pytest.fixture(scope="session")
def s3_options(tmp_path_factory):
    """A SeaweedFS server on loopback, with the bucket `weights`."""
    if s3.WEED is None:
        pytest.skip(s3.NO_WEED)
    with s3.seaweedfs(tmp_path_factory.mktemp("s3")) as options:
        yield options


@pytest.fixture(params=["folder", "memory", "s3"])
def open_store(request, tmp_path):
    """Opens one store again and again, as separate processes would. Its path would match nothing as a glob."""
    if request.param == "s3":
        place = f"s3://weights/{uuid.uuid4().hex}/run [1]", request.getfixturevalue("s3_options")
    else:
        place = (tmp_path / "run [1]" if request.param == "folder" else f"memory://{uuid.uuid4().hex}/run [1]", None)
    return lambda **options: Store(*place, **options)
