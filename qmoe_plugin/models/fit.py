"""Whether a checkpoint's tensors are those that its config describes. This imports without transformers."""

import importlib.util
import re
from collections import defaultdict

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import Checkpoint

_LISTED = 6
_NEEDED = ("q_proj", "k_proj", "o_proj", "up_proj", "down_proj")
"""No block does without just one of these. Some have no gate, or use their keys as values."""


def check_fit(problems: list[str]) -> None:
    if problems:
        more = f"; and {len(problems) - _LISTED} more" if len(problems) > _LISTED else ""
        raise QmoeError(f"the checkpoint does not fit its model: {'; '.join(problems[:_LISTED])}{more}")


def match_with_model(checkpoint: Checkpoint, must_run: bool = True) -> tuple[list[str], list[str]]:
    """How the tensors differ from what the config describes; or, with a note, from layer to layer.

    Unless it `must_run`, a model that `from_pretrained` does not support counts as unknown.
    """
    unchecked = "tensors were not matched with a model"
    if importlib.util.find_spec("transformers") is None:
        return _gaps(checkpoint), [f"{unchecked}: transformers is not installed"]
    from qmoe_plugin.models.empty import UnknownFamily, empty_model, generation_config
    from qmoe_plugin.models.placement import place

    model = None
    try:
        model = empty_model(checkpoint, by_architecture=must_run)
        if must_run:
            generation_config(checkpoint)
        return place(checkpoint, model).problems, []
    except QmoeError as error:
        if not isinstance(error, UnknownFamily) and (must_run or model is None):
            raise
        if must_run and not _vllm_may_know(checkpoint):
            raise QmoeError(f"{error}; vLLM has no model for its `architectures` either") from None
        return _gaps(checkpoint), [f"{unchecked}: {error}"]


def _vllm_may_know(checkpoint: Checkpoint) -> bool:
    """It may also be installed elsewhere, or be allowed to run the checkpoint's own code."""
    architectures = checkpoint.config.get("architectures")
    if not isinstance(architectures, list) or not architectures:
        return False
    if checkpoint.config.get("auto_map") or importlib.util.find_spec("vllm") is None:
        return True
    from vllm import ModelRegistry

    return any(name in architectures for name in ModelRegistry.get_supported_archs())


def _gaps(checkpoint: Checkpoint) -> list[str]:
    """The projections whose absence is all that sets a block apart from the same block of another layer."""
    blocks: dict[str, set[str]] = defaultdict(set)
    for name in checkpoint.weights:
        block, _, projection = name.rpartition(".")
        blocks[block].add(projection)
    kinds = {(pattern_of(block), frozenset(held)) for block, held in blocks.items()}
    return [
        f"{block}.{projection}.weight is missing"
        for block, held in blocks.items()
        for projection in _NEEDED
        if projection not in held and (pattern_of(block), frozenset(held | {projection})) in kinds
    ]


def pattern_of(name: str) -> str:
    """The name with `*` for each number of a layer or an expert."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)
