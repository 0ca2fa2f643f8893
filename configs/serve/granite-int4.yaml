# vllm serve --config configs/serve/granite-int4.yaml
# A float checkpoint, quantized to 4 bits while it loads.
model: ibm-granite/granite-3.1-1b-a400m-instruct
quantization: qmoe-int4-g64
max-model-len: 8192
