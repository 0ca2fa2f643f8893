import functools

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM

from tests.tiny import write_tiny


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A float Qwen3 MoE with a byte tokenizer. As in real models, a few channels of its inputs are large."""
    folder = tmp_path_factory.mktemp("source")
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=128,
        moe_intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=32,
        num_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.05,
    )
    model = Qwen3MoeForCausalLM(config)
    with torch.no_grad():
        model.model.embed_tokens.weight *= 20
        for layer in model.model.layers:
            layer.input_layernorm.weight[::16] = 4
            layer.post_attention_layernorm.weight[::16] = 4
    model.bfloat16().save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template="{{ messages }}").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    @functools.cache
    def make(family, dialect="float"):
        return write_tiny(tmp_path_factory.mktemp(f"{family}-{dialect}"), family, dialect)

    return make


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
