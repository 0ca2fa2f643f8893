"""Compile and check every kernel variant that a loaded model can reach, before any graph is captured."""

from typing import Any

import torch

from qmoe_layers import QuantEmbedding, QuantExperts, QuantLinear


def warm_up(model: Any, dtype: torch.dtype) -> None:
    from qmoe_kernels.selfcheck import check_embedding, check_matmul, check_moe

    for layer in model.modules():
        module = getattr(layer, "quantized", None)
        if isinstance(module, QuantEmbedding):
            check_embedding(module.table.packed, module.dtype)
        if isinstance(module, QuantEmbedding | QuantLinear):
            # Some models use their embedding as the output head; only some ranks and calls add the bias.
            segments = [module.table] if isinstance(module, QuantEmbedding) else module.segments
            bias = getattr(layer, "bias", None)
            for segment in segments:
                for part in (None,) if bias is None else (None, bias[: segment.shape[0]]):
                    check_matmul(segment.packed, getattr(layer, "out_dtype", None) or dtype, part)
        if isinstance(module, QuantExperts):
            for bank in module.banks:
                check_moe(
                    [segment.packed for segment in bank.gate_up],
                    bank.down.packed,
                    layer.top_k,
                    dtype,
                    gate_up_bias=bank.gate_up_bias,
                    down_bias=bank.down_bias,
                    activation=module.activation,
                    weight_on_input=module.weight_on_input,
                )
