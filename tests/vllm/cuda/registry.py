"""The architectures in vLLM's registry that can have routed experts, found from their models' source."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tests.vllm.cuda.configs import default_config, model_type_of

_SOURCE = Path(find_spec("vllm").origin).parent.parent
_BUILDS_EXPERTS = re.compile(r"\b(FusedMoE\w*|RoutedExperts|fused_experts)\(|\bw13_weight\b")
_IMPORT = re.compile(
    r"^\s*from (\.[\w.]+|vllm\.(?:model_executor\.)?models\.[\w.]+) import (\([^)]*\)|.*)", re.M
)
_MODEL_PART = re.compile(r"Mo[eE]|DecoderLayer|ForCausalLM|(?<!Vision)Model\b|ForConditionalGeneration")
_NOT_A_MODEL = re.compile(r"\.(utils|interfaces\w*|registry|config|adapters|transformers)\b")
_NAMED = re.compile(r'"(\w+ForCausalLM)"')


@cache
def _text(module):
    path = _SOURCE / module.replace(".", "/")
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
    return "\n".join(file.read_text() for file in files if file.exists())


def _reaches_experts(module, modules, seen):
    """Whether a model builds experts, imports a part of a model that does, or names one as its decoder."""
    if module in seen or _NOT_A_MODEL.search(module):
        return False
    seen.add(module)
    text, package = _text(module), module.rpartition(".")[0]
    used = [
        package + source if source.startswith(".") else source
        for source, names in _IMPORT.findall(text)
        if _MODEL_PART.search(names)
    ]
    used += [modules[name] for name in _NAMED.findall(text) if name in modules]
    return bool(_BUILDS_EXPERTS.search(text)) or any(_reaches_experts(each, modules, seen) for each in used)


def _has_experts_by_default(architecture):
    """For a wrapper, which builds whichever decoder its config names."""
    try:
        return bool(re.search(r"experts': [1-9]", str(default_config(model_type_of(architecture)))))
    except Exception:  # Some config classes have no defaults.
        return False


def moe_architectures():
    """Drafts are left out, as they cannot be served alone. A few of the rest turn out to be dense."""
    from vllm.model_executor.models import registry

    left_out = registry._SPECULATIVE_DECODING_MODELS | registry._TRANSFORMERS_BACKEND_MODELS
    models = {name: model for name, model in registry.ModelRegistry.models.items() if name not in left_out}
    modules = {name: model.module_name for name, model in models.items()}
    generating = registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS
    return sorted(
        name
        for name, model in models.items()
        if re.search("Mo[eE]", name + model.class_name)
        or (_BUILDS_EXPERTS.search(_text(model.module_name)) and not _NOT_A_MODEL.search(model.module_name))
        or (name in generating and _reaches_experts(model.module_name, modules, set()))
        or (name in registry._MULTIMODAL_MODELS and _has_experts_by_default(name))
    )
