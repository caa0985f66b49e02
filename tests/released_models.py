"""What tests/data/models-b0e0f55.tar.gz holds: real models' prompts, as release 0.2.0.dev0 (b0e0f55) stored them.

To make the archive again, run this file with that release's Python and mlx-lm 0.32.2, and with that release's tests
first on the path.
"""

import importlib
import sys
import tarfile
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

TOKENS = list(range(20, 44))
QUOTA = 64 * 1024 * 1024
_BASE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 128, "rms_norm_eps": 1e-5}
_BASE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "llama": {},
    "gemma3_text": {"sliding_window": 8, "sliding_window_pattern": 2},
    "qwen3_next": {
        **dict.fromkeys(("linear_num_value_heads", "linear_num_key_heads", "full_attention_interval"), 2),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"), 4),
        **dict.fromkeys(("shared_expert_intermediate_size", "moe_intermediate_size"), 8),
        **{"num_experts": 0, "num_experts_per_tok": 0, "decoder_sparse_step": 1, "mlp_only_layers": []},
        **{"rope_theta": 1e4, "partial_rotary_factor": 0.5, "max_position_embeddings": 8192},
    },
}


def build(family, seed=0):
    """Its weights come from NumPy, and so are the same on every machine."""
    module = importlib.import_module(f"mlx_lm.models.{family}")
    model = module.Model(module.ModelArgs.from_dict(_BASE | CONFIGS[family] | {"model_type": family}))
    generator = np.random.RandomState(seed)
    weights = sorted(tree_flatten(model.parameters()), key=lambda each: each[0])
    values = [(name, generator.randint(-64, 64, array.shape) / 128 + (array.ndim == 1)) for name, array in weights]
    model.update(tree_unflatten([(name, mx.array(value, mx.float32)) for name, value in values]))
    model.eval()
    return model


def _write(archive):
    import tiny
    from harness import InProcess

    site = InProcess()
    client = site.client()
    stores = [client.for_model(build(family), name=f"my {family}") for family in CONFIGS]
    for store in (*stores, stores[0].with_settings(draft_model=build("llama", 1))):
        list(store.stream_generate(tiny.tokenizer(), TOKENS, 1))
    assert client.flush()
    with mock.patch("time.time", return_value=2.0**33):  # So that the pin does not expire.
        assert stores[0].pin(TOKENS)
    assert stores[0].export_file(site.folder / "llama.safetensors", TOKENS)
    for arguments in (("quota", "my llama", "64M"), ("save", "my llama", site.folder / "llama.kvstore")):
        assert (done := site.cli(*arguments)).returncode == 0, done.stderr
    assert client.flush()
    site.stop()
    with tarfile.open(archive, "w:gz") as tar:
        for name in ("store", "llama.kvstore", "llama.safetensors"):
            tar.add(site.folder / name, name, filter=lambda member: member.replace(uname="", gname="", deep=False))
    site.remove()


if __name__ == "__main__":
    _write(sys.argv[1])
