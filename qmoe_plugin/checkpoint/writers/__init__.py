"""Writing checkpoints in the ecosystem's formats. A writer never changes a value: it holds it or refuses."""

from qmoe_plugin.checkpoint.contents import Contents, HeldTensor, HeldWeight
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.formats import choose_writer
from qmoe_plugin.checkpoint.writers.replacing import replacing

__all__ = [
    "Contents",
    "HeldTensor",
    "HeldWeight",
    "Writer",
    "choose_writer",
    "replacing",
]
