"""An update that travels while the trainer goes on: the copy that it is sent from, and the thread that sends it."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch

from liveweights.core.manifest import Manifest
from liveweights.core.tensors import NamedTensors, Spec
from liveweights.gather import JointCall
from liveweights.protocol import Receipt

logger = logging.getLogger(__name__)


class Background:
    """One update at a time."""

    def __init__(self) -> None:
        self._copies: dict[str, torch.Tensor] = {}
        self._thread: threading.Thread | None = None

    @property
    def is_this_thread(self) -> bool:
        """A rolling commit's check runs there, and may use the publisher."""
        return self._thread is threading.current_thread()

    def capture(self, manifest: Manifest, tensors: NamedTensors) -> NamedTensors:
        """A copy on the host, in the served dtypes. Its memory is reused: fresh pages cost more than copying."""
        captured = []
        for name, tensor in tensors:
            spec = Spec(tuple(tensor.shape), (manifest.spec(name) or tensor).dtype)
            if name not in self._copies or Spec.of(self._copies[name]) != spec:
                with torch.inference_mode(False):  # A later capture may come from outside that mode.
                    self._copies[name] = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
            captured.append((name, self._copies[name].copy_(tensor.detach())))
        return captured

    def start(self, send: Callable[[], Receipt], ranks: JointCall | None) -> Future[Receipt]:
        """With `ranks`, rank 0 sends, and the future of every rank ends alike."""
        future: Future[Receipt] = Future()
        future.set_running_or_notify_cancel()
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

        def run() -> None:
            try:
                with torch.cuda.device(device):
                    future.set_result(ranks.run_on_rank_0(send) if ranks else send())
            except BaseException as error:
                # A loop that never looks at the future must still hear that its servers have gone stale.
                logger.error("An update failed in the background: %s", error)
                future.set_exception(error)

        self._thread = threading.Thread(target=run, name="liveweights-publish")
        self._thread.start()
        return future

    def wait(self) -> None:
        if self._thread and not self.is_this_thread:
            self._thread.join()

    def close(self) -> None:
        self.wait()
        self._copies.clear()
