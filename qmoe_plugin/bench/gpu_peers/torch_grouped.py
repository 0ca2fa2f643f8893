"""torch's grouped matmuls, on rows sorted by expert."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from qmoe_kernels import Scheme
from qmoe_kernels.compat import grouped_mm, scaled_grouped_mm
from qmoe_kernels.schemes import FP8_CHANNEL, Element
from qmoe_plugin.bench.gpu_peers.stages import (
    Ready,
    Weights,
    around,
    compiled,
    expand,
    on_our_codes,
    size_of,
    to_fp8,
)
from qmoe_plugin.bench.layer import Batch, Call, Contender, Layer


def _sorted_layer(layer: Layer, multiply: Callable[[Tensor, int, Tensor], Tensor]) -> Ready:
    """`multiply` takes sorted rows, the number of the projection, and where each expert's rows end."""

    def ready(batch: Batch) -> Call:
        ids, order = batch.index.flatten().sort()
        ends, tokens = ids.bincount(minlength=layer.shape.experts).cumsum(0).int(), order // layer.shape.top_k
        return around(
            layer, batch, order, lambda x: multiply(x[tokens], 0, ends), lambda x: multiply(x, 1, ends)
        )

    return ready


def torch_bfloat16(layer: Layer, scheme: Scheme) -> Iterator[Contender]:
    def load() -> Ready:
        weights = [expand(layer, part).mT for part in (layer.gate_up, layer.down)]
        return _sorted_layer(layer, lambda rows, which, ends: grouped_mm(rows, weights[which], ends))

    # On other devices it is a loop that waits on the host.
    capturable = layer.device.type == "cuda" and torch.cuda.get_device_capability(layer.device)[0] in (9, 10)
    size = size_of(layer, layer.gate_up, layer.down)
    yield Contender("torch grouped bf16", layer.gate_up, layer.down, load, size, capturable)


def torch_fp8(layer: Layer, scheme: Scheme) -> Iterator[Contender]:
    if scheme.element is not Element.E4M3:
        return

    def load(weights: Weights) -> Ready:
        def multiply(rows: Tensor, which: int, ends: Tensor) -> Tensor:
            (codes, scale), w = compiled(to_fp8)(rows), weights[which]
            assert w.row_scale is not None
            return scaled_grouped_mm(codes, w.codes.view(codes.dtype).mT, scale, w.row_scale, ends)

        return _sorted_layer(layer, multiply)

    yield on_our_codes("torch grouped fp8", layer, FP8_CHANNEL, load)
