"""Reading and writing checkpoints. Every dialect is read into the one form of `stored`."""

from qmoe_plugin.checkpoint.reader import Checkpoint, checkpoint_from_tensors, open_checkpoint
from qmoe_plugin.checkpoint.stored import StoredExperts, StoredProjection, StoredTensor, StoredWeight

__all__ = [
    "Checkpoint",
    "StoredExperts",
    "StoredProjection",
    "StoredTensor",
    "StoredWeight",
    "checkpoint_from_tensors",
    "open_checkpoint",
]
