"""A checkpoint's `config.json`, and the several places where producers put quantization settings."""

import json
from pathlib import Path
from typing import Any

from qmoe_kernels import QmoeError

Config = dict[str, Any]

_SETTINGS_KEYS = ("quantization", "quantization_config", "compression_config")
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def read_json(path: Path) -> Config:
    """The object in a JSON file."""
    if not path.is_file():
        raise QmoeError(f"{path} is missing")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise QmoeError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise QmoeError(f"{path} must hold a JSON object, found {type(content).__name__}")
    return content


def read_config(folder: Path) -> Config:
    """`config.json`, with a producer's side file filling in what its `quantization_config` lacks."""
    config = read_json(folder / "config.json")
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
        if key not in _SETTINGS_KEYS
    }
