"""Brings new, restarted and lagging servers to what the fleet serves, and only then puts them into service."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from liveweights.errors import LiveWeightsError
from liveweights.fleet.crew import Crew
from liveweights.fleet.history import History
from liveweights.fleet.member import Instance
from liveweights.protocol import Abort, Done, Status
from liveweights.trainer.publisher import Publisher
from liveweights.trainer.roster import poll

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 10.0
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 30.0


class Keeper:
    def __init__(
        self,
        crew: Crew,
        history: History,
        turn: Callable[[], AbstractContextManager[object]],
        publisher_for: Callable[[list[str]], Publisher],
    ) -> None:
        self.released: set[str] = set()
        """The tags that the fleet has released."""
        self.keeps_weights = False
        self._crew, self._history, self._turn, self._publisher_for = crew, history, turn, publisher_for
        self._thread = threading.Thread(target=self._run, name="liveweights-keeper", daemon=True)
        self._thread.start()

    def prefetch(self, url: str) -> None:
        """Reading a whole model from a store is slow, so a new server does it before it takes a turn from updates."""
        if stored := self._history.current["target"].stored:
            # `admit` tries again, and keeps the reason.
            with contextlib.suppress(LiveWeightsError), self._publisher_for([url]) as publisher:
                publisher.pull(*stored)

    def admit(self) -> None:
        """One try for every server that is not level. A frozen one holds up no update."""
        if not (answering := list(self._statuses(self._unlevel()))):
            return
        with self._turn():
            before = self._statuses([instance for instance in answering if not instance.level])
            for status in before.values():
                self._history.learn(status)
            self._bring(before)
            for instance, status in self._statuses(list(before)).items():
                self._judge(instance, before[instance], status)
            self._crew.refresh()

    def join(self) -> None:
        self._thread.join(_STATUS_SECONDS)

    def _run(self) -> None:
        crew, delay = self._crew, _RETRY_SECONDS
        tried: tuple[set[Instance], int] = (set(), -1)

        def has_news() -> bool:
            unlevel = set(self._unlevel())
            return crew.closed or bool(unlevel - tried[0] or (unlevel and crew.step != tried[1]))

        while True:
            with crew.changed:
                is_news = crew.changed.wait_for(has_news, delay if tried[0] else _RETRY_SECONDS)
            if crew.closed:
                return
            delay = _RETRY_SECONDS if is_news or not tried[0] else min(2 * delay, _LONGEST_RETRY_SECONDS)
            unlevel, step = self._unlevel(), crew.step
            try:
                self.admit()
            except Exception:  # Without this thread no server would ever join again.
                logger.exception("Cannot bring the fleet's servers level.")
            tried = ({instance for instance in unlevel if not instance.level}, step)

    def _unlevel(self) -> list[Instance]:
        return [instance for instance in self._crew.instances() if not instance.level]

    def _bring(self, statuses: dict[Instance, Status]) -> None:
        for instance, status in statuses.items():
            instance.error = None
            with _noting([instance]):
                # No update of ours is under way, so this is one that the server was left out of.
                if status.transaction:
                    instance.server.call("/abort_weight_update", Abort(status.transaction.id), Done)
                if overslept := sorted(_released(status) - self.released):
                    instance.server.call("/resume_memory_occupation", {"tags": overslept}, Done)
        for role, recipe in self._history.current.items():
            behind = {each.server.url: each for each, status in statuses.items() if not recipe.is_on(status, role)}
            if not behind:
                continue
            for instance in behind.values():
                instance.took_last = False
            with _noting(list(behind.values())), self._publisher_for(list(behind)) as publisher:
                for receipt in recipe.send(publisher, role):
                    for url, why in receipt.failed.items():
                        behind[url].error = why

    def _judge(self, instance: Instance, before: Status, status: Status) -> None:
        missed = [recipe for role, recipe in self._history.current.items() if not recipe.is_on(status, role)]
        if not missed and self._sleeps_alike(instance, status):
            instance.step, instance.level, instance.has_served = self._crew.step, True, True
            instance.error, instance.setbacks = None, 0
            return
        instance.error, instance.setbacks = instance.error or self._mismatch(status), instance.setbacks + 1
        if instance.has_served and any(recipe.needs_checkpoint for recipe in missed):
            instance.restart()
        # One that merely lags stays in service. One that serves what the fleet never has does not.
        elif instance.step == self._crew.step or status.models != before.models:
            instance.step = None

    def _sleeps_alike(self, instance: Instance, status: Status) -> bool:
        """A sleeping fleet has lent its GPUs to the trainer."""
        with _noting([instance]):
            if awake := sorted(self.released - _released(status)):
                body = {"tags": awake, "keep_weights": self.keeps_weights}
                instance.server.call("/release_memory_occupation", body, Done)
            return not _released(status) - self.released
        return False

    def _mismatch(self, status: Status) -> str:
        wanted = self._history.current["target"]
        source = f", and {wanted.stored[1]} has other weights under that label" if wanted.stored else ""
        return (
            f'It serves version "{status.version}" with digest {status.digest}. '
            f'The fleet serves "{wanted.label}" with digest {wanted.digest}{source}.'
        )

    def _statuses(self, instances: list[Instance]) -> dict[Instance, Status]:
        answers, statuses = poll([instance.server for instance in instances], _STATUS_SECONDS), {}
        for instance in instances:
            if isinstance(answer := answers[instance.server], Status):
                statuses[instance] = answer
            else:
                instance.error = str(answer)
        return statuses


def _released(status: Status) -> set[str]:
    return {tag for tag, state in status.memory.items() if state == "released"}


@contextlib.contextmanager
def _noting(instances: list[Instance]) -> Iterator[None]:
    """A failure goes into the status of those that it concerns, and the rest go on."""
    try:
        yield
    except LiveWeightsError as error:
        for instance in instances:
            instance.error = str(error)
