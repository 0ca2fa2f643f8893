# Each file of vLLM that tests/vllm/branches.py finds, with its number of conditions, under the reason why
# placeholders that skip those branches give no wrong weight.

# The checkpoint reader undoes the layout, in checkpoint/mimo.py, or refuses it.
model_executor/models/mimo_v2.py: 9
model_executor/models/mimo_v2_mtp.py: 4

# Refused in settings.py: its FP8 copy of the head is made from a weight that holds no data.
models/zaya/nvidia/model.py: 3

# The model keeps codes in parameters of its own. The trace refuses to write to those, and the accounting
# names any that get nothing. A float parameter gets the weight's values.
model_executor/layers/fused_moe/deep_gemm_mega_moe.py: 13
models/deepseek_v41/common/engram.py: 1
models/ergo/nvidia/mega_moe.py: 4
models/flint/ops/moe.py: 1
models/glm5next/nvidia/mega_moe.py: 3
models/hy_v4_flash/common/engram.py: 8
models/inkling/amd/moe.py: 2
models/inkling/nvidia/moe.py: 2
models/inkling2/amd/model.py: 1
models/inkling2/nvidia/model.py: 2
models/qwen4_exp/nvidia/mega_moe.py: 4
models/qwen4_exp/nvidia/ngram_embedding.py: 5
models/qwen4_exp/xpu/ngram_embedding.py: 5

# Only a check or a copy, which a float placeholder either passes with its values or fails with an error.
model_executor/layers/hierarchical_lm_head.py: 2
model_executor/models/cohere_dspark.py: 1
model_executor/models/utils.py: 5
model_executor/utils.py: 2
models/hy_v4/amd/dfly.py: 4
models/hy_v4/nvidia/dfly.py: 4
models/inkling2/amd/dspark.py: 1
models/inkling2/nvidia/dspark.py: 1
models/muse_spark/common/layers.py: 1

# Pads or renames for one of vLLM's own quantization configs. With qmoe's, the model is built and loaded as a
# float one.
model_executor/models/bailing_moe_v3.py: 6
models/deepseek_v4/amd/model.py: 1
models/deepseek_v4/nvidia/model.py: 3
models/deepseek_v41/amd/model.py: 3
models/deepseek_v41/nvidia/model.py: 3
models/dots3_note/nvidia/model.py: 1
models/hy_v4/nvidia/mtp.py: 8
models/hy_v4/weight_utils.py: 2

# Routed experts, which qmoe reads itself and never offers to the model. The other tensors take the same way
# in every branch.
model_executor/layers/fused_moe/routed_experts.py: 22
model_executor/models/gpt_oss.py: 23
model_executor/models/granitemoehybrid.py: 3
model_executor/models/mllama4.py: 11
models/deepseek_v4/amd/dspark.py: 4
models/deepseek_v4/amd/mtp.py: 5
models/deepseek_v4/cpu/model.py: 1
models/deepseek_v4/nvidia/dspark.py: 4
models/deepseek_v4/nvidia/mtp.py: 4
models/deepseek_v4/xpu/dspark.py: 4
models/deepseek_v4/xpu/model.py: 1
models/deepseek_v4/xpu/mtp.py: 4
models/deepseek_v41/amd/dspark.py: 4
models/deepseek_v41/nvidia/dspark.py: 4
models/hy_v4_flash/common/model.py: 4
models/kimi_k3/amd/mtp.py: 1
models/kimi_k3/nvidia/model.py: 3
models/kimi_k3/nvidia/mtp.py: 2
models/kimi_k3/xpu/mtp.py: 1
models/muse_spark/amd/muse_moe_runner.py: 3
models/muse_spark/common/moe.py: 4

# Does to a weight's scales or packed codes what it does to a float weight, or refuses codes. A placeholder
# carries its scales with its rows.
model_executor/layers/linear.py: 2
model_executor/models/dory.py: 2
model_executor/models/glm4_moe_mtp.py: 1
model_executor/models/llama4.py: 7
model_executor/models/mistral.py: 2
models/glm5next/common/model.py: 4
models/kimi_k3/amd/linear.py: 2
models/kimi_k3/nvidia/kda.py: 2
models/kimi_k3/xpu/linear.py: 2
models/minimax_m3/amd/mtp.py: 1
models/minimax_m3/nvidia/mtp.py: 1

# KV-cache scales and layer scales, which are offered as they are stored.
model_executor/layers/attention/attention.py: 1
model_executor/model_loader/weight_utils.py: 2
model_executor/models/glm_ocr_mtp.py: 3
model_executor/models/hy_v3.py: 1
model_executor/models/hy_v3_mtp.py: 2
model_executor/models/iquest_loopcoder.py: 1
model_executor/models/k2_horizon.py: 2
model_executor/models/kimi_k25.py: 2
model_executor/models/laguna_dflash.py: 2
model_executor/models/longcat_flash.py: 1
model_executor/models/nemotron_parse3_5.py: 1
model_executor/models/openvla.py: 1
models/deepseek_v32/amd/mtp.py: 1
models/deepseek_v32/nvidia/mtp.py: 1
models/mistral/mistral_large4/nvidia/model.py: 1
models/nemotron_h/common/mtp.py: 1
models/nemotron_shortcut/nvidia/sdsa/attention.py: 2

# Not reached from a safetensors checkpoint.
model_executor/warmup/rocm_segmented_attn_autotune_warmup.py: 2
models/flint/gguf_nvfp4.py: 7
models/flint/model.py: 1
