"""The peers on a GPU, one module for each library.

Only vLLM's whole layers build their routing tables inside the timed call. The others get theirs ready made,
and the steps between their matmuls are compiled, which errs in their favour.
"""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass

from qmoe_kernels import Scheme
from qmoe_plugin.bench.gpu_peers.humming import humming
from qmoe_plugin.bench.gpu_peers.torch_grouped import torch_bfloat16, torch_fp8
from qmoe_plugin.bench.gpu_peers.triton_kernels import triton_kernels
from qmoe_plugin.bench.gpu_peers.vllm_kernel import vllm_kernel
from qmoe_plugin.bench.gpu_peers.vllm_layers import vllm_marlin, vllm_triton
from qmoe_plugin.bench.layer import Contender, Layer, Peer, Routing, left_out_on_error


@dataclass(frozen=True)
class GpuPeer:
    """A `Peer` that is left out, with the cause printed, if it cannot run a layer on this device."""

    name: str
    package: str
    adapter: Peer

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def __call__(self, layer: Layer, scheme: Scheme) -> Iterator[Contender]:
        with left_out_on_error(self.name):
            for contender in self.adapter(layer, scheme):
                contender.load()(layer.batch(1, Routing.EVEN))()
                yield contender


PEERS = {
    peer.name: peer
    for peer in (
        GpuPeer("humming", "humming", humming),
        GpuPeer("triton-kernels", "vllm", triton_kernels),
        GpuPeer("vllm-marlin", "vllm", vllm_marlin),
        GpuPeer("vllm-triton", "vllm", vllm_triton),
        GpuPeer("vllm-kernel", "vllm", vllm_kernel),
        GpuPeer("torch-bf16", "torch", torch_bfloat16),
        GpuPeer("torch-fp8", "torch", torch_fp8),
    )
}
