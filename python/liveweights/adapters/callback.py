"""A transformers `TrainerCallback` that keeps servers on the weights being trained."""

from typing import Any

from transformers import TrainerCallback

from liveweights.gather import Replicated
from liveweights.trainer.schedule import Publishes, Schedule


class PublishCallback(TrainerCallback):
    """Publishes when training begins, every `every` optimizer steps and when it ends, under `global_step`.

    Add it on every rank. `options` are those of `Schedule`, and `receipt` is that of the latest publish.
    Under FSDP1 pass `trainer`: callbacks are handed the module inside the wrapper, which holds only shards.
    """

    def __init__(self, publisher: Publishes[Any], every: int = 1, *, trainer: Any = None, **options: Any) -> None:
        self._schedule = Schedule(publisher, every, **options)
        self._trainer = trainer
        self.receipt: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A resumed run starts from weights that the server has not seen.
        self._sync(args, state, kwargs["model"], now=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._sync(args, state, kwargs["model"], now=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._sync(args, state, kwargs["model"], now=True)

    def _sync(self, args: Any, state: Any, model: Any, now: bool) -> None:
        if self._trainer is not None:
            model = self._trainer.model_wrapped
        if args.world_size > 1:
            model = Replicated(model)  # Callbacks get the model from inside DDP, which every rank would send.
        if (receipt := self._schedule.step(model, state.global_step, now=now)) is not None:
            self.receipt = receipt
