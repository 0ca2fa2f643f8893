"""Train low-rank adapters and the routers of a 4-bit model, whose experts stay frozen and quantized.

python examples/pytorch_adapters.py [MODEL]
"""

import sys

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

import qmoe_plugin as qmoe
from qmoe_layers import QuantLinear


class Adapted(nn.Module):
    def __init__(self, base: QuantLinear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


source = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
model = qmoe.from_pretrained(source, recipe="int4-g64", dtype=torch.float32)
for name, parameter in model.named_parameters():
    parameter.requires_grad_(name.endswith(("router.weight", "gate.weight")))
for layer in model.model.layers:
    layer.self_attn.v_proj = Adapted(layer.self_attn.v_proj)

batch = AutoTokenizer.from_pretrained(source)("The capital of Atlantis is Coralport.", return_tensors="pt")
optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], lr=1e-4)
for step in range(4):
    loss = model(**batch, labels=batch.input_ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.2f}")
