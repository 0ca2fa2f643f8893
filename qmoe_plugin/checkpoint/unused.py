"""The tensors that a checkpoint may hold and its model may have no place for."""

import re

from qmoe_plugin.checkpoint.config import Config, text_config

_UNUSED = re.compile(
    r"\.([kvq]|kv|prob)_(scale|zero_point)$|rotary\w*\.|inv_freq|\bposition_ids$|(^|\.)mtp[._]"
)


def is_unused(name: str, config: Config) -> bool:
    """Whether this is a KV-cache scale, a table of positions or part of a multi-token-prediction head."""
    config, layer = text_config(config), re.search(r"\blayers\.(\d+)\.", name)
    first, extra = config.get("num_hidden_layers") or 0, config.get("num_nextn_predict_layers") or 0
    return bool(_UNUSED.search(name) or (layer and extra and first <= int(layer[1]) < first + extra))
