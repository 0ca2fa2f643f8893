"""The tensors that a checkpoint may hold and its model may have no place for."""

import re

from qmoe_plugin.checkpoint.config import Config, text_config
from qmoe_plugin.checkpoint.families import family_of

_UNUSED = re.compile(
    r"\.([kvq]|kv|prob)_(scale|zero_point)$|rotary\w*\.|inv_freq|\bposition_ids$|(^|\.)mtp[._]"
)
_MISTRAL_VISION = re.compile(r"(vision_encoder|vision_language_adapter|patch_merger|pre_mm_projector_norm)\.")
"""`params.json` is read as the language model's config alone."""


def is_unused(name: str, config: Config) -> bool:
    """Whether this is a KV-cache scale, a table of positions, or part of a head or tower beside the model."""
    config, layer = text_config(config), re.search(r"\blayers\.(\d+)\.", name)
    if family_of(config).mistral and _MISTRAL_VISION.match(name):
        return True
    first, extra = config.get("num_hidden_layers") or 0, config.get("num_nextn_predict_layers") or 0
    return bool(_UNUSED.search(name) or (layer and extra and first <= int(layer[1]) < first + extra))


def cache_scale_name(name: str) -> str:
    """The usual name of a scale of attention's queries, keys, values or probabilities, given Quark's."""
    return re.sub(r"(?<=\.)(?:([qkv])_proj\.|(prob)_)output_scale$", r"\1\2_scale", name)
