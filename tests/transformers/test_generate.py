"""`generate` replays its decode steps on the CPU, and gives what whole forward passes do."""

import gc
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache

from qmoe_kernels.cpu.recording import Recording
from qmoe_plugin import quantize_model
from qmoe_plugin.transformers import decode_step
from qmoe_plugin.transformers.replay import UNRECORDED_STEPS
from tests.tiny.families import FAMILIES, VOCABULARY, float_model

STEPS = 12
FIRST_REPLAYS = STEPS - 2 - UNRECORDED_STEPS
"""Of a first call's passes, one is the prompt's and one is recorded."""
REPLAYED = ("mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "olmoe", "granitemoe", "llama")


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Has an item for each replay. The cache's buffers grow several times."""
    made, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self: made.append(1) or replay(self))
    monkeypatch.setattr(decode_step, "_SPARE_TOKENS", 4)
    return made


def model_of(family="qwen3_moe", scheme="int8-g64", **settings):
    model = float_model(family, **settings)
    if model._supports_sdpa:
        model.set_attn_implementation("sdpa")
    return quantize_model(model, scheme)


def generate(model, ids, mask=None, **options):
    steps = dict(min_new_tokens=STEPS, max_new_tokens=STEPS, do_sample=False, pad_token_id=0)
    mask = torch.ones_like(ids) if mask is None else mask
    return model.generate(
        ids, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **steps | options
    )


@torch.no_grad()
def assert_generates(model, rows=1, padding=0, **options):
    """Each row's logits are those of one pass over that row alone, with no cache."""
    ids, mask = torch.randint(3, VOCABULARY, (rows, 9)), torch.ones(rows, 9, dtype=torch.long)
    mask[0, :padding] = 0
    output = generate(model, ids, mask, **options)
    for row, (tokens, logits) in enumerate(zip(output.sequences, torch.stack(output.logits, 1), strict=True)):
        expected = model(tokens[None, padding * (row == 0) : -1], use_cache=False).logits[0, -STEPS:]
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    return output


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5_moe"])
def test_every_family_is_replayed_or_left_alone(family, replays):
    model = model_of(family)
    for rows, padding in ((1, 0), (3, 4)):
        assert_generates(model, rows, padding)
    assert len(replays) == 2 * FIRST_REPLAYS * (family in REPLAYED)


def test_a_recording_serves_later_calls_with_the_same_bits(replays):
    model, ids = model_of().bfloat16(), torch.randint(VOCABULARY, (2, 5))
    first, second = (torch.stack(generate(model, ids).logits) for _ in range(2))
    assert torch.equal(first, second)
    assert len(replays) == FIRST_REPLAYS + STEPS - 1


def test_beams_reorder_the_cache_between_replays(replays):
    model, ids = model_of(), torch.randint(VOCABULARY, (2, 5))
    found = generate(model, ids, num_beams=3, output_scores=True)
    assert replays
    expected = generate(model, ids, num_beams=3, output_scores=True, use_cache=False)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.sequences_scores, expected.sequences_scores, rtol=1e-4, atol=0)


@torch.no_grad()
def test_the_cache_that_comes_back_is_whole_and_is_not_kept():
    model = model_of()
    output = assert_generates(model, cache=DynamicCache(config=model.config))
    expected = model(output.sequences[:, :-1], use_cache=True).cache
    for found, wanted in zip(output.cache.layers, expected.layers, strict=True):
        assert found.keys.is_contiguous()
        torch.testing.assert_close(
            (found.keys, found.values), (wanted.keys, wanted.values), rtol=0, atol=1e-4
        )
    references = weakref.ref(output.cache), weakref.ref(model)
    del output, found, model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def other_layer():
    return model_of(scheme="int3-g64").model.layers[1]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.norm.weight.data.mul_(2),
        lambda model: setattr(model.model.norm.weight, "data", -model.model.norm.weight.data),
        lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.01),
        lambda model: setattr(model.model.layers[0].mlp.gate, "top_k", 1),
        lambda model: model.model.layers.__setitem__(1, other_layer()),
    ],
)
def test_a_model_may_change_between_calls(change, replays):
    assert_generates(model := model_of())
    change(model)
    replays.clear()
    assert_generates(model)
    assert len(replays) >= FIRST_REPLAYS


def test_users_code_runs_at_every_step():
    class Counting(torch.nn.Module):
        def forward(self, x):
            calls.append(1)
            return norm(x)

    model, calls = model_of(), []
    norm, ids = model.model.norm, torch.randint(VOCABULARY, (1, 5))
    generate(model, ids)
    with norm.register_forward_hook(lambda *_: calls.append(1)):
        generate(model, ids)
    assert len(calls) == STEPS
    model.model.norm = Counting().eval()
    generate(model, ids)
    assert len(calls) == 2 * STEPS


def test_a_compiled_layer_is_left_to_its_compiler(replays):
    model = model_of()
    model.model.norm.compile(backend="eager", fullgraph=True)
    assert_generates(model)
    assert not replays


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", dict(sliding_window=14)),
        ("qwen3_moe", dict(rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4))),
    ],
)
def test_what_depends_on_the_length_is_not_replayed(family, settings, replays):
    assert_generates(model_of(family, **settings), cache=DynamicCache())
    assert not replays


@pytest.mark.parametrize(
    "targets",
    [
        dict(target_modules=["q_proj", "o_proj"]),
        dict(target_modules=[], target_parameters=["experts.down_proj"]),
    ],
)
def test_an_adapter_may_be_switched_between_calls(targets):
    model = get_peft_model(model_of(), LoraConfig(init_lora_weights=False, **targets)).eval()
    assert_generates(model)
    with model.disable_adapter():
        assert_generates(model)
    assert_generates(model)
