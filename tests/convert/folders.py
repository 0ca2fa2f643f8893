"""Looking into checkpoints' folders."""

import json

import torch
from safetensors.torch import load_file

from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.transformers import from_pretrained
from tests.checkpoint.published import all_matrices

Q_PROJ = "model.layers.0.self_attn.q_proj"
IDS = torch.randint(3, 256, (1, 24), generator=torch.Generator().manual_seed(0))


def tensors_in(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def matrices_in(folder):
    return {name: weight.read() for name, weight in all_matrices(open_checkpoint(folder)).items()}


@torch.no_grad()
def logits_of(folder, ids=IDS):
    return from_pretrained(folder, dtype=torch.float32)(ids).logits
