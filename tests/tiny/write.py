"""Laying a tiny model out on disk as each producer does."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from tests.tiny.dialects import DIALECTS
from tests.tiny.families import VOCABULARY, as_matrices, family_of, float_model

CASES = [
    (family, dialect)
    for family, dialects in {
        "mixtral": ("fp8-tensor", "gptq-actorder", "mlx"),
        "qwen2_moe": ("awq", "ct-mixed", "mlx"),
        "qwen3_moe": ("ct-actorder", "ct-nvfp4", "mxfp8"),
        "deepseek_v3": ("fp8-block", "modelopt-nvfp4", "mlx"),
        "glm4_moe": ("fp8-block", "ct-mixed", "awq"),
        "olmoe": ("gptq-actorder", "modelopt-fp8", "mlx"),
        "granitemoe": ("ct-nvfp4", "fp8-block", "mlx"),
        "gpt_oss": ("mxfp4", "modelopt-nvfp4", "mlx"),
        "llama4": ("modelopt-fp8", "modelopt-nvfp4", "ct-mixed", "mlx"),
        "nemotron_h": ("modelopt-nvfp4", "fp8-tensor"),
        "qwen3_next": ("fp8-block",),
        "llama": ("gptq-actorder", "fp8-block", "mlx"),
        "gemma2": ("mlx",),
    }.items()
    for dialect in ("float", *dialects)
]
"""Every family in float and in the dialects that it is published in, and every dialect at least once."""

INPUT_IDS = torch.randint(3, VOCABULARY, (1, 24), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def write_tiny(folder, family, dialect="float"):
    """Write a checkpoint and its `expected.npz`, and return the folder.

    The logits come from stock transformers in float32, on the weights that the stored tensors stand for.
    """
    folder = Path(folder)
    if dialect == "float":
        model = float_model(family)
        write_expected(folder, model(INPUT_IDS).logits)
        model.bfloat16().save_pretrained(folder)
        return folder
    model, tensors = quantized_model(family, dialect)
    write_expected(folder, model(INPUT_IDS).logits)
    save_file(
        {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()},
        folder / "model.safetensors",
    )
    config = model.config.to_diff_dict() | {
        "dtype": "bfloat16",
        "quantization_config": DIALECTS[dialect].settings,
    }
    if dialect == "mlx":
        config["quantization"] = config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    return folder


def quantized_model(family, dialect):
    """A stock float32 model that holds the dequantized weights, and the tensors to store."""
    model = float_model(family)
    return model, encode_model(model, family, dialect)


def encode_model(model, family, dialect):
    """The tensors to store. The model is left with the weights that they stand for."""
    return _Writer(model, family_of(family), DIALECTS[dialect]).write()


def write_expected(folder, logits):
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "expected.npz", input_ids=INPUT_IDS.numpy(), logits=np.asarray(logits))


def read_expected(folder):
    """`input_ids` [1, 24] and `logits` [1, 24, 256]."""
    with np.load(Path(folder) / "expected.npz") as arrays:
        return torch.from_numpy(arrays["input_ids"]), torch.from_numpy(arrays["logits"])


def relative_error(found, expected):
    return float((found.detach().double() - expected).norm() / expected.norm())


class _Writer:
    """Encodes a model's parameters, and overwrites each with what its codes stand for."""

    def __init__(self, model, family, dialect):
        self.model, self.family, self.dialect, self.tensors = model, family, dialect, {}

    def write(self):
        state = self.model.state_dict()
        if self.model.config.tie_word_embeddings:
            del state["lm_head.weight"]
        for name, values in state.items():
            stored = self.family.on_disk(name)
            module = stored.removesuffix(".weight")
            if ".experts." in name:
                if name.endswith("_proj"):
                    self._experts(stored, as_matrices(self.family, name, values), state.get(f"{name}_bias"))
            elif self.dialect.method == "mlx" and module.endswith("kv_b_proj"):
                self._latent_attention(module.removesuffix(".kv_b_proj"), values)
            elif values.ndim == 2 and not self._is_bare_router(module):
                self._add(f"{module}.", self._encode(module, values))
            else:
                self.tensors[stored] = values if "score" in name else values.bfloat16()
        return self.tensors

    def _is_bare_router(self, module):
        return module.endswith(".gate") and "n_routed_experts" in self.family.settings

    def _add(self, prefix, parts):
        self.tensors |= {prefix + suffix: tensor for suffix, tensor in parts.items()}

    def _encode(self, module, matrix):
        parts, real = self.dialect.encode(module, matrix.contiguous()) or (
            {"weight": matrix.bfloat16()},
            matrix,
        )
        matrix.copy_(real)
        return parts

    def _encode_stack(self, module, matrices):
        each = [self._encode(module, matrix) for matrix in matrices]
        return {suffix: torch.stack([parts[suffix] for parts in each]) for suffix in each[0]}

    def _latent_attention(self, attention, weight):
        config = self.model.config
        heads = weight.unflatten(0, (config.num_attention_heads, -1))
        keys, values = heads.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
        self._add(f"{attention}.embed_q.", self._encode_stack("embed_q", keys.mT))
        self._add(f"{attention}.unembed_out.", self._encode_stack("unembed_out", values))

    def _experts(self, name, matrices, bias):
        method = self.dialect.method
        if self.family.k_major and method in ("mxfp4", "modelopt"):
            return self._fused_experts(name, matrices, bias)
        block, _, kind = name.rpartition(".experts.")
        half = matrices.shape[1] // 2
        if kind != "gate_up_proj":
            rows = {1 if kind == "up_proj" else 2: slice(None)}
        elif self.family.model_type == "gpt_oss":
            rows = {0: slice(0, None, 2), 1: slice(1, None, 2)}
        else:
            rows = {0: slice(half), 1: slice(half, None)}
        for role, part in rows.items():
            biases = {} if bias is None else {"bias": bias[:, part].bfloat16()}
            if method == "mlx":
                holder = "experts" if self.family.k_major else "switch_mlp"
                module = f"{block}.{holder}.{('gate', 'up', 'down')[role]}_proj"
                self._add(f"{module}.", self._encode_stack(module, matrices[:, part]) | biases)
                continue
            for number, matrix in enumerate(matrices[:, part]):
                module = f"{block}.experts.{number}.{self.family.projections[role]}"
                self._add(
                    f"{module}.", self._encode(module, matrix) | {k: v[number] for k, v in biases.items()}
                )

    def _fused_experts(self, name, matrices, bias):
        if self.dialect.method == "mxfp4":
            parts = self._encode_stack(name, matrices)
            parts["blocks"] = parts["blocks"].unflatten(2, (-1, 16))
        else:
            # As one tall matrix, so that one tensor-wide scale serves every expert.
            tall = matrices.flatten(0, 1).clone()
            parts = {
                suffix: part.unflatten(0, matrices.shape[:2]).mT if part.ndim == 2 else part
                for suffix, part in self._encode(name, tall).items()
            }
            matrices.copy_(tall.view(matrices.shape))
            self.tensors[name] = parts.pop("weight")
        self._add(f"{name}_", parts | ({} if bias is None else {"bias": bias.bfloat16()}))
