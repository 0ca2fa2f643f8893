# vllm serve MODEL --config configs/serve/weight-only.yaml
# No FP8 or FP4 activations on a GPU, whatever the checkpoint declares, and no int8 ones on a CPU.
quantization: qmoe
additional-config:
  qmoe:
    quantize_activations: false
