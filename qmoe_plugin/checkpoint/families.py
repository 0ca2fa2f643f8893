"""The one table of what model families do differently on disk."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qmoe_plugin.checkpoint.config import Config


@dataclass(frozen=True)
class Family:
    """A family's quirks. Those that start with `mlx_` concern only mlx-lm's version of it.

    Attributes:
        interleaved: whether gate and up alternate by row, where they are fused.
        numbered: whether gate, up and down are named `w1`, `w3` and `w2`.
        chunked_qkv: whether a fused FP8 `qkv_proj` is stored in chunks, as `mimo.py` describes.
        misnamed: regexes for names that transformers saves wrongly -> what the model's makers write.
        mlx_holder: the module that holds stacked experts.
        mlx_renames: parts of mlx-lm's names -> those of a float checkpoint.
        mlx_norms: a regex that finds the norms that are stored with 1 added.
        mlx_unconverted: a regex of names that tell mlx-lm that it has yet to add that 1.
        mlx_folds: whether the config's multipliers are multiplied into the weights.
        mlx_keys: config keys that mlx-lm needs and transformers no longer writes.
    """

    interleaved: bool = False
    numbered: bool = False
    chunked_qkv: bool = False
    misnamed: Mapping[str, str] = field(default_factory=dict)
    mlx_holder: str = "switch_mlp"
    mlx_renames: Mapping[str, str] = field(default_factory=dict)
    mlx_norms: str | None = None
    mlx_unconverted: str | None = None
    mlx_folds: bool = False
    mlx_keys: tuple[str, ...] = ()

    def corrected(self, name: str) -> str:
        for pattern, replacement in self.misnamed.items():
            name = re.sub(pattern, replacement, name)
        return name


_QWEN_NORMS = r"(input_layernorm|post_attention_layernorm|model\.norm|\.q_norm|\.k_norm)\.weight$"

_QUIRKS: dict[str, dict[str, Any]] = {
    r"gpt_oss\b": {"interleaved": True},
    r"gpt_oss|llama4|afmoe|dots1": {"mlx_holder": "experts"},
    r"mixtral|phimoe|minimax": {"numbered": True},
    r"(?i).*mimo_?v2": {"chunked_qkv": True},
    r"kimi_linear\b": {"misnamed": {r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)": ".mlp."}},
    r"falcon_h1\b": {"mlx_folds": True},
    r"glm4_moe\b": {"mlx_keys": ("head_dim",)},
    r"qwen|olmoe": {"mlx_keys": ("num_experts",)},
    r"qwen3_moe\b": {"mlx_keys": ("num_experts", "head_dim")},
    r"qwen3_next": {"mlx_norms": _QWEN_NORMS, "mlx_unconverted": r"^model\.layers\.\d+\.mlp\.experts\."},
    r"qwen3_5": {
        "mlx_norms": _QWEN_NORMS,
        "mlx_renames": {
            "language_model.model.": "model.language_model.",
            "language_model.lm_head.": "lm_head.",
            "vision_tower.": "model.visual.",
        },
    },
    r"step3p5": {
        "mlx_norms": r"norm.*\.weight$",
        "mlx_unconverted": r"\.moe\.|\.experts\.|(?<!\.mlp)\.share_expert\.",
        "mlx_renames": {
            ".mlp.switch_mlp.": ".moe.",
            ".mlp.gate.gate.": ".moe.gate.",
            ".mlp.gate.router_bias": ".moe.router_bias",
            ".mlp.share_expert.": ".share_expert.",
        },
    },
}
"""By a regex for the start of `model_type`, which `architectures` follows. Later rows add to earlier ones."""


def family_of(config: Config) -> Family:
    label = f"{config.get('model_type')} {config.get('architectures')}"
    rows = [row for pattern, row in _QUIRKS.items() if re.match(pattern, label)]
    return Family(**{key: value for row in rows for key, value in row.items()})
