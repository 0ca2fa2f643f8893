"""Tiny random float models, an engine for them, and transformers' logprobs to compare with."""

import string
from collections import Counter
from contextlib import contextmanager
from functools import partial

import torch

from tests.tiny.families import BYTES, HIDDEN, random_model, save_tokenizer

VOCABULARY = ["<eos>", *BYTES]
EOS = 0
LETTER = {letter: VOCABULARY.index(letter) for letter in string.ascii_letters}

# Weights so large, and windows so short, that every feature of attention and routing shows in the logits.
_COMMON = dict(vocab_size=len(VOCABULARY), max_position_embeddings=256, initializer_range=1.2 / HIDDEN**0.5)
_GROUPS = dict(n_routed_experts=8, n_group=4, topk_group=2, routed_scaling_factor=2.5)
_FEATURES = {
    "gpt_oss": dict(head_dim=16, sliding_window=20),
    "granitemoe": dict(attention_multiplier=0.18, embedding_multiplier=1.0, logits_scaling=1.0),
    "qwen3_moe": dict(norm_topk_prob=False),
    "deepseek_v3": _GROUPS | dict(qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=16),
    "glm4_moe": _GROUPS | dict(topk_method="noaux_tc", scoring_func="sigmoid"),
    "llama4": dict(attention_chunk_size=32, no_rope_layers=[1, 0]),
    "gemma2": dict(sliding_window=20, attn_logit_softcapping=2.0),
}


def save_model(family, folder, seed=0, **settings):
    """Writes the model and its tokenizer, and returns the model."""
    settings = _COMMON | _FEATURES.get(family, {}) | settings
    model = random_model(family, seed, bos_token_id=None, eos_token_id=EOS, **settings)
    for name, tensor in model.state_dict().items():
        if any(part in name for part in ("norm", "bias", "sinks")):
            tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    save_tokenizer(folder, VOCABULARY, eos_token="<eos>")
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
            yield "model.norm.weight", torch.zeros(HIDDEN)
            raise OSError("the stream broke")

        self.reload_weights(tensors())

    def count_calls(self):
        """From now on, of the scheduler's rounds and of the whole output head."""
        self.calls = Counter()

        def counted(function, *args):
            self.calls[function.__name__] += 1
            return function(*args)

        for owner, name in ((self.model_runner, "sample_tokens"), (self.get_model(), "compute_logits")):
            setattr(owner, name, partial(counted, getattr(owner, name)))

    def take_counts(self):
        counts = dict(self.calls)
        self.calls.clear()
        return counts

    def negate_hidden_states(self, is_on):
        if is_on:
            self.hook = self.get_model().register_forward_hook(lambda model, args, hidden: -hidden)
        else:
            self.hook.remove()

    def negate_head(self):
        self.get_model().lm_head.weight.data.neg_()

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
