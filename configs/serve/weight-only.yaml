# vllm serve MODEL --config configs/serve/weight-only.yaml
# Activations stay in float, even where the checkpoint declares FP8 or FP4 and the GPU has them.
quantization: qmoe
additional-config:
  qmoe:
    quantize_activations: false
