"""Makes a tiny configuration from an architecture's config dataclasses."""

import copy
import dataclasses
import inspect
import re
import sys

LAYERS, VOCABULARY = 4, 128
WINDOW = 24
ORIGINAL_CONTEXT, CONTEXT = 56, 72
"""They differ, so that a rule which reads the wrong one fails."""
ALTERNATING = ["sliding_attention", "full_attention"] * 2


def _by_name(*groups):
    return {name: value for value, names in groups for name in names.split()}


SIZES = _by_name(
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size org_vocab_size embedding_size"),
    (64, "hidden_size d_model model_dim n_embd hidden_dim dim block_dim conv_dim conv_dim_out embed_dim"),
    (64, "intermediate_size intermediate_size_mlp ffn_hidden_size ff_intermediate_size block_ff_dim n_inner"),
    (64, "dense_intermediate_size first_dense_intermediate_size mlp_hidden_size mamba_d_ssm out_hidden_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (32, "moe_shared_expert_intermediate_size share_expert_dim moe_hidden_size moe_latent_size block_multiple_of"),
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers num_transformer_layers"),
    (2, "num_attention_heads num_key_value_heads n_head n_heads n_kv_heads num_heads num_kv_heads"),
    (2, "swa_num_attention_heads swa_num_key_value_heads num_attention_groups num_global_key_value_heads"),
    (2, "linear_num_key_heads linear_num_value_heads linear_num_heads mamba_num_heads mamba_n_heads o_groups"),
    (2, "hybrid_mla_num_attention_heads"),
    (32, "hybrid_mla_q_lora_rank hybrid_mla_kv_lora_rank hybrid_mla_qk_nope_head_dim hybrid_mla_v_head_dim"),
    (32, "head_dim swa_head_dim global_head_dim attention_head_dim hidden_size_per_head kv_channels"),
    (32, "v_head_dim swa_v_head_dim qk_head_dim kv_lora_rank q_lora_rank o_lora_rank query_pre_attn_scalar"),
    (32, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim mamba_d_head"),
    (32, "mamba_d_state ssm_state_size state_size index_head_dim indexer_head_dim"),
    (16, "qk_nope_head_dim qk_rope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank"),
    # With few heads, an indexer's ReLU gives many scores of exactly 0, and its top-k picks among them at will.
    (32, "index_n_heads indexer_n_heads"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k top_k_experts moe_k"),
    (1, "n_group topk_group n_groups first_k_dense_replace num_dense_layers n_shared_experts"),
    (2, "sliding_window_pattern full_attention_interval layer_group_size hc_sinkhorn_iters num_kv_shared_layers"),
    (WINDOW, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
    (WINDOW, "loop_window_size mamba_chunk_size chunk_size moe_chunk_size floor_scale log_scaling_n_floor"),
    (1.0, "embedding_multiplier residual_multiplier attention_multiplier mup_embedding_multiplier"),
    (16, "index_topk indexer_budget"),
    (CONTEXT, "max_position_embeddings"),
    (ORIGINAL_CONTEXT, "original_max_position_embeddings initial_context_length"),
    (256, "n_positions n_ctx"),
)
"""These replace a field's default."""

REQUIRED = _by_name(
    (1e-5, "rms_norm_eps norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon post_norm_eps"),
    (10000.0, "rope_theta swa_rope_theta rope_local_base_freq rotary_emb_base"),
    (4, "conv_kernel conv1d_width conv_L_cache linear_conv_kernel_dim mamba_d_conv time_step_rank"),
    (30.0, "final_logit_softcapping logits_soft_cap"),
    (0.5, "partial_rotary_factor rotary_pct"),
    (ALTERNATING, "layer_types"),
    ([], "mlp_only_layers"),
    (None, "rope_scaling"),
    ({"rope_type": "default", "rope_theta": 10000.0}, "rope_parameters"),
    ("sigmoid", "scoring_func"),
    ("noaux_tc", "topk_method"),
    ("silu", "hidden_act"),
    (64, "dim_model_base mm_hidden_size"),
    (28, "image_size"),
    (14, "patch_size"),
)
"""For fields without a default. Any other gets a value by its type."""

_BY_TYPE = {"bool": False, "int": 1, "float": 1.0, "dict": {}, "Dict": {}}
_TEXT_CLASSES = ("TextConfig", "TextArgs", "TextModelArgs")
_TEXT_FIELDS = ("text_config", "language_config", "llm_config")

_LONG = {"short_factor": [1.0], "long_factor": [4.0], "short_mscale": 1.0, "long_mscale": 1.2}
_ORIGINAL = {"original_max_position_embeddings": ORIGINAL_CONTEXT}
ROPE_VARIANTS = {
    "dynamic": {"factor": 4.0, "alpha": 1000.0},
    "longrope": {"factor": 4.0} | _LONG | _ORIGINAL,
    "su": {"factor": 4.0} | _LONG | _ORIGINAL,
    "yarn": {"factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5} | _ORIGINAL,
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _ORIGINAL,
    "linear": {"factor": 4.0},
}
_ROPE_FIELDS = ("rope_scaling", "rope_parameters")


def root_class(module):
    return getattr(module, "ModelArgs", None) or module.ModelConfig


def _default(field):
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _type_names(field):
    return re.findall(r"\w+", field.type.__name__ if inspect.isclass(field.type) else str(field.type))


def _inner_class(owner, field, module):
    """Returns the dataclass that a field such as `text_config` holds, or None."""
    scope = vars(module) | vars(sys.modules[owner.__module__])
    found = [field.type, *(scope.get(name) for name in _type_names(field))]
    found += getattr(field.type, "__args__", ())
    if field.name.endswith("_config") and _default(field) is not None:
        found.append(scope.get(field.name.title().replace("_", "")))
    if field.name in _TEXT_FIELDS:  # mlx-lm's wrappers hand a plain dict to a module that they import.
        found += [scope.get(name) for name in _TEXT_CLASSES]
        wrapped = [each for each in scope.values() if inspect.ismodule(each)]
        wrapped += [inspect.getmodule(base) for base in module.Model.__bases__]
        found += [getattr(each, name, None) for name in (*_TEXT_CLASSES, "ModelArgs") for each in wrapped]
    return next((each for each in found if dataclasses.is_dataclass(each) and each is not owner), None)


def _one_of_each_kind(per_layer):
    """Returns a value for each of our layers, which takes turns among the kinds that the real layers have."""
    kinds = [each for index, each in enumerate(per_layer) if each not in per_layer[:index]]
    return (kinds * LAYERS)[:LAYERS]


def _shrunk(cls, module, name):
    fields = [field for field in dataclasses.fields(cls) if field.init]
    layers = next((_default(field) for field in fields if field.name == "num_hidden_layers"), None)
    config = {}
    for field in fields:
        default = _default(field)
        is_absent = field.name.endswith("head_dim") and default == 0
        if inner := _inner_class(cls, field, module):
            config[field.name] = _shrunk(inner, module, name)
        elif isinstance(default, list | tuple) and len(default) == layers:
            config[field.name] = _one_of_each_kind(list(default))
        elif field.name in SIZES and not isinstance(default, list | tuple | str) and not is_absent:
            config[field.name] = SIZES[field.name]
        elif field.name.endswith(("token_id", "token_index")) and isinstance(default, int) and default >= VOCABULARY:
            config[field.name] = VOCABULARY - 1 - len(config) % 28  # MLX checks no bounds. Prompts stay under 100.
        elif field.name == "model_type":
            config[field.name] = default if isinstance(default, str) and default else name
        elif default is dataclasses.MISSING:
            by_type = next((_BY_TYPE[each] for each in _type_names(field) if each in _BY_TYPE), None)
            config[field.name] = REQUIRED.get(field.name, by_type)
        elif field.name in _ROPE_FIELDS:
            config[field.name] = default
    return config


def _text_part(config):
    config = config.get("thinker_config", config)
    return next((config[key] for key in _TEXT_FIELDS if config.get(key)), config)


def tiny_config(module, name, overrides):
    """Returns the config.json of a tiny model. An override goes to the text part, unless only the top has its key."""
    config = copy.deepcopy(_shrunk(root_class(module), module, name))
    text = _text_part(config)
    for key, value in copy.deepcopy(overrides).items():
        part = config if key in config and key not in text else text
        is_inner = key.endswith("_config") and isinstance(part.get(key), dict)
        part[key] = part[key] | value if is_inner else value
    return config


def flattened(config):
    """Returns a copy with the text part's fields at the top too, where some architectures look for them."""
    return copy.deepcopy(_text_part(config) | config)


def takes_rope_variants(config):
    return any(key in flattened(config) for key in _ROPE_FIELDS)


def with_rope(config, variant):
    """Returns a copy that asks for this kind of RoPE scaling."""
    config = copy.deepcopy(config)
    scaling = {"type": variant, "rope_type": variant} | ROPE_VARIANTS[variant]
    for part in (config, _text_part(config)):
        for key in part.keys() & _ROPE_FIELDS:
            usual = part[key] or ({"rope_theta": 10000.0} if key == "rope_parameters" else {})
            by_layer_type = {kind: each | scaling for kind, each in usual.items() if isinstance(each, dict)}
            part[key] = by_layer_type or usual | scaling
    return config
