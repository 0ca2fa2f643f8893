"""Comparing the weights of two loaded models, whether they are quantized or not."""

import re

import numpy as np
import torch

from qmoe_layers import QuantExperts


def _sketch(values):
    """A weighted sum along each row, which changes if any rows or columns trade places."""
    values = values.detach().float()
    if values.ndim < 2:
        return values.numpy().copy()
    return (values @ torch.randn(values.shape[-1], generator=torch.Generator().manual_seed(0))).numpy()


def sketches(runner):
    """Of the target's and the draft's weights, by their names in stock vLLM's model."""
    found, draft = {}, getattr(runner.speculator, "model", None)
    for prefix, model in {"target": runner.model, "draft": draft}.items():
        for path, module in model.named_modules(prefix=prefix) if model is not None else ():
            if ".quantized" in path:
                continue
            weights = {name: x for name, x in module.named_parameters(recurse=False) if x.is_floating_point()}
            if isinstance(ours := getattr(module, "quantized", None), QuantExperts):
                (bank,) = ours.banks
                weights["w13_weight"] = torch.cat([part.unpack().dequantize() for part in bank.gate_up], 1)
                weights["w2_weight"] = bank.down.unpack().dequantize()
                biases = {"w13_bias": bank.gate_up_bias, "w2_bias": bank.down_bias}
                weights |= {name: bias for name, bias in biases.items() if bias is not None}
            elif ours is not None:
                weights["weight"] = ours.dequantize()
            if "weight" in weights and hasattr(module, "org_vocab_size"):
                weights["weight"] = weights["weight"][: module.org_vocab_size]
            if getattr(getattr(module, "activation", None), "value", None) == "swigluoai" and ours is None:
                # vLLM keeps the gate's and up's rows in turns.
                weights = {
                    n: torch.cat([x[:, ::2], x[:, 1::2]], 1) if "w13" in n else x for n, x in weights.items()
                }
            found |= {f"{path}.{name}": _sketch(x) for name, x in weights.items() if not x.is_meta}
    return found


def differing(found, expected, bound=0.03):
    """The names of `expected` that `found` lacks or is far from. 8-bit rounding stays within `bound`."""
    return [
        name
        for name, values in expected.items()
        if not re.search(r"\.([qkv]|prob)_scale$", name)
        and not (
            name in found
            and found[name].shape == values.shape
            and np.linalg.norm(found[name] - values) <= bound * np.linalg.norm(values)
        )
    ]
