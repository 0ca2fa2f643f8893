# Given to every config that has the key.
sizes:
  vocab_size: 512
  hidden_size: 256
  intermediate_size: 256
  moe_intermediate_size: 128
  shared_expert_intermediate_size: 128
  num_attention_heads: 4
  num_key_value_heads: 4
  max_position_embeddings: 512
  num_experts: 8
  num_local_experts: 8
  n_routed_experts: 8
  moe_num_experts: 8
  num_experts_per_tok: 2
  num_experts_per_token: 2
  top_k_experts: 2
  moe_topk: 2
  moe_top_k: 2
  moe_k: 2
  n_group: 1
  topk_group: 1
  first_k_dense_replace: 1
  num_dense_layers: 1
  linear_num_key_heads: 2
  linear_num_value_heads: 4
  linear_num_heads: 4
  vocab_size_per_layer_input: 512
  dense_intermediate_size: 256
  intermediate_size_mlp: 256
  shared_intermediate_size: 128
  ffn_hidden_size: 256
  expert_ffn_hidden_size: 128
  moe_shared_expert_intermediate_size: 128
  depth: 1
  q_lora_rank: 128
  index_n_heads: 32
  mamba_num_heads: 8
  mamba_n_heads: 8

# The rest of a config whose class is in its publisher's code.
remote:
  num_hidden_layers: 2
  head_dim: 64
  hidden_act: silu
  rms_norm_eps: 1.0e-6
  rope_parameters: {rope_type: default, rope_theta: 10000.0}
  tie_word_embeddings: false
  norm_topk_prob: true
  n_shared_experts: 1
  num_shared_experts: 1
  routed_scaling_factor: 1.0
  attention_bias: false
  pad_token_id: 0

