"""A small `config.json` for any architecture: its config class's defaults, shrunk by key.

`architectures.yaml` adds what an architecture needs beyond that.
"""

import json
import re
from functools import cache
from pathlib import Path

import yaml

LAYERS, VOCABULARY = 2, 512
_TABLE = yaml.safe_load(Path(__file__).with_name("architectures.yaml").read_text())
# With these keys, a model would build latent or sparse attention.
_REMOTE_SIZES = {key: size for key, size in _TABLE["sizes"].items() if not re.search("lora|index", key)}
_SUFFIX = re.compile(r"(For[A-Z]\w+|Model)$")


def notes_on(architecture):
    """The rows of the table whose pattern matches, merged in order."""
    notes = {}
    for pattern, row in _TABLE["architectures"].items():
        if re.match(pattern, architecture):
            notes = _merged(notes, row)
    return notes


def _merged(old, new):
    both = {
        key for key in old.keys() & new.keys() if isinstance(old[key], dict) and isinstance(new[key], dict)
    }
    return old | new | {key: _merged(old[key], new[key]) for key in both}


@cache
def _model_types():
    """By architecture, and by the name of a model type without its punctuation."""
    from transformers.models.auto import configuration_auto, modeling_auto
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    kinds = {
        re.sub(r"\W|_", "", kind): kind
        for kind in (*configuration_auto.CONFIG_MAPPING_NAMES, *_CONFIG_REGISTRY)
    }
    for table in (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    ):
        for kind, name in table.items():
            kinds.setdefault(name, kind)
    return kinds


def default_config(kind):
    """None for a model type that only remote code defines."""
    from transformers import CONFIG_MAPPING
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    classes = _CONFIG_REGISTRY if kind in _CONFIG_REGISTRY else CONFIG_MAPPING
    return json.loads(classes[kind]().to_json_string(use_diff=False)) if kind in classes else None


def _shrunk(config, layers):
    depth, small = config.get("num_hidden_layers") or config.get("num_layers"), {}
    lists = [value for value in config.values() if isinstance(value, list) and len(value) == depth]
    # The first layer of each kind, so that every kind is built if there is room.
    kinds = list(map(str, zip(*lists, strict=True)))
    firsts = sorted({kinds.index(kind) for kind in kinds})
    kept = sorted([*firsts[::-1], *(at for at in range(len(kinds)) if at not in firsts)][:layers])
    for key, value in config.items():
        if key == "per_layer_config" and value:
            small[key] = {str(kept.index(int(at))): keys for at, keys in value.items() if int(at) in kept}
        elif key in ("vision_config", "audio_config") and isinstance(value, dict):
            # A tower's sizes must divide each other, and `--language-model-only` builds it without memory.
            small[key] = value | {name: 1 for name in value if re.search("depth$|num_hidden_layers$", name)}
        elif isinstance(value, dict):
            small[key] = _shrunk(value, layers)
        elif isinstance(value, list) and value in lists:
            small[key] = [value[at] for at in kept]
        elif key in ("num_hidden_layers", "num_layers"):
            small[key] = layers
        elif re.search("token_(id|index)$", key) and value is not None:
            small[key] = value % VOCABULARY if isinstance(value, int) else 2
        elif isinstance(value, list):
            small[key] = [_TABLE["sizes"].get(key, each) for each in value]
        else:
            small[key] = _TABLE["sizes"].get(key, value)
    return small


def model_type_of(architecture):
    if architecture.islower():
        return architecture
    stem, known = _SUFFIX.sub("", architecture).replace("_", "").lower(), _model_types()
    return notes_on(architecture).get("model_type") or known.get(architecture) or known.get(stem, stem)


def small_config(architecture):
    notes, kind = notes_on(architecture), model_type_of(architecture)
    if "like" in notes:
        config = small_config(notes["like"])
        kind = notes.get("model_type", config["model_type"])
    else:
        defaults = default_config(kind)
        config = _TABLE["remote"] | _REMOTE_SIZES if defaults is None else defaults
        config = _shrunk(config, LAYERS)
    for key, part in notes.get("parts", {}).items():
        config[key] = small_config(part)
    text = next(
        (config[key] for key in ("text_config", "llm_config", "language_config") if config.get(key)), config
    )
    text.update(_merged(text, notes.get("text", {})))
    config = _merged(config, notes.get("config", {})) | {"model_type": kind, "architectures": [architecture]}
    return _without(config, {"quantization_config", *notes.get("drop", ())})


def _without(config, keys):
    kept = {key: value for key, value in config.items() if key not in keys}
    return {key: _without(value, keys) if isinstance(value, dict) else value for key, value in kept.items()}


def write_config(folder, architecture):
    files = {"config.json": small_config(architecture)} | notes_on(architecture).get("files", {})
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content, indent=1))
