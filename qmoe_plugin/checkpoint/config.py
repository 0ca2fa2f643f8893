"""A checkpoint's `config.json`, and the several places where producers put quantization settings."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.params import config_from_params

Config = dict[str, Any]

CONFIG = "config.json"
PARAMS = "params.json"
"""What Mistral's own layout has in its place."""
_SETTINGS_KEYS = ("quantization", "quantization_config", "compression_config")
RECIPE_FILE = "qmoe-recipe.yaml"
WEIGHTS_KEY = "transformers_weights"
"""The file that transformers is to load. It describes the stored weights, not the model."""
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}

MAX_JSON_BYTES = 100_000_000
MAX_LAYERS = 1024
MAX_EXPERTS = 65536
MAX_SIZE = 2**31

_LAYER_COUNT = re.compile(r"(\w+_)?(layers|n_layer|depth)|num_(\w+_)?blocks|first_k_dense_replace")
EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_SIZES = (
    "num_hidden_layers",
    "vocab_size",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)
_POSITIVE = re.compile(r"\w*norm_eps(ilon)?|rope_theta")


@contextmanager
def explained(what: str, *passing: type[Exception]) -> Iterator[None]:
    """Around another library's use of users' input. Its errors have no common base, so any is reworded."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (QmoeError, *passing)):
            raise
        cause = f"unknown or missing {error}" if isinstance(error, KeyError) else str(error) or repr(error)
        raise QmoeError(f"{what}: {' '.join(cause.split())}") from error


def check_count(name: str, value: Any, least: int, most: int) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most or value % 1:
        raise QmoeError(f"{name} must be a whole number from {least:,} to {most:,}, found {value!r:.40}")


def read_json(path: Path, check: Callable[[Config], Config] | None = None) -> Config:
    """The object in a JSON file. `check` is applied to it and to each object inside."""
    if not path.is_file():
        raise QmoeError(f"{path} is missing")
    check_count(f"the size of {path} in bytes", path.stat().st_size, 0, MAX_JSON_BYTES)
    try:
        content = json.loads(path.read_bytes(), object_hook=check)
    except QmoeError as error:
        raise QmoeError(f"in {path}, {error}") from None
    except (ValueError, RecursionError) as error:
        raise QmoeError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise QmoeError(f"{path} must hold a JSON object, found {type(content).__name__}")
    return content


def _checked(config: Config) -> Config:
    """Refuse what would exhaust the machine, or run and give nonsense. A list has a value for each layer."""
    given = {key: value for key, value in config.items() if not isinstance(value, list | dict | None)}
    for key, value in given.items():
        if isinstance(value, float) and math.isnan(value):
            raise QmoeError(f"`{key}` is NaN")
        if _POSITIVE.fullmatch(key) and isinstance(value, int | float) and not 0 < value < math.inf:
            raise QmoeError(f"`{key}` must be finite and above 0, found {value}")
        if key in ("num_hidden_layers", "num_nextn_predict_layers") or (
            _LAYER_COUNT.fullmatch(key) and isinstance(value, int) and value > MAX_LAYERS
        ):
            check_count(f"`{key}`", value, 0, MAX_LAYERS)
        if key in EXPERT_COUNTS and value:
            check_count(f"`{key}`", value, 0, MAX_EXPERTS)
    experts = next(filter(None, map(given.get, EXPERT_COUNTS)), 0)
    if experts and "num_experts_per_tok" in given:
        check_count("`num_experts_per_tok`", given["num_experts_per_tok"], 1, experts)
    if experts and (groups := given.get("n_group")):
        check_count("`n_group`", groups, 1, experts)
        check_count("`topk_group`", given.get("topk_group", 1), 1, groups)
    return config


def read_config(folder: Path) -> Config:
    """`config.json`, with a producer's side file filling in what its `quantization_config` lacks."""
    if (folder / PARAMS).exists() and not (folder / CONFIG).exists():
        config = _checked(config_from_params(read_json(folder / PARAMS, _checked)))
    else:
        config = read_json(folder / CONFIG, _checked)
    for key in _SIZES:
        if not isinstance(size := text_config(config).get(key), list | None):
            check_count(f"in {folder / CONFIG}, `{key}`", size, 1, MAX_SIZE)
    for name, method in SIDE_FILES.items():
        if (folder / name).exists():
            side = read_json(folder / name)
            side = {"quant_method": method, **(quantization_settings(side) or side)}
            embedded = quantization_settings(config)
            if not embedded or embedded.get("quant_method") == side["quant_method"]:
                return config | {"quantization_config": side | embedded}
    return config


def text_config(config: Config) -> Config:
    """The language model's settings, which a multimodal config nests."""
    nested = config.get("text_config")
    return config | nested if isinstance(nested, dict) else config


def quantization_settings(config: Config) -> Config:
    """The quantization settings, or an empty dict for a float checkpoint."""
    for holder in (config, text_config(config)):
        for key in _SETTINGS_KEYS:
            if settings := holder.get(key):
                if not isinstance(settings, dict):
                    raise QmoeError(f"`{key}` in config.json must be an object, found {settings!r}")
                return settings
    return {}


def without_quantization(config: Config) -> Config:
    """The config of the same model in float."""
    return {
        key: without_quantization(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (*_SETTINGS_KEYS, WEIGHTS_KEY)
    }
