"""What each architecture needs beyond the generic shrinking: to build at all, or to use each kind of its layers."""

from sweep.configs import ALTERNATING, LAYERS, ORIGINAL_CONTEXT, ROPE_VARIANTS, WINDOW

_ORIGINAL = {"original_max_position_embeddings": ORIGINAL_CONTEXT}
_YARN = {"type": "yarn", "rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0} | _ORIGINAL
_THETA = {"rope_type": "default", "rope_theta": 10000.0}
_LFM2 = {"layer_types": ["conv", "full_attention"] * 2, "block_ffn_dim_multiplier": 1.0}
_LFM3 = {"layer_types": ["conv", "sliding_attention", "conv", "full_attention"]}
_SMALL_STACK = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": LAYERS, "vocab_size": 128}
_SMALL_STACK |= {"num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": WINDOW}
_LFM2_STACK = _SMALL_STACK | _LFM2 | {"model_type": "lfm2", "max_position_embeddings": 256, "norm_eps": 1e-5}
_LFM2_STACK |= {"conv_bias": False, "conv_L_cache": 3, "block_ff_dim": 64, "block_multiple_of": 32}
_LFM2_STACK |= {"block_auto_adjust_ff_dim": False}
_MROPE = {"type": "default", "rope_type": "default", "mrope_section": [4, 2, 2], "rope_theta": 10000.0}
_SPARSE_BLOCKS = {"index_n_heads": 2, "index_block_size": 4, "index_topk_blocks": 3}
_COMPRESSED = {"compress_ratios": [0, 2, 1, 1], "kv_source_layer_ids": [1, 2], "index_source_layer_ids": [1, 2, 3]}
_COMPRESSED |= {"candidate_source_layer_id": 2, "candidate_topk_blocks": 4, "num_key_value_heads": 1}
_KDA = {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4}
_NAS_BLOCK = {"attention": {"n_heads_in_group": 1}, "ffn": {"ffn_mult": 1.0}}
_HADAMARD = {"path": "model.layers.0.mlp.down_proj", "embedding": False, "dtype": "float16", "block": 0}


def _vision(model_type, **more):
    return {"vision_config": {"model_type": model_type} | more}


_GROUPS = {
    "aya_vision internvl_chat llava llava_bunny": _vision("siglip_vision_model"),
    "baichuan_m1": {"sliding_window_layers": [0, 2], "conv_window": 2},
    "clef": {
        "head_config": {"hidden_size": 64, "width": 32, "routing_layers": 1, "layers": 1, "heads": 2, "feedforward": 32}
    },
    "cohere_compass laguna llama ministral3 ricursive": {"layer_types": ALTERNATING},
    "d1 lfm2 lfm2-vl lfm2_moe lfm2_vl": _LFM2,
    "lfm3 lfm3_omni lfm3_vl": _LFM3 | {"rope_parameters": dict.fromkeys(ALTERNATING, _THETA)},
    "lfm3_omni lfm3_vl": {"vision_config": {"layer_types": _LFM2["layer_types"]}},
    "lfm3_omni": {
        "audio_encoder_config": {"text_config": _LFM2_STACK},
        "depth_config": _SMALL_STACK | _LFM3,
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 10000.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"rope_scaling": _YARN},
    "deepseek_v4": {"compress_ratios": [0, 4, 128, 4], "index_topk": 8, "index_block": 4, "index_keep": 3},
    "deepseek_v41": _COMPRESSED,
    "deepseek_vl_v2 deepseekocr deepseekocr_2 unlimited_ocr unlimited_svg": _vision("vision"),
    "ernie4_5_moe_vl": {"mrope_section": [6, 6, 4]},
    "ernie5_5_moe": {"compress_ratios": [8, -2, 8, -2], "hybrid_mla_qk_rope_head_dim": 16},
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True] * 2},
    "gemma3n": {
        "layer_types": ALTERNATING,
        "activation_sparsity_pattern": [0.95, 0.0] * 2,
        "altup_num_inputs": 2,
        "altup_active_idx": 0,
    },
    "glm4v glm4v_moe": {"eos_token_id": [1], "rope_theta": 10000.0, "rope_scaling": _MROPE},
    "glm5_next": {"index_kpool": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "mamba_n_groups": 1, "mamba_d_conv": 4},
    "hunyuan": {"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}, "use_cla": True},
    "hunyuan hunyuan_v1_dense": {"cla_share_factor": 2},
    "hunyuan_vl": {"rope_scaling": {"type": "xdrope", "alpha": 1000.0, "xdrope_section": [4, 4, 4, 4]}},
    "inkling inkling2": {"layer_types": ["hybrid_sliding", "hybrid"] * 2, "rel_extent": 40},
    "inkling2": {
        "n_layers_per_attn_res_block": 2,
        "loop_config": {"core_start": 2, "core_end": 4, "num_passes": 2, "gate_rank": 4},
    },
    "jamba": {"attn_layer_period": 2, "expert_layer_period": 2},
    "k2_horizon": {"rope_theta": 10000.0},
    "kimi_k3 kimi_linear": {"linear_attn_config": _KDA},
    "lfm3_audio": {
        "lfm": _SMALL_STACK | _LFM3,
        "depthformer": _SMALL_STACK | _LFM3,
        "encoder": {"lfm": _LFM2_STACK, "dim_conv": 32, "dim_out": 64, "dim_in": 128, "sliding_window": WINDOW},
    },
    "limite": {
        "softcap_logits": {"kind": "sigmoid", "a": 20.0, "b": 0.0, "c": 8.0},
        "rope_n_pairs": 8,
        "attn_gate_channels": 32,
        "ve_dim": 32,
        "ve_layers": [1],
        "xsa_layers": [2],
        "global_layers": [1, 3],
    },
    "llama4 llama4_text": {"num_experts_per_tok": 1, "no_rope_layers": [1, 1, 1, 0]},
    "llava llava_next": {"model_type": "llama"},
    "llava_next": _vision("clip_vision_model"),
    "longcat_flash longcat_flash_ngram longcat_flash_sparse": {
        "zero_expert_type": "identity",
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "longcat_flash_sparse": {"index_init_tokens": 2, "index_local_tokens": 4},
    "mamba2": {"time_step_limit": [0.0, 100.0]},
    "mellum spark2_5": {"layer_types": ALTERNATING, "rope_parameters": dict.fromkeys(ALTERNATING, _THETA)},
    "mimo_v2 mimo_v2_flash": {"hybrid_layer_pattern": [1, 0] * 2, "moe_layer_freq": [0, 1] * 2},
    "minicpm3": {"rope_scaling": {"type": "longrope", "short_factor": [1.0], "long_factor": [4.0]} | _ORIGINAL},
    "minimax_m3 minimax_m3_vl": _SPARSE_BLOCKS,
    "ministral3 mistral3 mistral4": {"rope_parameters": _THETA | _YARN | {"llama_4_scaling_beta": 0.5}},
    "mistral3": {"rope_theta": 10000.0},
    "mistral5": {
        "num_key_value_heads": 1,
        "num_residuals": 2,
        "max_forget": 0.5,
        "hybrid_layer_pattern": "M-*EM-*E",
        "gdp": {"n_qk_heads": 2, "n_v_heads": 2, "qk_head_dim": 32, "v_head_dim": 32, "num_householder": 2}
        | {"conv_kernel_size": 4, "decay": {"lower_bound": -5.0}},
        "dsa": {"topk": 16, "n_heads": 32, "head_dim": 32, "norm_eps": 1e-5},
        "moe": {"num_experts": 4, "num_experts_per_tok": 2, "expert_hidden_dim": 32, "expert_latent_dim": 32}
        | {"routed_scale": 1.0, "router_bias_space": "score"},
    },
    "molmo3": {"vision_config": {"num_hidden_layers": 27}},
    "multi_modality": _vision("vision", params={})
    | {"model_type": "llama", "projector_config": {"params": {"projector_type": "mlp_gelu", "depth": 1}}},
    "muse_spark": {"layer_rope_theta": [10000.0, 0.0] * 2},
    "nemotron-nas nemotron_nas": {"block_configs": [_NAS_BLOCK] * LAYERS},
    "nemotron_h nemotron_h_nano_omni": {"hybrid_override_pattern": "M*E-", "routed_scaling_factor": 1.0},
    "openelm": {"num_query_heads": [2] * LAYERS, "num_kv_heads": [2] * LAYERS, "ffn_multipliers": [1.0] * LAYERS},
    "paddleocr_vl": {"head_dim": 32},
    "phi3small": {"dense_attention_every_n_layers": 2, "blocksparse_block_size": 32, "blocksparse_num_local_blocks": 2},
    "phimoe": {"rope_scaling": ROPE_VARIANTS["longrope"] | {"type": "longrope"}},
    "plamo": {"n_shared_head": 2},
    "prism_hadamard_qwen35": {
        "intermediate_size": 128,
        "num_experts": 0,
        "tensor_namespace": "mlx-vlm-qwen3_5",
        "quantization": {"bits": 2, "group_size": 128, "mode": "affine"},
        "modules": [_HADAMARD],
    },
    "qwen3 qwen3_vl": {"rope_theta": 10000.0},
    "qwen4 qwen4_exp qwen4_moe qwen4_moe_text qwen4_text": {
        "ple_layer_ids": [1],
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 2,
        "eos_token_id": 1,
    },
    "raon1_mini": {"rda_config": {"rda_layers": [1, 3], "mla_layers": [2, 4]}},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
    "sensenova_loop": {"loop_settings": {"start": 0, "end": 2, "eval_count": 2, "counts": [2]}},
    "z1t": {"max_position_embeddings": 256},  # Its positions are a table.
    "mlx_vlm.gemma3n": {"intermediate_size": [64] * LAYERS},
    "mlx_vlm.deepseek_v41": {
        "engram_layer_ids": [1],
        "engram_num_embeddings": [4000],
        "engram_vocab_size": 100,
        "engram_n_heads": 2,
        "engram_head_dim": 32,
        "engram_compressed_vocab_size": 128,
    },
}
"""By names, each of which stands for both libraries unless it names one."""

_SAME_FACTORS = {"type": "longrope", "short_factor": [2.0], "long_factor": [2.0]} | _ORIGINAL
_DASH = {"training_stage": "dash", "use_sparse_attention": True, "dash_stage0": "head_cls", "sparse_block_size": 8}
_DASH |= {"dash_image_only": False, "dash_topk_blocks": 2}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "attention_k_eq_v": True, "num_kv_shared_layers": 0}
_OTHER_SETTINGS = {
    "deepseek_v4": {"no_overlap": {"compress_ratios": [0, 128, 0, 128]}},
    "deepseek_vl_v2": {"plain_attention": {"qk_nope_head_dim": 0}},
    "deepseekocr": {"latent_attention": {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16}},
    "gemma4 gemma4_text": {"experts": _GEMMA4_EXPERTS},
    "glm5_next": {"shared_index": {"layer_types": ["linear_attention", *["full_attention"] * 3], "index_topk_freq": 2}},
    "glm_moe_dsa": {"shared_index": {"indexer_types": ["full", "shared"] * 2}},
    "longcat_flash_sparse": {"ngrams": {"oe_vocab_size_ratio": 4}},
    "minicpm3": {"same_factors": {"rope_scaling": _SAME_FACTORS}},
    "minimax_m3_vl": {"sparse_decoding": {"index_block_size": 1, "index_topk_blocks": 2}},
    "mlx_vlm.mistral3": {
        "ministral3": {"model_type": "ministral3", "layer_types": ALTERNATING},
        "mistral4": {"model_type": "mistral4"},
    },
    "plamo3": {"no_window": {"sliding_window_pattern": 1}},
    "unlimited_ocr": {
        "no_window": {"sliding_window": None, "sliding_window_size": None},
        "dash": {"sparse_attention_config": _DASH},
    },
}
"""Further cases of an architecture, for settings that choose other code."""


def _entries(table, library, name):
    found = {}
    for names, entries in table.items():
        if {name, f"{library}.{name}"} & set(names.split()):
            found |= entries
    return found


def overrides_for(library, name):
    return _entries(_GROUPS, library, name)


def other_settings_for(library, name):
    """Returns the further overrides of each variant, by its name."""
    return _entries(_OTHER_SETTINGS, library, name)
