"""The one table of what model families do differently on disk."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qmoe_plugin.checkpoint.config import Config

PROJECTION_OF = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


@dataclass(frozen=True)
class Family:
    """A family's quirks. Those that start with `mlx_` concern only mlx-lm's version of it.

    Attributes:
        interleaved: whether gate and up alternate by row, where they are fused.
        numbered: whether gate, up and down are named `w1`, `w3` and `w2`.
        k_major: whether stacked float experts without a gate are [E, K, N].
        chunked_qkv: whether a fused FP8 `qkv_proj` is stored in chunks, as `mimo.py` describes.
        renames: regexes -> replacements for its own names of stacked experts, and for names that
            transformers saves wrongly.
        mistral: whether it may be in Mistral's own layout.
        refusal: why the family cannot be read, if it cannot.
        mlx_holder: the module that holds stacked experts.
        mlx_renames: regexes -> replacements, from MLX's names to those of a float checkpoint.
        mlx_fused: the last name of a module that MLX joins -> those of its parts. A part's rows are given by
            a key of the config, or are an equal share of what is left.
        mlx_norms: a regex that finds the norms that are stored with 1 added.
        mlx_unconverted: a regex of names that tell mlx-lm that it has yet to add that 1.
        mlx_dropped: the name, under a block of experts, of a routing bias that MLX leaves out.
        mlx_folds: whether the config's multipliers are multiplied into the weights.
        mlx_refusal: why MLX's version cannot be read, if it cannot.
        mlx_keys: config keys that mlx-lm needs and transformers no longer writes.
    """

    interleaved: bool = False
    numbered: bool = False
    k_major: bool = False
    chunked_qkv: bool = False
    renames: Mapping[str, str] = field(default_factory=dict)
    mistral: bool = False
    refusal: str | None = None
    mlx_holder: str = "switch_mlp"
    mlx_renames: Mapping[str, str] = field(default_factory=dict)
    mlx_fused: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)
    mlx_norms: str | None = None
    mlx_unconverted: str | None = None
    mlx_dropped: str | None = None
    mlx_folds: bool = False
    mlx_refusal: str | None = None
    mlx_keys: tuple[str, ...] = ()


def renamed(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


_QWEN_NORMS = r"(input_layernorm|post_attention_layernorm|model\.norm|\.q_norm|\.k_norm)\.weight$"
_TOWERS = {r"^language_model\.model\.": "model.language_model.", r"^language_model\.(?=lm_head\.)": ""}
_GATE_UP: Mapping[str, str | None] = {"gate_proj": None, "up_proj": None}


def _numbered(block: str) -> dict[str, str]:
    return {rf"(?<={block}\.){name}\b": number for number, name in PROJECTION_OF.items()}


_QUIRKS: dict[str, dict[str, Any]] = {
    r"gpt_oss\b": {"interleaved": True},
    r"gpt_oss|llama4|afmoe|dots1|klear": {"mlx_holder": "experts"},
    r"mixtral|phimoe|minimax": {"numbered": True},
    r".*mimo_v2": {"chunked_qkv": True},
    r"aria": {
        "renames": {
            r"experts\.fc1\.weight$": "experts.gate_up_proj",
            r"experts\.fc2\.weight$": "experts.down_proj",
        }
    },
    r"(mistral4?|ministral3?|mixtral)$": {"mistral": True},
    r"jetmoe": {"refusal": "its attention has experts too"},
    r"falcon_h1\b": {"mlx_folds": True},
    r"muse_spark|inkling": {"mlx_refusal": "its weights are rearranged for MLX's own kernels"},
    r"glm4_moe\b": {"mlx_keys": ("head_dim",)},
    r"qwen|olmoe": {"mlx_keys": ("num_experts",)},
    r"qwen3_moe\b": {"mlx_keys": ("num_experts", "head_dim")},
    r"qwen3_next": {"mlx_norms": _QWEN_NORMS, "mlx_unconverted": r"^model\.layers\.\d+\.mlp\.experts\."},
    r"qwen3_5": {"mlx_norms": _QWEN_NORMS},
    r"qwen3_5|qwen3_vl|qwen4|glm4v|glm5_next": {
        "mlx_renames": _TOWERS | {r"^vision_tower\.": "model.visual."}
    },
    r"qwen4_exp": {"mlx_renames": {r"\.ngram_embedding\.shards\.(?=\d)": ".ngram_embedding.shard_"}},
    r"gemma4": {"mlx_renames": _TOWERS | {r"^(?=(vision|audio)_tower\.|embed_(vision|audio)\.)": "model."}},
    r"mistral3": {"mlx_renames": {r"^vision_tower\.vision_model\.": "vision_tower."}},
    r"kimi_(k25|vl)": {
        "mlx_renames": {
            r"^vision_tower\.(?=blocks|final_layernorm)": "vision_tower.encoder.",
            r"(?<=\d\.)attn\.(?=wqkv|wo)": "",
        }
    },
    r"qwen3_omni": {
        "mlx_renames": {
            r"^thinker\.language_model\.": "thinker.",
            r"^thinker\.vision_tower\.": "thinker.visual.",
            r"deepstack_merger_list": "merger_list",
            r"(merger(_list\.\d+)?)\.norm\.": r"\1.ln_q.",
            r"(merger(_list\.\d+)?)\.linear_fc1\.": r"\1.mlp.0.",
            r"(merger(_list\.\d+)?)\.linear_fc2\.": r"\1.mlp.2.",
        }
    },
    r"bailing": {"mlx_renames": {r"\.gate\.gate_proj\.": ".gate."}},
    r"laguna": {
        "mlx_renames": {r"\.gate\.proj\.": ".gate.", r"\.gate\.(?=e_score_correction_bias)": ".experts."}
    },
    r"exaone_moe": {"mlx_renames": {r"\.gate\.(?=e_score_correction_bias)": "."}},
    r"mimo_v2": {"mlx_renames": {r"^language_model\.": "", r"^vision_tower\.": "visual."}},
    r"kolibri1": {"mlx_renames": {r"\.mlp\.gate\.e_score_correction_bias$": ".moe.router.expert_bias"}},
    r"lfm2_moe": {"mlx_renames": _numbered("feed_forward")},
    r"ernie4_5_moe\b": {"mlx_dropped": "moe_statics.e_score_correction_bias"},
    r"kimi_linear|glm5_next": {"mlx_renames": {r"\.([qkv])_conv\.conv\.": r".\1_conv1d."}},
    r"kimi_linear": {
        "renames": {r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)": ".mlp."},
        "mlx_renames": {
            r"\.mlp\.(?=e_score_correction_bias)": ".mlp.gate.",
            r"\.mlp\.(?=(gate|shared_experts|switch_mlp)\.)": ".block_sparse_moe.",
        },
    },
    r"deepseek_v4|glm5_next": {"mlx_renames": {r"\.(attn|ffn)_hc\.(fn|base|scale)$": r".hc_\1_\2"}},
    r"deepseek_v4": {
        "mlx_renames": {
            r"^model\.embed_tokens\.": "embed.",
            r"^lm_head\.": "head.",
            r"^model\.hc_head\.": "hc_head_",
            r"^model\.": "",
            r"\.gate\.e_score_correction_bias$": ".gate.bias",
        }
        | _numbered("shared_experts")
    },
    r"glm5_next": {
        "mlx_renames": {r"\.qkv_conv\.conv\.": ".qkv_conv1d."},
        "mlx_fused": {
            "gate_up_proj": _GATE_UP,
            "qkv_proj": dict.fromkeys(("q_proj", "k_proj", "v_proj")),
            "qkv_conv1d": dict.fromkeys(("q_conv1d", "k_conv1d", "v_conv1d")),
            "fbg_a_proj": {"f_a_proj": None, "b_proj": "linear_num_heads", "g_a_proj": None},
            "qkv_a_proj": {"q_a_proj": "q_lora_rank", "kv_a_proj_with_mqa": None},
        },
    },
    r"mistral_large4": {
        "mlx_renames": {
            r"^language_model\.model\.embed_tokens\.": "tok_embeddings.",
            r"^language_model\.model\.rotary_emb\.": "lerope.",
            r"^language_model\.lm_head\.": "output.",
            r"^language_model\.model\.": "",
            r"\.feed_forward\.(?=(experts|shared_experts|gate)\.)": ".",
            r"^vision_tower\.vision_model\.": "vision_encoder.",
            r"\.attention\.([qkvo])_proj\.": r".attention.w\1.",
            r"^multi_modal_projector\.norm\.": "pre_mm_projector_norm.",
            r"^multi_modal_projector\.linear_1\.": "vision_language_adapter.w_in.",
            r"^multi_modal_projector\.linear_2\.": "vision_language_adapter.w_out.",
            r"^multi_modal_projector\.": "",
        }
        | _numbered("feed_forward"),
        "mlx_fused": {
            "gate_up_proj": {"w1": None, "w3": None},
            "wk_weights_proj": {"wk": "index_head_dim", "weights_proj": None},
        },
    },
    r"minimax_m3": {"mlx_fused": {"gate_up_proj": _GATE_UP}},
    r"ergo": {
        "k_major": True,
        "renames": {r"(?<=\.feed_forward\.)(?=(up|down)_proj(_scale)?$)": "experts."},
    },
    r"step3p[57]": {
        "mlx_norms": r"norm.*\.weight$",
        "mlx_unconverted": r"\.moe\.|\.experts\.|(?<!\.mlp)\.share_expert\.",
        "mlx_renames": {
            r"\.mlp\.switch_mlp\.": ".moe.",
            r"\.mlp\.gate\.gate\.": ".moe.gate.",
            r"\.mlp\.gate\.router_bias": ".moe.router_bias",
            r"\.mlp\.share_expert\.": ".share_expert.",
        },
    },
    r"step3p7": {
        "mlx_renames": {
            r"^language_model\.": "",
            r"^vision_model\.transformer\.(?=\d)": "vision_model.transformer.resblocks.",
            r"\.attn\.in_proj\.": ".attn.in_proj_",
        }
    },
}
"""By a regex for the start of `model_type` or of the architecture. Later rows add to earlier ones."""


def family_of(config: Config) -> Family:
    """A model that is another family under its own `model_type` still names that family's architecture."""
    architectures = config.get("architectures")
    first = architectures[0] if isinstance(architectures, list) and architectures else ""
    return _family(str(config.get("model_type")), str(first).partition("For")[0])


@functools.cache
def _family(*labels: str) -> Family:
    quirks: dict[str, Any] = {}
    for pattern, row in _QUIRKS.items():
        if any(re.match(pattern.replace("_", "_?"), label, re.IGNORECASE) for label in labels):
            quirks |= {key: quirks.get(key, {}) | x if isinstance(x, dict) else x for key, x in row.items()}
    return Family(**quirks)