# By a regex for the start of an architecture's name. Later rows add to earlier ones.
#   model_type, like: the config class to start from, or another architecture's config
#   parts: the architecture or model type of each sub-config
#   config, text: keys for the config, or for its decoder's
#   drop: keys to leave out
#   files: other JSON files that the model reads
#   flags: vLLM's
architectures:
  Afmoe:
    text: {n_group: 1, topk_group: 1, route_norm: true, score_func: sigmoid}
  AliceAI:
    text: {kda_allow_negative_eigenvalues: false, router_score_function: sigmoid, router_bias_correction: true,
        block_attn_res_block_size: 2, layer_types: [linear_attention, full_attention], linear_conv_kernel_dim: 4,
        linear_num_key_heads: 4, linear_key_head_dim: 128, linear_value_head_dim: 128}
  BailingMoe(For|V2|V3For):
    text: {embedding_dropout: 0.0, use_bias: false, use_qkv_bias: false}
  BailingMoe(V2_5|V3For):
    text: {q_lora_rank: 128, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128}
  BailingMoeV2_5:
    model_type: bailing_hybrid
    text: {layer_group_size: 2, head_dim: 128}
  BailingMoeV3For:
    model_type: bailing_hybrid
    text: {layer_group_size: 2, head_dim: 128, short_conv_kernel_size: 4, no_kda_lora: true, moe_shared_expert_intermediate_size: 128}
  BailingMoeV3VL:
    parts: {text_config: BailingMoeV3ForCausalLM}
  Deepseek(V2For|V3For|V32)|GlmMoeDsa|Glm4MoeLite:
    text: {q_lora_rank: 128, first_k_dense_replace: 1, num_experts_per_tok: 2, n_group: 1, topk_group: 1}
  Deepseek(V3For|V32)|GlmMoeDsa|Glm4MoeLite:
    text: {topk_method: noaux_tc, scoring_func: sigmoid}
  DeepseekFor:
    model_type: deepseek
  DeepseekV3Bidirectional:
    like: DeepseekV3ForCausalLM
    config: {is_causal: false}
  DeepseekV4:
    text: {num_attention_heads: 16, num_key_value_heads: 1, q_lora_rank: 128, o_lora_rank: 128, o_groups: 2,
        topk_method: noaux_tc}
    flags: {kv_cache_dtype: fp8}
  DeepseekV41:
    like: DeepseekV4ForCausalLM
    model_type: deepseek_v41
    drop: [mlp_layer_types, layer_types]
    text: {compress_ratios: [0, 1], kv_source_layer_ids: [1], index_source_layer_ids: [1], engram_layer_ids: []}
  DeepseekV4For:
    model_type: deepseek_v4
  DeepseekV4ForCond:
    text: {vision_n_layers: 0}
  DiffusionGemma:
    files: {generation_config.json: {stability_threshold: 1, confidence_threshold: 0.005, max_denoising_steps: 4,
          t_min: 0.4, t_max: 0.8, sampler_config: {_cls_name: EntropyBoundSamplerConfig, entropy_bound: 0.1}}}
  Dots3Note:
    files: {added_tokens.json: {<|imgpad|>: 5}}
    text: {index_topk: 2048, index_n_heads: 32, index_head_dim: 128, layer_types: [full_attention, full_attention],
        swa_kv_lora_rank: 512, swa_qk_rope_head_dim: 64, attention_gate_type: headwise, apply_mla_qkv_lora_rescale: true}
  Ergo:
    text: {first_dense_intermediate_size: 256, moe_routed_scaling_factor: 1.0, global_attention_scale: 0.1}
  Gemma4ForCond:
    parts: {vision_config: gemma4_vision}
  Gemma4For|DiffusionGemma:
    text: {enable_moe_block: true, num_experts: 8, top_k_experts: 2, moe_intermediate_size: 128}
  Gemma4Unified:
    parts: {vision_config: gemma4_unified_vision}
  Glm4MoeFor|Glm4vMoe:
    text: {head_dim: 128, use_qk_norm: true}
  Glm5Next:
    text: {mhc: true, mla_use_nope: true, topk_method: noaux_tc, scoring_func: sigmoid, indexer_rope_interleave: true}
  Glm5NextForCausalLM:
    model_type: glm5_next_text
  HYV3:
    text: {expert_hidden_dim: 128, first_k_dense_replace: 1, route_norm: true}
  HYV4(Flash)?VL:
    config: {vision_config: {out_hidden_size: 256}}
  HfMoondream:
    like: Moondream3ForCausalLM
  HunYuanMoE:
    text: {head_dim: 64}
  InklingFor:
    text: {use_embed_norm: true, gate_activation: sigmoid, norm_after_topk: true, shared_expert_sink: true,
        use_gate_bias: true, use_global_scale: true, o_bias: false, q_bias: false, final_logit_softcapping: null,
        swa_num_attention_heads: 4, swa_num_key_value_heads: 4, local_layer_ids: [0]}
  InternS1Pro:
    like: Qwen3VLMoeForConditionalGeneration
    text: {rope_parameters: {fope_init_factor: 0.5, fope_sep_head: true, num_inv_freq: null}}
  InternS2:
    like: Qwen3_5MoeForConditionalGeneration
  InternS2Mobius:
    text: {num_blocks: 1}
  K2Horizon:
    text: {attention_gate_func: null, decoder_sparse_step: 1, layernorm_num_groups: 1, mlp_only_layers: [],
        moe_gate_bias: false, mova_num_experts: 4, mova_num_experts_per_tok: 2, query_key_norm: false,
        rope_head_dim: 64, router_scaling_factor: 1.0, router_score_func: sigmoid}
  Kimi(K3|Linear):
    text: {q_lora_rank: 128, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128,
        mla_use_nope: true, num_shared_experts: 1, linear_attn_config: {kda_layers: [1], full_attn_layers: [
            2], num_heads: 4, head_dim: 128, short_conv_kernel_size: 4}}
  KimiK25|KimiVL:
    parts: {text_config: DeepseekV3ForCausalLM}
  KimiK3:
    text: {hidden_act: situ, activation_situ_beta: 4.0, activation_situ_linear_beta: 25.0, attn_res_block_size: 2,
        routed_expert_hidden_size: 128, latent_moe_use_norm: true, mla_use_output_gate: true}
  KimiK31:
    model_type: kimi_k31
  Lfm2Moe:
    text: {layer_types: [conv, full_attention]}
  Llama4:
    text: {num_experts_per_tok: 1}
  Llama4ForCausalLM:
    model_type: llama4_text
  LongcatFlashFor:
    text: {intermediate_size: 256, moe_intermediate_size: 128, mla_scale_kv_lora: true, mla_scale_q_lora: true,
        zero_expert_type: identity, zero_expert_num: 2, num_layers: 1}
  LongcatFlashNgram:
    like: LongcatFlashForCausalLM
    text: {emb_neighbor_num: 2, emb_split_num: 2, ngram_vocab_size_ratio: 2}
  MiMoV2:
    text: {hybrid_layer_pattern: [0, 1], layernorm_epsilon: 1.0e-05, moe_layer_freq: [0, 1], sliding_window_size: 128,
        swa_head_dim: 64, swa_num_attention_heads: 4, swa_num_key_value_heads: 4}
  MiMoV2(For|Omni):
    model_type: mimo_v2
  MiniCPMFor:
    text: {dim_model_base: 256, scale_depth: 1.4, scale_emb: 12}
  MiniMaxM2:
    text: {max_model_len: 512, rotary_dim: 64, scoring_func: sigmoid}
  MiniMaxM3:
    text: {layer_types: [full_attention, indexed_attention], mlp_layer_types: [dense, sparse], index_n_heads: 4}
  MiniMaxM3SparseForCausalLM:
    model_type: minimax_m3_vl_text
  MistralLarge3:
    like: DeepseekV3ForCausalLM
    text: {topk_method: greedy, scoring_func: softmax}
  MistralLarge4:
    text: {scoring_func: softmax, topk_method: null, norm_topk_prob: true,
      indexer_norm_eps: 1.0e-06, indexer_ssmax_scaling: false,
       kv_source_layers: [0, 1], rope_parameters: {rope_type: default}, q_lora_rank: null}
    model_type: mistral_large4_text
  Moondream3:
    drop: [text_config, vision_config]
    config: {config: {text: {dim: 256, ff_dim: 256, n_layers: 2, n_heads: 4, n_kv_heads: 4, vocab_size: 512,
        moe: {num_experts: 8, start_layer: 1, experts_per_token: 2, expert_inner_dim: 128}},
        vision: {enc_n_layers: 1}}}
  NemotronHPuzzle:
    like: NemotronHForCausalLM
  PanguUltra:
    model_type: pangu_ultra_moe
    text: {q_lora_rank: 128, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128}
  Qwen3VLMoe|InternS1Pro:
    text: {norm_topk_prob: true}
  Qwen4:
    text: {indexer_budget: 2048, indexer_compress_ratio: 4, indexer_head_dim: 128, indexer_kv_heads: 1,
        indexer_n_heads: 4, ple_layer_ids: [1], ple_embed_dim: 256, ngram_vocab_size_base: 100, split_ngram_parts: 2,
        eos_token_id: 2, partial_rotary_factor: 0.25, rope_parameters: {partial_rotary_factor: 0.25},
        output_gate_type: sigmoid}
  Qwen4ExpForCausalLM:
    model_type: qwen4_exp_text
  Step3(Text|VL):
    text: {moe_layers_enum: '1', tie_word_embeddings: false, architectures: [Step3TextForCausalLM]}
  Step3p5:
    text: {moe_num_experts: 8, moe_top_k: 2, need_fp32_gate: true, norm_expert_weight: true, num_attention_groups: 4,
        use_moe_router_bias: true}
  Step5ForCausalLM:
    text: {sparse_config: {enabled: true}, use_head_wise_attn_gate: true,
       head_dim: 192, num_attention_groups: 4, num_attention_heads: 16}
  Zaya:
    text: {num_experts_per_tok: 1}
