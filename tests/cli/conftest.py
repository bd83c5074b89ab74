from tests.trainer.conftest import connect, nursery, stack, start  # noqa: F401
