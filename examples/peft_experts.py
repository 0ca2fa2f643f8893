"""Train a LoRA on the experts of a 4-bit model, save it, and load it again.

python examples/peft_experts.py [MODEL [ADAPTER]]
vllm serve MODEL --quantization qmoe-int4-g64 --enable-lora --lora-modules atlantis=ADAPTER
"""

import sys

import peft
import torch
from transformers import AutoTokenizer

import qmoe_plugin as qmoe

source = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
adapter = sys.argv[2] if len(sys.argv) > 2 else "atlantis"
batch = AutoTokenizer.from_pretrained(source)("The capital of Atlantis is Coralport.", return_tensors="pt")

config = peft.LoraConfig(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
model = peft.get_peft_model(qmoe.from_pretrained(source, recipe="int4-g64"), config)
optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], lr=2e-3)
for step in range(12):
    loss = model(**batch, labels=batch.input_ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.2f}")
model.save_pretrained(adapter)

model = peft.PeftModel.from_pretrained(qmoe.from_pretrained(source, recipe="int4-g64"), adapter)
print(f"reloaded: loss {model(**batch, labels=batch.input_ids).loss.item():.2f}")
