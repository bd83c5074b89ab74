"""The ways to update stock SGLang, each at its cheapest: one bucket, no flush, and a pause only if requests run."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor

from safetensors.torch import save_file

from benchmark.rig import call, cloned
from tests.server.senders import BroadcastSender, TensorSender, succeeded, transaction


class Stock(contextlib.ExitStack):
    """`ways` maps a name to a function of the tensors. Several servers are updated at once."""

    def __init__(self, *urls):
        super().__init__()
        self.urls, self.is_generating = urls, False
        self._folder = self.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        self._pool = self.enter_context(ThreadPoolExecutor(len(urls)))
        self._groups = {url: self.enter_context(BroadcastSender(url)) for url in urls}
        self._in_shared_memory = {}
        self.ways = {
            "save and load": self.by_disk,
            "broadcast": self.by_broadcast,
            "tensor": self.by_tensor,
            "tensor, already in shared memory": self.by_shared_tensor,
        }

    def by_disk(self, tensors):
        save_file(tensors, f"{self._folder}/model.safetensors")
        self._each(lambda url: call(url, "/update_weights_from_disk", model_path=self._folder, flush_cache=False))

    def by_broadcast(self, tensors):
        self._each(lambda url: self._send(self._groups[url], tensors))

    def by_tensor(self, tensors):
        """Serializing moves a tensor to shared memory. These aliases leave the trainer's own tensors where they are."""
        aliases = {name: tensor.new_empty(0).set_(tensor.untyped_storage()[:]) for name, tensor in tensors.items()}
        self._by_handle({name: alias.view(tensors[name].shape) for name, alias in aliases.items()})

    def by_shared_tensor(self, tensors):
        """As if the trainer kept its weights there, in the served dtype, so that it copies nothing."""
        if id(tensors) not in self._in_shared_memory:
            self._in_shared_memory[id(tensors)] = cloned(tensors)
        self._by_handle(self._in_shared_memory[id(tensors)])

    def _by_handle(self, tensors):
        requests = {url: TensorSender(url).request(tensors) for url in self.urls}

        def update(url):
            with transaction(url):
                call(url, TensorSender.route, **requests[url], flush_cache=False)

        self._each(update)

    def _send(self, sender, tensors):
        with transaction(sender.url):
            succeeded(sender.send(tensors, flush_cache=False))

    def _each(self, update):
        def paused(url):
            call(url, "/pause_generation", mode="in_place")
            update(url)
            call(url, "/continue_generation", torch_empty_cache=False)

        list(self._pool.map(paused if self.is_generating else update, self.urls))
