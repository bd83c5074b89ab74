"""`ColocatedEngine`: a server that is the trainer's child, on the trainer's machine."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from liveweights.adapters.completion import Completion, Prompt
from liveweights.adapters.process import ServerProcess
from liveweights.adapters.sampler import Sampler
from liveweights.core.hostcopy import HostCopy
from liveweights.errors import Conflict, ServerUnavailable
from liveweights.gather import TensorStream, Weights, gather
from liveweights.protocol import InFlight, Receipt
from liveweights.trainer.frozen import Frozen, parse_frozen
from liveweights.trainer.publication import Specs, checked
from liveweights.trainer.publisher import Publisher

# A server's connections drop a moment before its process has ended.
_DYING_SECONDS = 2.0


class ColocatedEngine:
    """Owns a server, as a child of the trainer's process, and returns once it is ready. One thread updates it.

    `flags` are SGLang's, and `options` those of `ServerProcess`.
    `keep_copy` holds the last version in host memory, in the served dtype, for `restart`.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *flags: str | int | float | os.PathLike[str],
        keep_copy: bool = True,
        api_key: str | None = None,
        **options: Any,
    ) -> None:
        key = [f"--api-key={api_key}"] if api_key else []
        self._start = functools.partial(ServerProcess, model_path, *flags, *key, **options)
        self.process = self._start().__enter__()
        self.url = self.process.url
        self.publisher = Publisher(self.url, transport="shm", api_key=api_key)
        self._sampler = Sampler(self.publisher)
        self._copy = HostCopy() if keep_copy else None
        self._last: Receipt | None = None

    def generate(self, prompts: Sequence[Prompt], **sampling: Any) -> list[Completion]:
        """`n` completions of each prompt, in order. `sampling` holds SGLang's parameters."""
        with self._watched():
            return self._sampler.generate(prompts, **sampling)

    def update_weights(
        self,
        weights: Weights,
        version: str | int | None = None,
        partial: bool = False,
        in_flight: InFlight = "keep",
        *,
        rename: Callable[[str], str] | None = None,
        keep: Callable[[str], bool] | None = None,
        frozen: Frozen = None,
        adapter: str | None = None,
    ) -> Receipt:
        """As `Publisher.publish`. With a sharded model, the other ranks call that on `url` meanwhile."""
        publish = functools.partial(
            self.publisher.publish, version=version, partial=partial, in_flight=in_flight, frozen=frozen
        )

        def publish_a_copy(specs: Specs, stream: TensorStream) -> Receipt:
            assert self._copy is not None
            manifest = self.publisher.manifest()
            # A second copy, since a refusal must leave the first as it is.
            pairs = HostCopy().put_all(
                checked(manifest, specs, stream, partial=partial, prefixes=parse_frozen(frozen))[1], manifest
            )
            receipt = publish(pairs)
            self._copy.adopt(part for name, tensor in pairs for part in manifest.split(name, tensor))
            return receipt

        with self._watched():
            if adapter is not None:  # The publisher keeps its copy.
                return publish(weights, rename=rename, keep=keep, adapter=adapter)
            if self._copy is None:
                self._last = publish(weights, rename=rename, keep=keep)
            else:
                self._last = gather(weights, publish_a_copy, rename=rename, keep=keep)
        return self._last

    @contextlib.contextmanager
    def asleep(self, keep_weights: bool = True) -> Iterator[None]:
        """Lend the server's memory to the block. Without `keep_weights`, an update must follow it."""
        with self._watched():
            self.publisher.sleep(keep_weights=keep_weights)
        try:
            yield
        finally:
            with self._watched():
                self.publisher.wake()

    def restart(self) -> None:
        """Replace the server, dead or alive, by one at the same URL that serves the last weights and adapters."""
        if self._last is not None and self._copy is None:
            raise Conflict(f'With keep_copy=False there is no copy of version "{self._last.version}" to restart on.')
        self.process.stop()
        self.process = self._start(port=self.process.port).__enter__()
        try:
            if self._last is not None and self._copy:
                with self._watched():
                    self.publisher.publish(list(self._copy.items()), self._last.version, partial=True)
            for adapter in self.publisher.adapters():
                with self._watched():
                    if behind := self.publisher.level(adapter=adapter).behind:
                        raise Conflict(f"The new server did not take the adapter {adapter!r}: {behind[self.url]}")
        except BaseException:
            self.process.stop()  # It would go on serving the checkpoint.
            raise

    def close(self) -> None:
        try:
            self._sampler.close()
            self.publisher.close()
        finally:
            self.process.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """Where the server has died, say so with its log, in place of a failure to connect."""
        try:
            yield
        except ServerUnavailable:
            self.process.raise_if_ended(within=_DYING_SECONDS)
            raise
