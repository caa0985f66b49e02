"""Real mlx-lm models of each family, with few and random weights, and a tokenizer for them."""

import copy
import functools
import importlib
import json

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.tuner.utils import linear_to_lora_layers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from caches import assert_same

BASE = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 1 << 20,  # Some replies go on until their test hangs up.
    "tie_word_embeddings": False,
}
_LLAMA4_TEXT = BASE | {
    "model_type": "llama4_text",
    "num_hidden_layers": 4,
    "attention_bias": False,
    "attention_chunk_size": 32,
    "interleave_moe_layer_step": 8,
    "intermediate_size_mlp": 64,
    "num_experts_per_tok": 1,
    "num_local_experts": 2,
    "rope_scaling": None,
    "use_qk_norm": True,
}
CONFIGS = {
    "llama": {},
    "gemma3_text": {"sliding_window": 32, "sliding_window_pattern": 2},
    "llama4": {"text_config": _LLAMA4_TEXT},
    "deepseek_v3": {
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "mamba": {"state_size": 8, "conv_kernel": 4, "use_bias": False, "use_conv_bias": True, "time_step_rank": 4},
    "qwen3_next": {
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "num_experts": 0,
        "num_experts_per_tok": 0,
        "decoder_sparse_step": 1,
        "shared_expert_intermediate_size": 32,
        "mlp_only_layers": [0, 1],
        "moe_intermediate_size": 32,
        "partial_rotary_factor": 0.5,
        "full_attention_interval": 2,
    },
    "falcon_h1": {
        "mamba_d_ssm": 32,
        "mamba_n_heads": 2,
        "mamba_d_head": 16,
        "mamba_d_state": 32,
    },  # Metal takes no less.
    "recurrent_gemma": {
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "attention_bias": False,
        "conv1d_width": 4,
        "logits_soft_cap": 30.0,
        "attention_window_size": 32,
        "block_types": ["recurrent", "recurrent", "attention"],
    },
    "deepseek_v41": {
        "q_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "o_groups": 2,
        "o_lora_rank": 16,
        "moe_intermediate_size": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 16,
        "compress_ratios": [0, 2],
        "kv_source_layer_ids": [1],
        "index_source_layer_ids": [1],
        "index_n_heads": 2,
        "index_head_dim": 32,
        "index_topk": 8,
        "hc_sinkhorn_iters": 2,
    },
    "phi3": {},  # It has no make_cache, so mlx-lm honours max_kv_size.
}
SELF_REWRITING = {
    "gemma3n": {
        "text_config": BASE
        | {
            "model_type": "gemma3n_text",
            "num_kv_shared_layers": 0,
            "vocab_size_per_layer_input": 128,
            "sliding_window": 32,
            "rope_local_base_freq": 10000.0,
            "final_logit_softcapping": 30.0,
            "layer_types": ["sliding_attention", "full_attention"],
            "activation_sparsity_pattern": [0.0, 0.0],
            "hidden_size_per_layer_input": 16,
            "altup_num_inputs": 2,
            "altup_coef_clip": 120.0,
            "altup_correct_scale": True,
            "altup_active_idx": 0,
            "laurel_rank": 8,
        }
    },
    "plamo3": {"window_size": 32, "sliding_window_pattern": 2},
}
"""Families that change their own attributes as they run."""
_WITH_SINKS = {
    "gpt_oss": {
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "sliding_window": 32,
        "max_position_embeddings": 131072,
    }
}
_WITHOUT_ROPE = {"smollm3": {"no_rope_layer_interval": 2}}
DYNAMIC_ROPE = {"max_position_embeddings": 200, "rope_scaling": {"type": "dynamic", "factor": 16.0}}
"""For the llama. Past 200 tokens, its rotation goes by where the step ends."""
THINK, END_THINK, EOS = 1, 2, 128
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if opener %}(...{% endif %}{% endif %}"
)


