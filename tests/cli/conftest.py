from tests.store.conftest import s3_options  # noqa: F401
from tests.trainer.conftest import connect, nursery, stack, start  # noqa: F401
