"""Random layers of experts, and their twins behind a cache."""

from dataclasses import replace

import torch

from qmoe_kernels import quantize
from qmoe_kernels.offload.shelf import BankSource, Run
from qmoe_layers import ExpertBank, QuantExperts


def random_layer(schemes, experts=12, hidden=128, inner=64, device="cpu", inputs=None, **options):
    """Gate, up and down have the three `schemes`. Which columns are large differs between experts."""

    def weight(scheme, rows, width):
        values = torch.randn(experts, rows, width) * torch.randn(experts, 1, width).exp() / width
        made = quantize(values.bfloat16().to(device), scheme)
        if inputs is None:
            return made
        return replace(made, input_scheme=inputs, input_scale=(1 + torch.arange(experts, device=device)) / 64)

    gate, up, down = map(weight, schemes, (inner, inner, hidden), (hidden, hidden, inner))
    biases = {
        name: torch.randn(experts, width, device=device).bfloat16() / 8
        for name, width in (("gate_up_bias", 2 * inner), ("down_bias", hidden))
    }
    return QuantExperts.from_quantized([gate, up], down, **biases, **options)


def store(cache, name, layer):
    (bank,) = layer.banks
    gate_up, down = bank.weights
    whole = BankSource(layer.num_experts, layer.num_experts, [Run([*gate_up, down], {})])
    (((*gate_up, down), _),) = cache.store(name, lambda: [whole])
    twin = ExpertBank(gate_up, down, bank.gate_up_bias, bank.down_bias)
    return QuantExperts([twin], layer.num_experts, layer.activation, layer.weight_on_input)


def behind(cache, layers, experts):
    """The layers' twins, in a cache that has the bytes of that many experts."""
    twins = [store(cache, f"layer-{number}", layer) for number, layer in enumerate(layers)]
    cache.budget = int(experts * cache.shelves[0].expert_bytes)
    cache.open()
    return twins


def batch(layer, tokens, top_k=3, dtype=torch.bfloat16):
    """Skewed routing, with both spellings of no expert. A few channels are large."""
    down = layer.banks[0].down
    x = torch.randn(tokens, down.shape[1]) * torch.randn(down.shape[1]).mul(1.5).exp()
    odds = torch.rand(tokens, layer.num_experts + 2) * torch.linspace(1, 2, layer.num_experts + 2)
    made = x.to(dtype), odds.topk(top_k).indices - 1, torch.rand(tokens, top_k)
    return [tensor.to(down.packed.device) for tensor in made]
