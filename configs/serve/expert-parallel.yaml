# vllm serve MODEL --config configs/serve/expert-parallel.yaml
# Two ranks, each with half of the attention heads and half of the experts.
quantization: qmoe
tensor-parallel-size: 2
enable-expert-parallel: true
