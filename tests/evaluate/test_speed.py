"""The forecast of decoding speed, with given times in place of the machine's."""

import pytest
from transformers import AutoModelForCausalLM

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.evaluate import offloaded, speed


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_a_step_reads_the_head_and_each_active_weight_once(family, tiny, monkeypatch):
    monkeypatch.setattr(speed, "serving_device", lambda: speed.torch.device("cpu"))
    monkeypatch.setattr(speed, "_call_seconds", lambda: 0)
    monkeypatch.setattr(speed, "_weight_seconds", lambda *_: (1, 1000))
    model = AutoModelForCausalLM.from_pretrained(tiny(family))
    dense = model.lm_head.weight.numel() + sum(
        x.numel() for x in model.model.layers.parameters() if x.ndim == 2
    )
    routed = sum(x[:2].numel() for x in model.parameters() if x.ndim == 3)
    assert speed.decode_step(open_checkpoint(tiny(family))) == speed.Step(dense + 1000 * routed, 2 * routed)


def test_missed_experts_add_their_fetching():
    step = speed.Step(seconds=0.1, expert_bytes=800)
    assert (step.tokens_per_second(), step.tokens_per_second(missed=0.5, fetch_rate=1000)) == (10, 2)


def test_a_budget_gives_a_speed_from_the_stores_rate(tiny, monkeypatch):
    model = open_checkpoint(tiny("qwen3_moe", "mlx"))
    total = sum(weight.nbytes for part in model.projections() for weight in part.weights)
    assert offloaded.disk_rate() > 0
    monkeypatch.setattr(offloaded, "serving_device", lambda: speed.torch.device("cpu"))
    monkeypatch.setattr(offloaded, "decode_step", lambda _: speed.Step(0.1, 800))
    monkeypatch.setattr(offloaded, "disk_rate", lambda: 1500)
    found = offloaded.offloaded_speed(model, total // 2)
    # Half of so small a budget is transit, which leaves slots for a quarter of the experts.
    assert found.tokens_per_second_if_routed_evenly == 2 < found.tokens_per_second < 10
    assert 0.4 < found.hit_rate < 0.5
    assert offloaded.offloaded_speed(model, total) is None
    with pytest.raises(QmoeError, match="too small"):
        offloaded.offloaded_speed(model, 100)
