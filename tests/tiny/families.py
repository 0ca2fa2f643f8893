"""Two-layer stock transformers models with seeded weights. Every test's model is made here.

No 128-block divides the sizes, and heads divide between two ranks. In `float_model` the routers read the
first inputs, which the embedding sets and no layer writes to, so bfloat16 picks float32's experts.
"""

from dataclasses import dataclass, field

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN, INTERMEDIATE, EXPERTS, VOCABULARY = 192, 320, 4, 256
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())

_COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=HIDDEN,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=2,
    max_position_embeddings=512,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=None,
    tie_word_embeddings=False,
)
_LOCAL = dict(num_local_experts=EXPERTS, num_experts_per_tok=2, intermediate_size=INTERMEDIATE)
_QWEN = dict(
    num_experts=EXPERTS, num_experts_per_tok=2, moe_intermediate_size=INTERMEDIATE, intermediate_size=256
)
_GROUPED = dict(
    n_routed_experts=EXPERTS,
    num_experts_per_tok=2,
    moe_intermediate_size=INTERMEDIATE,
    intermediate_size=256,
    n_shared_experts=1,
    n_group=1,
    topk_group=1,
    routed_scaling_factor=1.5,
)
_DELTA_NET = dict(
    head_dim=32,
    shared_expert_intermediate_size=128,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
)


@dataclass(frozen=True)
class Family:
    """`renames` turn a name in the model into the one on disk, and `projections` are gate, up and down."""

    model_type: str
    settings: dict
    renames: dict = field(default_factory=dict)
    projections: tuple = ("gate_proj", "up_proj", "down_proj")
    k_major: bool = False

    def on_disk(self, name):
        for old, new in self.renames.items():
            name = name.replace(old, new)
        return name


FAMILIES = {
    "mixtral": Family("mixtral", _LOCAL, {".mlp.": ".block_sparse_moe."}, ("w1", "w3", "w2")),
    "qwen2_moe": Family("qwen2_moe", _QWEN | dict(shared_expert_intermediate_size=128)),
    "qwen3_moe": Family("qwen3_moe", _QWEN | dict(head_dim=32, norm_topk_prob=True)),
    "deepseek_v3": Family(
        "deepseek_v3",
        _GROUPED
        | dict(
            first_k_dense_replace=1,
            num_key_value_heads=6,
            q_lora_rank=128,
            kv_lora_rank=128,
            qk_nope_head_dim=64,
            qk_rope_head_dim=32,
            v_head_dim=64,
            topk_method="noaux_tc",
            scoring_func="sigmoid",
        ),
    ),
    "glm4_moe": Family(
        "glm4_moe",
        _GROUPED | dict(first_k_dense_replace=1, head_dim=32, attention_bias=True, use_qk_norm=True),
    ),
    "olmoe": Family(
        "olmoe", dict(num_experts=EXPERTS, num_experts_per_tok=2, intermediate_size=INTERMEDIATE)
    ),
    "granitemoe": Family(
        "granitemoe",
        _LOCAL
        | dict(
            tie_word_embeddings=True,
            attention_multiplier=0.125,
            embedding_multiplier=12.0,
            residual_multiplier=0.8,
            logits_scaling=2.0,
        ),
        {".router.weight": ".router.layer.weight"},
    ),
    "gpt_oss": Family(
        "gpt_oss",
        _LOCAL | dict(head_dim=64, sliding_window=8, max_position_embeddings=131072),
        k_major=True,
    ),
    "llama4": Family(
        "llama4_text",
        _LOCAL
        | dict(num_experts_per_tok=1, intermediate_size_mlp=256, head_dim=32, attention_chunk_size=512),
        k_major=True,
    ),
    "nemotron_h": Family(
        "nemotron_h",
        {key: value for key, value in _GROUPED.items() if key != "intermediate_size"}
        | dict(head_dim=32, layers_block_type=["attention", "moe"], moe_shared_expert_intermediate_size=128),
        {"model.": "backbone."},
    ),
    "qwen3_next": Family("qwen3_next", _QWEN | _DELTA_NET | dict(full_attention_interval=2)),
    "llama": Family("llama", dict(intermediate_size=INTERMEDIATE, tie_word_embeddings=True)),
    "gemma2": Family(
        "gemma2",
        dict(intermediate_size=INTERMEDIATE, head_dim=32, query_pre_attn_scalar=32, tie_word_embeddings=True),
    ),
}

