"""The contenders that need only torch: qmoe itself, and a loop over experts."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from qmoe_kernels import QuantizedTensor, Scheme, quantize
from qmoe_kernels.backends import default_backend, load_backend
from qmoe_kernels.schemes import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, MXFP8, fp8_block
from qmoe_kernels.selfcheck import check
from qmoe_layers import QuantExperts
from qmoe_plugin.bench.layer import DTYPE, Batch, Call, Contender, Layer

_INPUT_SCHEMES = {
    FP8_BLOCK: fp8_block(1, 128),
    FP8_CHANNEL: FP8_CHANNEL,
    FP8_TENSOR: FP8_CHANNEL,
    MXFP8: MXFP8,
}
"""What FP8 checkpoints declare, and GPU peers use. A device without FP8 products ignores it."""


def _quantize(layer: Layer, scheme: Scheme) -> tuple[QuantizedTensor, QuantizedTensor]:
    """The distinct experts: gate and up, then down."""
    inputs = _INPUT_SCHEMES.get(scheme)
    gate_up, down = (replace(quantize(w, scheme), input_scheme=inputs) for w in (layer.gate_up, layer.down))
    return gate_up, down


def quantized_experts(layer: Layer, scheme: Scheme) -> QuantExperts:
    """The layer as qmoe runs it, in memory of its own."""
    gate_up, down = _quantize(layer, scheme)
    return QuantExperts.from_quantized(
        gate_up[layer.source],
        down[layer.source],
        gate_up_bias=layer.gate_up_bias,
        down_bias=layer.down_bias,
        activation=layer.shape.activation,
        weight_on_input=layer.shape.weight_on_input,
    )


def ours(layer: Layer, scheme: Scheme) -> Contender:
    """Its kernels are checked and tuned as loading a model would, for `QMOE_TUNE_SECONDS` at most."""
    if load_backend(default_backend(layer.device)).compiles:
        check(quantized_experts(layer, scheme).trials(DTYPE, layer.shape.top_k), tune_seconds=None)

    def load() -> Callable[[Batch], Call]:
        experts = quantized_experts(layer, scheme)
        return lambda batch: partial(experts, batch.x, batch.index, batch.weights)

    gate_up, down = _quantize(layer, scheme)
    nbytes = layer.shape.experts * (gate_up[0].nbytes + down[0].nbytes)
    return Contender("qmoe", gate_up.dequantize(), down.dequantize(), load, nbytes)


def torch_loop(layer: Layer, scheme: Scheme) -> Iterator[Contender]:
    """A `Peer`: unquantized weights, whatever the scheme."""

    def load() -> Callable[[Batch], Call]:
        weights = list(zip(layer.gate_up[layer.source], layer.down[layer.source], strict=True))
        return lambda batch: partial(layer.run_experts, batch, weights.__getitem__)

    nbytes = layer.shape.experts * (layer.gate_up[0].nbytes + layer.down[0].nbytes)
    yield Contender("torch bf16 loop", layer.gate_up, layer.down, load, nbytes, capturable=False)
