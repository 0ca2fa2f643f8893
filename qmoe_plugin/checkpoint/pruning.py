"""compressed-tensors' `moe_sparsity_config`: how many experts each layer has kept."""

import re

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import MAX_EXPERTS, Config, check_count, quantization_settings

KEY = "moe_sparsity_config"
_METHODS = ("prune", "novice")


def pruning_of(config: Config) -> Config | None:
    """The checked settings. `prune` narrows the router; `novice` makes each lost expert a constant."""
    if not (settings := quantization_settings(config).get(KEY)):
        return None
    is_whole = isinstance(settings, dict) and isinstance(settings.get("num_experts"), list)
    if not is_whole or settings.get("method") not in _METHODS:
        raise QmoeError(
            f"`{KEY}` needs a `method`, {' or '.join(_METHODS)}, and a list `num_experts`; "
            f"found {settings!r:.80}"
        )
    for count in settings["num_experts"]:
        if count is not None:
            check_count(f"in `{KEY}`, each of `num_experts`", count, 1, MAX_EXPERTS)
    return settings


def kept_experts(config: Config, module: str) -> int | None:
    """The number of experts that this module's layer has kept, if the config gives one."""
    settings, layer = pruning_of(config), re.search(r"\blayers\.(\d+)\.", module)
    if not settings or not layer or re.search(r"(^|\.)mtp[._]", module):
        return None
    count = next(iter(settings["num_experts"][int(layer[1]) :]), None)
    return count and int(count)