def config(family, **changes):
    return BASE | (CONFIGS | SELF_REWRITING | _WITH_SINKS | _WITHOUT_ROPE)[family] | {"model_type": family} | changes


def build(family, seed=0, **changes):
    module = importlib.import_module(f"mlx_lm.models.{family}")
    mx.random.seed(seed)
    model = module.Model(module.ModelArgs.from_dict(config(family, **changes)))
    model.eval()
    mx.eval(model.parameters())
    return model


model = functools.cache(build)


def characters(thinking=False):
    """One token for each ASCII character."""
    vocabulary = {chr(code): code for code in range(3, 128)} | {"\0": 0, "<eos>": EOS}
    vocabulary |= {"<think>": THINK, "</think>": END_THINK} if thinking else {"\1": 1, "\2": 2}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    core.add_tokens(["<think>", "</think>"] if thinking else [])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", chat_template=TEMPLATE, clean_up_tokenization_spaces=False
    )


@functools.cache
def tokenizer(thinking=False):
    """Its end token is one that no model can produce, so replies have the length asked for."""
    return TokenizerWrapper(characters(thinking))


def save(family, folder, seed=0, **changes):
    """A folder that mlx_lm.load takes. The model writes only letters, which survive a trip through text."""
    folder.mkdir(parents=True)
    weights = dict(tree_flatten(build(family, seed, **changes).parameters()))
    for head in [name for name in weights if name.endswith("head.weight")]:
        weights[head] *= mx.array([code < 128 and chr(code).isalpha() for code in range(len(weights[head]))])[:, None]
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config(family, **changes)))
    characters().save_pretrained(folder)
    return folder


def save_adapter(folder, seed=0):
    """For the llama."""
    adapted, lora = build("llama", seed), {"rank": 2, "scale": 20.0, "dropout": 0.0}
    adapted.freeze()
    linear_to_lora_layers(adapted, 2, lora)
    weights = {name: mx.random.normal(array.shape) for name, array in tree_flatten(adapted.trainable_parameters())}
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    (folder / "adapter_config.json").write_text(json.dumps({"num_layers": 2, "lora_parameters": lora}))
    return folder


_VISION_MODEL = """
import mlx.core as mx
import numpy as np
from mlx_lm.models.gemma3_text import Model as Text, ModelArgs

class Model(Text):
    def embed_inputs(self, inputs, pixel_values):
        rows = self.model.embed_tokens(inputs)
        rows[mx.array(np.flatnonzero(np.array(inputs) == 129))] = mx.sin(mx.arange(64) * pixel_values[0][0].mean())
        return rows
"""


def save_vision_model(folder):
    """A window model that takes one image, through mlx-lm's image processor. Its own vision model needs Metal."""
    vision = {"vision_config": {"patch_size": 14}, "processor_type": "muse_spark", "model_file": "vision.py"}
    save("gemma3_text", folder, vocab_size=130, **vision)
    (folder / "vision.py").write_text(_VISION_MODEL)
    patched = characters()
    patched.add_tokens(["<|patch|>"])
    parts = "{% for p in m.content %}{{ p.text or '<|patch|>' }}{% endfor %}"
    patched.chat_template = TEMPLATE.replace(
        "{{ m.content }}", "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    )
    patched.save_pretrained(folder)
    return folder


def run(model, tokens, cache=None):
    cache = make_prompt_cache(model) if cache is None else cache
    mx.eval(model(mx.array([tokens]), cache=cache), [layer.state for layer in cache])
    return cache


def assert_exact(model, restored, saved):
    """The same object, and the same logits for one token, then five at once, then forty one by one."""
    assert_same(restored, saved)
    saved = copy.deepcopy(saved)
    for step in ([7], [9, 8, 7, 6, 5], *([token] for token in range(20, 60))):
        ours, theirs = (model(mx.array([step]), cache=cache) for cache in (restored, saved))
        assert mx.array_equal(ours, theirs).item()
