"""A float checkpoint for any architecture, which fills every parameter of stock vLLM's model.

transformers writes it where it can. Otherwise vLLM's model is taken apart: each parameter gets the first
of a few likely names and layouts under which the model's own `load_weights` puts it back.
"""

import itertools
import re
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.vllm.cuda.worker import STOCK, configured

_UNSET = 2.0**100
_FUSIONS = {
    "qkv_proj": [("q_proj", "k_proj", "v_proj")],
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "conv1d": [("q_conv1d", "k_conv1d", "v_conv1d")],
    "w13": [("w1", "w3")],
    "fused_qkv_a_proj": [("q_a_proj", "kv_a_proj_with_mqa")],
}


def has_experts(model):
    return any(
        p.ndim == 3 and re.search(r"expert|w13|w2|w1\b|fc1_weight", name)
        for name, p in model.named_parameters()
    )


def write_checkpoint(folder, **flags):
    """Beside the `config.json` in `folder`. Returns where the names came from, or None for a dense model."""
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    with (
        configured(folder, **flags | STOCK) as config,
        set_default_torch_dtype(torch.bfloat16),
        torch.no_grad(),
    ):
        model = initialize_model(config)
        if not has_experts(model):
            return None
        source, tensors = "transformers", {}
        with suppress(Exception):
            tensors = _from_transformers(folder)
        if not tensors or _unfilled(model, tensors):
            source, tensors = "vLLM", _taken_apart(model)
        tensors = {
            name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
        }
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
        return source


def _from_transformers(folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])
    with torch.device("meta"):
        model = kind(config)
    if sum(parameter.numel() for parameter in model.parameters()) > 40e6:
        return {}
    model.to_empty(device="cpu").tie_weights()
    for tensor in model.state_dict().values():
        tensor.copy_(_noise(tensor.shape, tensor.dtype))
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        return load_file(f"{scratch}/model.safetensors")


_NOISE = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0)) * 0.02
_STARTS = itertools.count(0, 7)


def _noise(shape, dtype):
    """Cut from one sample, which is much quicker than drawing each tensor."""
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return torch.zeros(shape, dtype=dtype)
    count, start = torch.Size(shape).numel(), next(_STARTS)
    sample = _NOISE if start + count <= len(_NOISE) else _NOISE.repeat(2 + count // len(_NOISE))
    return sample[start : start + count].to(dtype, copy=True).view(shape)


def _is_float(parameter):
    return parameter.is_floating_point() and parameter.dtype.itemsize > 1


def _unfilled(model, tensors, parameters=None):
    """Those of `parameters` that loading `tensors` does not fill. By default all, and an error counts."""
    watched = parameters or {name: each for name, each in model.named_parameters() if _is_float(each)}
    for parameter in watched.values():
        parameter.data.fill_(_UNSET if _is_float(parameter) else 1)
    try:
        model.load_weights((name, tensor.detach()) for name, tensor in sorted(tensors.items()))
    except Exception:
        if parameters is None:
            return list(watched)
    return [name for name, each in watched.items() if (each.data == (_UNSET if _is_float(each) else 1)).any()]


def _taken_apart(model):
    tensors, lost, aliases = {}, [], defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[parameter].append(name)
    for parameter, (name, *others) in aliases.items():
        if not parameter.numel() or parameter.is_meta:
            continue
        attempts = (
            {rename(key): _noise(shape, parameter.dtype) for key, shape in layout.items()}
            for alias in (name, *others)
            for layout in _layouts(model, alias, parameter)
            for rename in _renamings(model, next(iter(layout)))
        )
        found = next((each for each in attempts if not _unfilled(model, each, {name: parameter})), None)
        tensors |= found or {}
        lost += [] if found else [name]
    if lost:
        raise LookupError(f"no name was found for {', '.join(lost)}")
    return tensors


def _layouts(model, name, parameter):
    """Each is the names and shapes of the tensors that may make up a parameter."""
    path, _, leaf = name.rpartition(".")
    layer, shape = model.get_submodule(path), parameter.shape
    if match := re.fullmatch(r"w(13|2|)(?:_(weight|bias)|s)", leaf):
        block = path.removesuffix(".routed_experts").removesuffix(".experts") + ".experts"
        yield from _expert_layouts(layer, block, match[1] == "2", match[2] or "weight", shape)
    if hasattr(layer, "org_vocab_size") and shape:
        yield {name: (layer.org_vocab_size, *shape[1:])}
    parent, _, last = path.rpartition(".")
    for parts in _fusions(model, last) if shape else ():
        sizes = getattr(layer, "output_sizes", ())[: -1 if getattr(layer, "padding_size", 0) else None]
        parts = [part for part in parts if "padding" not in part]
        # The first tensor may fill several of the layer's partitions.
        spare = len(sizes) - len(parts)
        heights = (
            [sum(sizes[: spare + 1]), *sizes[spare + 1 :]]
            if spare >= 0
            else [shape[0] // len(parts)] * len(parts)
        )
        yield {
            f"{parent}.{part}.{leaf}": (size, *shape[1:]) for part, size in zip(parts, heights, strict=True)
        }
    yield {name: shape}


def _fusions(model, fused):
    for module in model.modules():
        if parts := (getattr(module, "packed_modules_mapping", None) or {}).get(fused):
            yield parts
        if mapper := getattr(module, "hf_to_vllm_mapper", None):
            rules = mapper.orig_to_new_stacked.items()
            if parts := [old.strip(".").split(".")[-1] for old, (new, _) in rules if fused in new.split(".")]:
                yield parts
    yield from _FUSIONS.get(fused, ())


def _expert_layouts(layer, path, is_down, suffix, shape):
    count, height, *width = shape
    own = [getattr(layer, f"ckpt_{role}_proj_name", None) for role in ("gate", "up", "down")]
    for gate, up, down in (own, ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")):
        if parts := [part for part in ([down] if is_down else [gate, up]) if part]:
            each = (height // len(parts), *width)
            yield {f"{path}.{number}.{part}.{suffix}": each for number in range(count) for part in parts}
            yield {f"{path.removesuffix('.experts')}.{part}.{suffix}": (count, *each) for part in parts}
            yield {f"{path.removesuffix('.experts')}.{part}": (count, *each) for part in parts}
    stacked = f"{path}.{'down_proj' if is_down else 'gate_up_proj'}{'_bias' * (suffix == 'bias')}"
    yield {stacked: shape}
    yield {stacked: (count, *width, height)}
    yield {f"{path}.w{2 if is_down else 13}_{suffix}": shape}


def _renamings(model, name):
    """From vLLM's names back to a checkpoint's: with each choice of its mapper's rules undone."""
    rules = []
    if mapper := getattr(model, "hf_to_vllm_mapper", None):
        for table in (mapper.orig_to_new_suffix, mapper.orig_to_new_prefix, mapper.orig_to_new_substr):
            rules += [(new, old) for old, new in table.items() if new and new in name]

    def by(chosen):
        def rename(key):
            for new, old in chosen:
                key = key.replace(new, old, 1)
            return key

        return rename

    rules = rules[:4]
    for count in range(len(rules), -1, -1):
        yield from map(by, itertools.combinations(rules, count))
