"""Small hand-built checkpoints."""

import json

import torch
from safetensors.torch import save_file

from qmoe_plugin.checkpoint import open_checkpoint


def under(prefix, parts):
    return {f"{prefix}.{suffix}": tensor for suffix, tensor in parts.items()}


def write_folder(folder, tensors, settings=None, file="model.safetensors", **config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}, folder / file
    )
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": settings} if settings else {}))
    )
    return folder


def open_tensors(folder, tensors, settings=None, **config):
    return open_checkpoint(write_folder(folder, tensors, settings, **config))


def open_matrix(folder, parts, settings=None, name="proj", **config):
    return open_tensors(folder, under(name, parts), settings, **config).weights[name]


def uneven(rows, columns):
    """Every row and every column has its own size, so every block has its own scale."""
    return torch.randn(rows, columns) * (0.2 + torch.rand(rows, 1)) * (0.2 + torch.rand(columns)) * 0.1


def assert_same(found, expected):
    """Equal, but for the order in which float32 scales were multiplied."""
    torch.testing.assert_close(found, expected, rtol=3e-7, atol=0)
