"""What each rank decides before it serves: how to stage each model, where the shadow lives, and how to commit."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import msgspec

from liveweights.core.manifest import Manifest
from liveweights.protocol import Role
from liveweights.settings import Settings
from liveweights.worker.by_twin import BATCH_BYTES
from liveweights.worker.host_memory import available_bytes
from liveweights.worker.model import Model, all_storages
from liveweights.worker.rank import Rank
from liveweights.worker.room import choose_shadow
from liveweights.worker.served import Contents, Served, digest_of
from liveweights.worker.sleep import Saver
from liveweights.worker.survey import METHODS, Survey, survey
from liveweights.worker.tasks import Tasks
from liveweights.worker.waiting import Waiting

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """A model as the server has loaded it."""

    model: Model
    manifest: Manifest
    """Of the checkpoint that it started on."""
    version: str | None = None
    dummy: bool = False
    likely_unused: frozenset[str] = frozenset()
    """The checkpoint's tensors that an update may leave out, should the loader not be traced."""


def start_rank(
    models: Mapping[Role, LoadedModel],
    settings: Settings,
    tasks: Tasks,
    saver: Saver,
    *,
    traceable: bool = True,
    holds_addresses: bool = False,
    ranks_on_host: int = 1,
    device_memory: Callable[[], tuple[int, int]] = lambda: (0, 0),
) -> Rank:
    """All ranks of a replica call this together, on the scheduler's thread.

    `traceable` says that the weights stay where they were loaded, and `holds_addresses` that compiled code reads them
    at fixed addresses. `device_memory` gives the free and the total bytes of an accelerator.
    """
    # Each rank has read its own environment and its own view of the checkpoint, and all must take the same branches.
    settings = msgspec.structs.replace(tasks.gather(settings)[0], stash_folder=settings.stash_folder)
    models = {role: _agreed(loaded, tasks) for role, loaded in models.items()}
    traceable = all(tasks.gather(traceable))
    device, target = tasks.device, models["target"].model
    nbytes = sum(s.nbytes() for s in all_storages([m for each in models.values() for m in each.model.modules]))
    surveys = {}
    for role, loaded in models.items():
        if traceable and loaded.manifest.specs:
            surveys[role] = survey(
                loaded.model,
                loaded.manifest,
                tasks.gather,
                tasks.rank,
                set(all_storages(target.modules[:1] if role == "draft" else [])),
                by_twin=settings.staging == "loader",
                dummy=loaded.dummy,
                likely_unused=loaded.likely_unused,
            )
        else:
            surveys[role] = Survey.blind(replace(loaded.manifest, optional=loaded.likely_unused))

    free, total = device_memory() if device.type != "cpu" else (available_bytes() // ranks_on_host, 0)
    # On a device, CUDA graphs and the memory saver hold addresses too.
    swaps = device.type == "cpu" and settings.commit == "auto" and not holds_addresses
    shadow = choose_shadow(settings, tasks, nbytes, free, total, swaps=swaps)

    served = {}
    for role, loaded in models.items():
        found, contents = surveys[role], Contents(version=loaded.version, dummy=loaded.dummy)
        method = max(found.method, settings.staging, key=METHODS.index)
        # A sender in the model's order leaves at most one group unfinished, and perhaps the start of the next.
        room = max([BATCH_BYTES, *(2 * group.nbytes for group in found.groups)])
        waiting = Waiting(room, settings.stash_folder) if found.twin else Waiting()
        served[role] = Served(
            role=role, model=loaded.model, survey=found, method=method, contents=contents, waiting=waiting
        )
        served[role].contents = replace(contents, digest=digest_of(tasks.gather(served[role].read())))
        logger.info("liveweights stages the %s by %s.", role, method)

    return Rank(
        served=served,
        shadow=shadow,
        saver=saver,
        between_steps=tasks.between_steps,
        stash_folder=settings.stash_folder,
    )


def _agreed(loaded: LoadedModel, tasks: Tasks) -> LoadedModel:
    """With the manifest of the first rank that found one."""
    views = tasks.gather((loaded.manifest, loaded.likely_unused))
    manifest, likely_unused = next((view for view in views if view[0].specs), views[0])
    return replace(loaded, manifest=manifest, likely_unused=likely_unused)
