"""A model with real caches and no arithmetic, so that only the handling of caches is measured.

mlx-lm loads this file as a `model_file`. By default every layer has 8 heads of 128 in bf16: 4 KiB a token.
"""

import json
import shutil
import time
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import cache as lm
from mlx_lm.models.base import BaseModelArgs

VOCABULARY, WIDTH = 129, 128
LETTER = ord("a")


@dataclass
class ModelArgs(BaseModelArgs):
    model_type: str = "filler"
    vocabulary: int = VOCABULARY
    """Of the prompts. The logits stay narrow, since sampling from wide ones is arithmetic."""
    plain_layers: int = 16
    ring_layers: int = 0
    recurrent_layers: int = 0
    heads: int = 8
    width: int = WIDTH
    value_width: int = WIDTH
    window: int = 1024
    state_bytes: int = 2 << 20
    pool_bytes: int = 0
    """If given, the process that loads it keeps that much in MLX's pool. Only Metal does by default."""
    tokens_per_second: int = 0
    """If given, it sleeps so as to be no faster."""

    def kv_bytes(self, num_tokens, bits=None):
        """What a conversation's cache must hold."""
        row_bytes = self.heads * (self.width + self.value_width) * 2
        plain_bytes = row_bytes * (bits + 0.5) / 16 if bits else row_bytes
        rings = self.ring_layers * min(self.window, num_tokens) * row_bytes
        return self.plain_layers * num_tokens * plain_bytes + rings + self.recurrent_layers * self.state_bytes


class Model(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args, self.model_type = args, args.model_type
        self.embed_tokens = nn.Embedding(args.vocabulary, args.heads * args.width)
        self.set_dtype(mx.bfloat16)
        if args.pool_bytes:
            mx.set_cache_limit(args.pool_bytes)

    @property
    def layers(self):
        return self.make_cache()

    def make_cache(self):
        """The kinds are mixed evenly, as in real models."""
        args = self.args
        cache = []
        for _ in range(args.plain_layers):
            cache += [lm.RotatingKVCache(args.window) for _ in range(args.ring_layers // args.plain_layers)]
            cache += [lm.ArraysCache(1) for _ in range(args.recurrent_layers // args.plain_layers)]
            cache.append(lm.KVCache())
        return cache

    def __call__(self, inputs, cache):
        batch, length = inputs.shape
        if self.args.tokens_per_second:
            time.sleep(length / self.args.tokens_per_second)
        rows = mx.contiguous(
            self.embed_tokens(inputs).reshape(batch, length, -1, self.args.width).transpose(0, 2, 1, 3)
        )
        for layer in cache:
            if isinstance(layer, lm.ArraysCache):
                last = rows[:, 0, -1:, :1].astype(mx.float32)
                layer[0] = mx.contiguous(mx.broadcast_to(last, (batch, self.args.state_bytes // 4, 1)))
                read = layer[0]
            else:
                read = layer.update_and_fetch(rows, rows[..., : self.args.value_width])
            # Each layer waits for the one before, as it would with attention.
            rows = mx.depends(rows, [array for _, array in tree_flatten(read)])
        logits = mx.broadcast_to(mx.arange(VOCABULARY) == LETTER, (batch, length, VOCABULARY)).astype(mx.float32)
        return mx.depends(logits, rows)


def save(folder, tokenizer, **shape):
    """A folder for mlx_lm.load, which needs `trust_remote_code`. Returns the model's arguments."""
    args = ModelArgs(**shape)
    folder.mkdir(parents=True)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(Model(args).parameters())))
    (folder / "config.json").write_text(json.dumps(vars(args) | {"model_file": "filler.py"}))
    shutil.copy(__file__, folder / "filler.py")
    tokenizer.save_pretrained(folder)
    return args
