"""What a new checkpoint must have in common with the running one. Headers and the config tell."""

import re
from collections.abc import Mapping
from typing import Any

from qmoe_kernels import QmoeError, quantize
from qmoe_plugin.checkpoint import StoredExperts, StoredWeight
from qmoe_plugin.loading.builder import Builder

# Settings of training, of decoding and of the file itself, in which fine-tunes of one model differ.
_HARMLESS = re.compile(
    r"(^|\.)(_|output_|max_position)|\.model_type|token_id|version|dtype|use_cache|auto_map|architectures"
    r"|dropout|loss|jitter|initializer|nextn"
)


def check_same_model(running: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> None:
    """vLLM keeps the model that it built, whatever the new `config.json` says."""
    for key in sorted(running.keys() & new.keys()):
        if isinstance(running[key], dict) and isinstance(new[key], dict):
            check_same_model(running[key], new[key], f"{prefix}{key}.")
        elif key == "sliding_window" and not new.get("use_sliding_window", True):
            pass  # transformers saves an unused window as null.
        elif running[key] != new[key] and not _HARMLESS.search(prefix + key):
            raise QmoeError(
                f"config.json has `{prefix}{key}` {new[key]!r}, but the running model was built with "
                f"{running[key]!r}; restart instead"
            )


def format_of(stored: StoredWeight, builder: Builder, name: str | None = None) -> str:
    """What a weight's packed layout depends on besides its shape. `name` is as for `Builder.weight`."""
    if (scheme := builder.scheme_of(stored, name)).is_float:
        return "float"
    sample = stored.read(range(0))
    if stored.scheme.is_float:
        sample = quantize(sample.codes.new_ones(1, stored.shape[1]), scheme)
    traits = {
        f"{sample.scale_dtype} scales": True,
        "row scales": sample.row_scale is not None,
        f"{sample.input_scheme} activations": sample.input_scheme is not None,
        "act-order": stored.act_order,
    }
    return f"{scheme} ({', '.join(trait for trait, holds in traits.items() if holds)})"


def expert_formats(stored: StoredExperts, builder: Builder) -> dict[str, str]:
    """For each matrix, by its place in the layer. Those of one scheme and size are taken to be alike."""
    formats = {}
    for projection in stored.projections:
        known: dict[object, str] = {}
        for number, weight in enumerate(projection.weights):
            if (
                kind := (builder.scheme_of(weight, projection.name), weight.input_scheme, weight.nbytes)
            ) not in known:
                known[kind] = format_of(weight, builder, projection.name)
            formats[f"{number}.{projection.name.rpartition('.')[2]}"] = known[kind]
    return formats


def check_same_formats(running: Mapping[str, str], new: Mapping[str, str]) -> None:
    for name, found in new.items():
        if found != running.get(name):
            raise QmoeError(
                f"{name}: the new weights are {found}, but the running ones are {running.get(name)}; "
                "restart instead"
            )
