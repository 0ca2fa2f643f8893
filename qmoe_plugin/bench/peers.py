"""Which peers a device gets."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import torch

from qmoe_kernels import QmoeError
from qmoe_plugin.bench.contenders import torch_loop
from qmoe_plugin.bench.ggml import Ggml
from qmoe_plugin.bench.gpu_peers import PEERS
from qmoe_plugin.bench.layer import Peer


def find_peers(
    device: torch.device, ggml: Path | None, with_torch_loop: bool, names: Sequence[str]
) -> list[Peer]:
    """`names` picks among the GPU's peers, on any device. By default a GPU gets all that are installed."""
    if unknown := set(names) - set(PEERS):
        raise QmoeError(f"unknown peer {unknown.pop()!r}; use {', '.join(PEERS)}")
    peers: list[Peer] = [torch_loop] if with_torch_loop else []
    peers += [peer for name, peer in PEERS.items() if name in names]
    if device.type == "cuda":
        return peers if names else [*peers, *(peer for peer in PEERS.values() if peer.is_installed)]
    if ggml is None and (package := importlib.util.find_spec("llama_cpp")) and package.origin:
        ggml = Path(package.origin).parent
    return peers if ggml is None else [*peers, Ggml(ggml)]
