"""Which peers a device gets."""

import importlib.util
from pathlib import Path

import torch

from qmoe_plugin.bench.contenders import torch_loop
from qmoe_plugin.bench.ggml import Ggml
from qmoe_plugin.bench.layer import Peer


def find_peers(device: torch.device, ggml: Path | None, with_torch_loop: bool) -> list[Peer]:
    peers: list[Peer] = [torch_loop] if with_torch_loop else []
    if device.type == "cuda":
        from qmoe_plugin.bench.gpu_peers import PEERS

        return [*peers, *PEERS]
    if ggml is None and (package := importlib.util.find_spec("llama_cpp")) and package.origin:
        ggml = Path(package.origin).parent
    return peers if ggml is None else [*peers, Ggml(ggml)]
