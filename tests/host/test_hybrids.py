"""Models with recurrent layers, or several kinds of cache, give transformers' logits in a real engine."""

import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.host.hybrids import add_qwen_processor, write_hybrid
from tests.host.models import logits_of
from tests.tiny.families import HYBRIDS, VOCABULARY
from tests.vllm.engine import assert_logits_match, with_engine

pytestmark = pytest.mark.engine
slow = pytest.mark.slow

DECODED = 64
_TOKENS = torch.randint(3, VOCABULARY, (200,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [_TOKENS[:1], _TOKENS[1:18], _TOKENS[18:108]]
PUBLISHED = [
    (family, dialect)
    for family in ("qwen3_5_moe", "nemotron_h_mamba")
    for dialect in ("fp8-block", "modelopt-nvfp4", "mlx")
]
QUICK = [("qwen3_5_moe", "fp8-block"), ("nemotron_h_mamba", "modelopt-nvfp4")]


def decode(prompts, llm):
    """For each prompt: its sequence, the logits of each new token, and how many tokens were cached."""
    from vllm import SamplingParams

    params = SamplingParams(seed=0, max_tokens=DECODED, ignore_eos=True, logprobs=-1, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return [
        (
            [*output.prompt_token_ids, *output.outputs[0].token_ids],
            [[row[token].logprob for token in range(VOCABULARY)] for row in output.outputs[0].logprobs],
            output.num_cached_tokens,
        )
        for output in outputs
    ]


def decode_and_look_inside(llm):
    sequences = decode(PROMPTS, llm)
    (preemptions,) = (metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions")
    return sequences, preemptions, llm.collective_rpc("replayed_sizes")[0]


def serve(folder, check, dialect="float", **options):
    """With a budget shorter than the prompts, so that prefill is chunked."""
    defaults = dict(dtype="float32", max_model_len=192, max_num_batched_tokens=40, max_num_seqs=4)
    defaults |= dict(quantization=None if dialect == "float" else "qmoe", language_model_only=True)
    defaults |= dict(disable_log_stats=False, worker_extension_cls="tests.host.models.Probe")
    return with_engine(folder, check, **defaults | options)


def assert_decoded(model, sequences, bound=1e-4):
    for tokens, found, _ in sequences:
        assert_logits_match(found, logits_of(model, tokens[:-1])[-DECODED:], bound)


@pytest.mark.parametrize(
    ("family", "dialect"), [pytest.param(*case, marks=[] if case in QUICK else slow) for case in PUBLISHED]
)
def test_chunked_prefill_preemption_and_replay(family, dialect, tmp_path):
    model = write_hybrid(tmp_path, family, dialect)
    sequences, preemptions, replayed = serve(
        tmp_path, decode_and_look_inside, dialect, num_gpu_blocks_override=13
    )
    assert_decoded(model, sequences)
    assert preemptions
    assert replayed


@slow
@pytest.mark.parametrize(("family", "dialect"), PUBLISHED)
def test_bfloat16(family, dialect, tmp_path):
    model = write_hybrid(tmp_path, family, dialect)
    assert_decoded(model, serve(tmp_path, partial(decode, PROMPTS), dialect, dtype="bfloat16"), bound=0.02)


@slow
@pytest.mark.parametrize(
    ("family", "dialect", "split"),
    [(*case, "tensor") for case in PUBLISHED]
    + [(*case, "pipeline") for case in QUICK]
    + [(family, "float", "tensor") for family in ("kimi_linear", "granitemoehybrid", "lfm2_moe")],
)
def test_two_ranks(family, dialect, split, tmp_path):
    model = write_hybrid(tmp_path, family, dialect)
    assert_decoded(model, serve(tmp_path, partial(decode, PROMPTS), dialect, **{f"{split}_parallel_size": 2}))


def reuse_a_prefix_and_sleep(llm):
    sequences, _, replayed = decode_and_look_inside(llm)
    sequences += decode([_TOKENS[:150]], llm)
    sequences += (reused := decode([[*_TOKENS[:150], 5, 6]], llm))
    # These go on from states that were kept while decoding.
    sequences += decode([tokens for tokens, _, _ in sequences[:3]], llm)
    llm.sleep(level=1)
    llm.wake_up()
    return sequences + decode([_TOKENS[:150]], llm), reused[0][2], replayed


@slow
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_float_model_with_prefix_caching_and_the_default_cache(family, tmp_path):
    model = write_hybrid(tmp_path, family)
    options = dict(enable_prefix_caching=True, kv_cache_memory_bytes=None, max_model_len=256)
    sequences, cached, replayed = serve(tmp_path, reuse_a_prefix_and_sleep, enable_sleep_mode=True, **options)
    assert_decoded(model, sequences)
    assert cached
    assert replayed


@slow
def test_a_recurrent_layer_that_has_no_kernel_is_refused(tmp_path):
    """Kimi K3's delta attention is a layer of its own."""
    layers = dict(kda_layers=[1, 3], full_attn_layers=[2], num_heads=4, head_dim=32, short_conv_kernel_size=4)
    keys = dict(linear_attn_config=layers | dict(use_full_rank_gate=True), mla_use_nope=True)
    write_hybrid(tmp_path, "kimi_linear")
    with pytest.raises(ValueError, match="does not support KimiK3DeltaAttention layers"):
        serve(tmp_path, print, hf_overrides=keys)


def describe(text, image, llm):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=-1)
    (output,) = llm.generate({"prompt": text, "multi_modal_data": {"image": image}}, params)[0].outputs
    rows = [[row[token].logprob for token in range(VOCABULARY)] for row in output.logprobs]
    return rows, decode_and_look_inside(llm)


@slow
def test_qwen_with_its_vision_tower(tmp_path):
    """The runner then passes embeddings to the model, also for text."""
    model, processor = write_hybrid(tmp_path, "qwen3_5_moe"), add_qwen_processor(tmp_path)
    text = "ab<|vision_start|><|image_pad|><|vision_end|>cd"
    image = torch.randint(256, (96, 128, 3), dtype=torch.uint8).numpy()
    options = dict(language_model_only=False, skip_tokenizer_init=False)
    found, (sequences, _, replayed) = serve(tmp_path, partial(describe, text, image), **options)
    assert_decoded(model, sequences)
    assert replayed
    whole = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    steps = dict(
        min_new_tokens=12,
        max_new_tokens=12,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = whole.generate(**processor(text=[text], images=[image], return_tensors="pt"), **steps).logits
    assert_logits_match(found, torch.cat(expected), 1e-4)


def sleep_and_reload(other, llm):
    decode(PROMPTS[:1], llm)
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
    return decode([_TOKENS[:140], *PROMPTS[:2]], llm)


@slow
@pytest.mark.parametrize(
    ("family", "dialect"),
    [*QUICK, ("deepseek_v3", "fp8-block"), ("deepseek_v3", "float"), ("kimi_linear", "float")],
)
def test_nothing_of_the_old_weights_outlives_a_reload(family, dialect, tmp_path):
    model = write_hybrid(tmp_path, family, dialect)
    shutil.copytree(tmp_path, old := tmp_path / "old")
    tensors = load_file(tmp_path / "model.safetensors")
    for name, x in tensors.items():
        if any(part in name for part in ("kv_b_proj", "conv1d", "A_log", "dt_bias")):
            tensors[name] = x.flip(0) if x.ndim and x.itemsize > 1 else x
    save_file(tensors, old / "model.safetensors")
    assert_decoded(
        model,
        serve(
            old,
            partial(sleep_and_reload, tmp_path),
            dialect,
            enable_sleep_mode=True,
            max_num_batched_tokens=200,
            max_model_len=256,
        ),
    )
