"""Tiny random float models, an engine for them, and transformers' logprobs to compare with."""

import string
from contextlib import contextmanager

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
EOS = 0
LETTER = {letter: VOCABULARY.index(letter) for letter in string.ascii_letters}

COMMON = dict(
    vocab_size=len(VOCABULARY),
    hidden_size=64,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
    bos_token_id=None,
    pad_token_id=None,
    eos_token_id=EOS,
    initializer_range=0.15,
)
DEEPSEEK_ROUTING = dict(
    n_routed_experts=8, num_experts_per_tok=2, n_group=4, topk_group=2, moe_intermediate_size=32,
    first_k_dense_replace=1, routed_scaling_factor=2.5, topk_method="noaux_tc", scoring_func="sigmoid",
)  # fmt: skip
FAMILIES = {
    "gpt_oss": dict(head_dim=16, sliding_window=20, num_local_experts=4, num_experts_per_tok=2),
    "granitemoe": dict(num_local_experts=4, num_experts_per_tok=2, attention_multiplier=0.25),
    "mixtral": dict(num_local_experts=4),
    "olmoe": dict(num_experts=4, num_experts_per_tok=2),
    "qwen2_moe": dict(
        num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32
    ),
    "qwen3_moe": dict(head_dim=32, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
    "deepseek_v3": dict(
        DEEPSEEK_ROUTING, num_key_value_heads=4, kv_lora_rank=16, q_lora_rank=32, qk_rope_head_dim=8,
        qk_nope_head_dim=16, v_head_dim=16,
    ),
    "glm4_moe": dict(DEEPSEEK_ROUTING, head_dim=16, use_qk_norm=True),
    "llama4_text": dict(
        head_dim=16, num_local_experts=4, intermediate_size_mlp=48, attention_chunk_size=32,
        no_rope_layers=[1, 0]
    ),
    "gemma2": dict(head_dim=16, sliding_window=20, attn_logit_softcapping=2.0, query_pre_attn_scalar=16),
    "llama": {},
}  # fmt: skip


def save_model(family, folder, seed=0):
    """Writes the model and a tokenizer of single bytes, and returns the model."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **{**COMMON, **FAMILIES[family]})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        if any(part in name for part in ("norm", "bias", "sinks")):
            tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(VOCABULARY)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(
        folder
    )
    return model


@contextmanager
def engine(folder, **options):
    from vllm import LLM

    # A budget shorter than the prompts, so that prefill is chunked.
    llm = LLM(str(folder), **dict(dtype="float32", max_num_batched_tokens=40, max_num_seqs=8) | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def random_prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, len(VOCABULARY), (length,), generator=generator).tolist() for length in lengths]


def generate(llm, prompts, lora=None, **options):
    from vllm import SamplingParams

    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(requests, SamplingParams(**options), use_tqdm=False, lora_request=lora)


class Probe:
    """A worker extension, through which a test sees inside the engine."""

    def reload_from_a_broken_stream(self):
        def tensors():
            yield "model.norm.weight", torch.zeros(COMMON["hidden_size"])
            raise OSError("the stream broke")

        self.reload_weights(tensors())

    def replayed_sizes(self):
        return [
            recording.output.shape[0] for recording in self._replayer.recordings.values() if recording.checked
        ]


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].double()


def assert_matches(model, outputs):
    """Every logprob that the engine reported, for the prompt and for its own tokens."""
    for output in outputs:
        prompt, completion = output.prompt_token_ids, output.outputs[0]
        expected = logits_of(model, [*prompt, *completion.token_ids]).log_softmax(-1)
        reported = [*(output.prompt_logprobs or [{}] * len(prompt))[1:], *completion.logprobs]
        pairs = [
            (entry.logprob, expected[position, token].item())
            for position, entries in enumerate(reported)
            for token, entry in entries.items()
        ]
        torch.testing.assert_close(*torch.tensor(pairs).T, atol=2e-3, rtol=0)


def assert_serves(llm, model, lora=None):
    options = dict(temperature=0, max_tokens=20, ignore_eos=True, logprobs=3, prompt_logprobs=1)
    assert_matches(model, generate(llm, random_prompts(1, 17, 90), lora, **options))