_MAMBA = dict(mamba_num_heads=8, mamba_head_dim=32, ssm_state_size=16, n_groups=2)
_MIXED = ["linear_attention", "full_attention", "linear_attention"]
HYBRIDS = {
    "qwen3_5_moe": Family(
        "qwen3_5_moe_text",
        {key: value for key, value in _QWEN.items() if key != "intermediate_size"}
        | _DELTA_NET
        | dict(num_hidden_layers=3, layer_types=_MIXED, full_attention_interval=2),
    ),
    "nemotron_h_mamba": Family(
        "nemotron_h",
        FAMILIES["nemotron_h"].settings
        | _MAMBA
        | dict(num_hidden_layers=5, layers_block_type=["mamba", "moe", "attention", "mamba", "moe"]),
        FAMILIES["nemotron_h"].renames,
    ),
    "kimi_linear": Family(
        "kimi_linear",
        _GROUPED
        | dict(num_local_experts=EXPERTS, num_hidden_layers=3, layer_types=_MIXED, num_key_value_heads=6)
        | dict(kv_lora_rank=64, qk_nope_head_dim=32, qk_rope_head_dim=16, v_head_dim=32)
        | dict(linear_head_dim=32, linear_num_heads=4),
    ),
    "granitemoehybrid": Family(
        "granitemoehybrid",
        _LOCAL
        | dict(layer_types=["mamba", "attention"], shared_intermediate_size=128, attention_multiplier=0.18)
        | dict(mamba_n_heads=12, mamba_d_head=32, mamba_d_state=16),
    ),
    "lfm2_moe": Family(
        "lfm2_moe",
        _QWEN | dict(layer_types=["conv", "full_attention"], num_dense_layers=1, tie_word_embeddings=True),
    ),
    "mamba2": Family("mamba2", dict(num_heads=12, head_dim=32, state_size=16, n_groups=2)),
    "gemma4": Family(
        "gemma4_text",
        dict(num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=20)
        | dict(head_dim=32, global_head_dim=64, attention_k_eq_v=True, num_global_key_value_heads=2)
        | dict(num_kv_shared_layers=2, vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=16)
        | dict(enable_moe_block=True, num_experts=EXPERTS, top_k_experts=2, tie_word_embeddings=True)
        | dict(
            moe_intermediate_size=INTERMEDIATE, intermediate_size=256, use_bidirectional_attention="vision"
        ),
    ),
}
"""Families whose layers keep their past in different ways. Only tests of serving go through these."""


def family_of(name):
    return (FAMILIES | HYBRIDS)[name]


def config_of(family, **settings):
    known = family_of(family)
    return transformers.AutoConfig.for_model(known.model_type, **_COMMON | known.settings | settings)


def random_model(family, seed=0, **settings):
    """The model in float32, with transformers' own initial weights."""
    torch.manual_seed(seed)
    config = config_of(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    config.architectures = [type(model).__name__]
    return model.eval()


def float_model(family, **settings):
    """The model in float32, with weights that bfloat16 holds exactly."""
    model, generator = random_model(family, **settings), torch.Generator().manual_seed(0)
    for name, parameter in model.state_dict().items():
        if not (name == "lm_head.weight" and model.config.tie_word_embeddings):
            values = as_matrices(family_of(family), name, parameter)
            values.copy_(_seeded(family_of(family), name, values, generator).bfloat16())
    return model


def small_llama(seed):
    """For tests that load or save a model hundreds of times. Its `eos_token_id` tells the seed."""
    sizes = dict(vocab_size=64, hidden_size=64, intermediate_size=64, num_attention_heads=2)
    sizes |= dict(num_hidden_layers=1, tie_word_embeddings=False)
    return random_model("llama", seed, eos_token_id=10 + seed, **sizes).bfloat16()


def save_tokenizer(folder, tokens=BYTES, **options):
    """One token for each byte."""
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **options).save_pretrained(folder)


def is_router(name):
    return name.endswith((".gate.weight", ".router.weight"))


def is_embedding(name):
    return name.endswith(("embed_tokens.weight", "embeddings.weight"))


def as_matrices(family, name, parameter):
    """A view of a parameter whose last two axes are outputs and inputs."""
    return parameter.mT if family.k_major and name.endswith("_proj") else parameter


def _seeded(family, name, old, generator):
    def uniform(*shape):
        return 0.5 + torch.rand(shape, generator=generator)

    values = torch.randn(old.shape, generator=generator)
    if "norm" in name and name.endswith("weight"):
        values[:EXPERTS] = 0
        return old + 0.15 * values
    if name.endswith("bias"):
        values *= 0.02 if "router" in name or "score" in name else 0.2
        if "o_proj" in name or "down_proj" in name:
            values[..., :EXPERTS] = 0
        return values
    if old.ndim == 1 or "conv1d" in name:
        return 0.5 * values
    if is_embedding(name):
        ranks = torch.rand(len(old), EXPERTS, generator=generator).argsort()
        values[:, :EXPERTS] = torch.tensor([3.0, 1.5, -1.5, -2.0])[ranks]
        gain = (
            HIDDEN**0.5 if family.model_type == "gemma2" else family.settings.get("embedding_multiplier", 1)
        )
        return values / gain
    if is_router(name):
        values *= 0.004
        values[:, :EXPERTS] = 0.6 * torch.eye(EXPERTS)[torch.randperm(EXPERTS, generator=generator)]
        return values

    # Experts, rows and runs of columns differ in size, so that a misplaced scale shows.
    *lead, rows, columns = old.shape
    runs = uniform(*lead, 1, -(-columns // 16)).repeat_interleave(16, -1)[..., :columns]
    values *= 0.7 * columns**-0.5 * uniform(*lead, rows, 1) * runs * uniform(*lead, 1, 1) ** 0.5
    if name.endswith("gate_up_proj"):
        gate = values[:, ::2] if family.model_type == "gpt_oss" else values[:, : rows // 2]
        gate *= 2.5
    if any(part in name for part in ("o_proj", "out_proj", "down_proj")):
        values[..., :EXPERTS, :] = 0
    return values
