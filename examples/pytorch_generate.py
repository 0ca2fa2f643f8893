"""Quantize a model while it loads, ask it a question, and save it.

python examples/pytorch_generate.py [MODEL [OUT]]
"""

import sys

from transformers import AutoTokenizer

import qmoe_plugin as qmoe

source = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
tokenizer = AutoTokenizer.from_pretrained(source)
model = qmoe.from_pretrained(source, recipe="int4-g64")

question = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**prompt.to(model.device), max_new_tokens=20)
print(tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True))

if len(sys.argv) > 2:
    model.save_pretrained(sys.argv[2])
    tokenizer.save_pretrained(sys.argv[2])
