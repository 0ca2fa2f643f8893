"""OpenAI's triton_kernels for MXFP4, in the copy that vLLM bundles, with the settings that vLLM gives it."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels import Nonlinearity, QuantizedTensor, Scheme, quantize
from qmoe_kernels.schemes import MXFP4
from qmoe_plugin.bench.gpu_peers.stages import Ready, expand, size_of, weighted_on_output
from qmoe_plugin.bench.gpu_peers.vllm_files import import_bundled
from qmoe_plugin.bench.layer import Batch, Call, Contender, Layer


def _interleave(gate_up: Tensor) -> Tensor:
    """[E, 2I, ...] with the gate first -> with a gate and an up in turn."""
    return gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def _operands(codes: Tensor, scale: Tensor) -> tuple[Any, Any]:
    """Weights in the device's layout, and the `PrecisionConfig` that holds their scales."""
    from triton_kernels import target_info
    from triton_kernels.matmul_ogs import PrecisionConfig, update_opt_flags_constraints
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details import layout

    if target_info.cuda_capability_geq(10):
        update_opt_flags_constraints({"is_persistent": True, "epilogue_subtile": 1})
    elif target_info.cuda_capability_geq(9):
        update_opt_flags_constraints({"split_k": 1})
        scale = F.pad(scale, (0, -scale.shape[-1] % 4))  # The kernel reads four scales at a time.
    kind, settings = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    weight = convert_layout(wrap_torch_tensor(codes.mT, dtype=FP4), kind, **settings)
    kind, settings = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1)
    return weight, PrecisionConfig(weight_scale=convert_layout(wrap_torch_tensor(scale.mT), kind, **settings))


def _routing(layer: Layer, batch: Batch) -> tuple[Any, Any, Any]:
    from triton_kernels.routing import GatherIndx, RoutingData, ScatterIndx, compute_expt_data_torch

    experts, ids = layer.shape.experts, batch.index.flatten()
    order = ids.argsort(stable=True)
    places, counts = order.argsort().int(), ids.bincount(minlength=experts).int()
    tiles = compute_expt_data_torch(counts, experts, len(ids))
    data = RoutingData(batch.weights.flatten()[order], counts, experts, layer.shape.top_k, tiles)
    return data, GatherIndx(order.int(), places), ScatterIndx(places, order.int())


def triton_kernels(layer: Layer, scheme: Scheme) -> Iterator[Contender]:
    shape, activation = layer.shape, layer.shape.activation
    if scheme != MXFP4 or not activation.gated or activation.function is not Nonlinearity.SILU:
        return
    import_bundled("triton_kernels")
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.swiglu import swiglu_fn

    gate_up, down = quantize(layer.gate_up, scheme), quantize(layer.down, scheme)
    gate = FusedActivation(
        FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (activation.alpha, activation.limit), 2
    )
    # Its SwiGLU always adds 1 to up, as gpt-oss does. For other models the bias takes that off again.
    bias = torch.zeros(shape.experts, shape.projected, device=layer.device)
    bias[:, shape.intermediate :] = activation.up_offset - 1
    bias = _interleave(bias if layer.gate_up_bias is None else bias + layer.gate_up_bias)
    down_bias = None if layer.down_bias is None else layer.down_bias.float()

    def stored(weight: QuantizedTensor) -> list[Tensor]:
        assert weight.scale is not None
        return [weight.codes, weight.scale.view(torch.uint8)]

    def load() -> Ready:
        first, first_scales = _operands(*(expand(layer, _interleave(part)) for part in stored(gate_up)))
        second, second_scales = _operands(*(expand(layer, part) for part in stored(down)))

        def ready(batch: Batch) -> Call:
            batch = weighted_on_output(layer, batch)
            data, gather, scatter = _routing(layer, batch)

            def call() -> Tensor:
                inner = matmul_ogs(
                    batch.x, first, bias, data, gather, None, first_scales, fused_activation=gate
                )
                return matmul_ogs(
                    inner, second, down_bias, data, None, scatter, second_scales, gammas=data.gate_scal
                )

            return call

        return ready

    size = size_of(layer, *stored(gate_up), *stored(down))
    yield Contender("triton_kernels", gate_up.dequantize(), down.dequantize(), load, size)
