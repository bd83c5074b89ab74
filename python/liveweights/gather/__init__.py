"""From a trainer's model to named tensors: through FSDP, ZeRO-3, PEFT and other wrappers.

Start at `stream.gather`. `module` finds a module's tensors, `shards` and `lora` read one of them whole, and `ranks`
keeps the trainer's ranks in step meanwhile. `layout` converts a state dict for the server that gets it.
"""

from liveweights.gather.layout import in_checkpoint_layout
from liveweights.gather.module import ModuleTensors, Replicated
from liveweights.gather.ranks import JointCall
from liveweights.gather.selection import TensorStream
from liveweights.gather.stream import Weights, gather, gather_jointly

__all__ = [
    "JointCall",
    "ModuleTensors",
    "Replicated",
    "TensorStream",
    "Weights",
    "gather",
    "gather_jointly",
    "in_checkpoint_layout",
]
