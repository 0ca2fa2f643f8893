"""The tensors of Mistral's own layout, under the names and in the row order that transformers has."""

import re

import torch

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import MAX_SIZE, Config, check_count, text_config
from qmoe_plugin.checkpoint.families import PROJECTION_OF
from qmoe_plugin.checkpoint.rearranged import gathered
from qmoe_plugin.checkpoint.stored import StoredWeight

_TOP = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    r"^attention_norm\b": "input_layernorm",
    r"^ffn_norm\b": "post_attention_layernorm",
    r"^attention\.w(q|k|v|o|q_a|q_b|kv_b)\b": r"self_attn.\1_proj",
    r"^attention\.wkv_a_with_mqa\b": "self_attn.kv_a_proj_with_mqa",
    r"^attention\.(q|kv)_a_norm\b": r"self_attn.\1_a_layernorm",
    r"^attention\.(q|k|v|kv)_fake_quantizer\.qscale_act$": r"self_attn.\1_scale",
}


def standard_name(name: str, config: Config) -> str:
    """A tensor's name in transformers' layout. Those of a vision encoder stay as they are."""
    if not (match := re.fullmatch(r"(layers\.\d+\.)(.+)", name)):
        first, dot, rest = name.partition(".")
        return _TOP.get(first, first) + dot + rest
    layer, rest = match.groups()
    for theirs, ours in _IN_LAYER.items():
        rest = re.sub(theirs, ours, rest)
    is_mixtral = config.get("model_type") == "mixtral"
    block = "block_sparse_moe." if is_mixtral else "mlp."
    rest = re.sub(r"^(feed_forward\.|(?=(experts|shared_experts|gate)\.))", block, rest)
    if not is_mixtral:
        rest = re.sub(r"\bw[123]\b", lambda found: PROJECTION_OF[found[0]], rest)
    return f"model.{layer}{rest}"


def with_halved_rotary(weights: dict[str, StoredWeight], config: Config) -> dict[str, StoredWeight]:
    """Mistral rotates neighbouring rows of a query or key head, and transformers its two halves."""
    config, changed = text_config(config), {}
    for name, weight in weights.items() if "kv_lora_rank" not in config else ():
        if match := re.fullmatch(r"model\.layers\.\d+\.self_attn\.([qk])_proj", name):
            key = "num_attention_heads" if match[1] == "q" else "num_key_value_heads"
            check_count(f"`{key}`", heads := config.get(key, 0), 1, MAX_SIZE)
            if (rows := weight.shape[0]) % (2 * int(heads)):
                raise QmoeError(f"{name} has {rows} rows, which are not {heads} heads of an even size")
            order = torch.arange(rows, device="cpu").view(int(heads), -1, 2).mT.flatten()
            changed[name] = gathered(name, [weight], order)
    return weights | changed
