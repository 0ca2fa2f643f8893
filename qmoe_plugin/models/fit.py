"""Whether a checkpoint's tensors are those that its config describes. This imports without transformers."""

import importlib.util

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import Checkpoint

_LISTED = 6


def check_fit(problems: list[str]) -> None:
    if problems:
        more = f"; and {len(problems) - _LISTED} more" if len(problems) > _LISTED else ""
        raise QmoeError(f"the checkpoint does not fit its model: {'; '.join(problems[:_LISTED])}{more}")


def match_with_model(checkpoint: Checkpoint, must_run: bool = True) -> tuple[list[str], list[str]]:
    """How the tensors differ from what the config describes; or else a note that this cannot be told.

    Unless it `must_run`, a model that `from_pretrained` does not support is one that cannot be told.
    """
    unchecked = "tensors were not matched with a model"
    if importlib.util.find_spec("transformers") is None:
        return [], [f"{unchecked}: transformers is not installed"]
    from qmoe_plugin.models.empty import UnknownFamily, empty_model
    from qmoe_plugin.models.placement import place

    model = None
    try:
        model = empty_model(checkpoint)
        return place(checkpoint, model).problems, []
    except QmoeError as error:
        if not isinstance(error, UnknownFamily) and (must_run or model is None):
            raise
        return [], [f"{unchecked}: {error}"]  # vLLM may still know it.
