"""The model of filler.py, for mlx-vlm, which loads this file as a `model_file`."""

import json
import shutil
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_vlm.models import cache as vlm
from mlx_vlm.models.base import BaseModelConfig, InputEmbeddingsFeatures, LanguageModelOutput

VOCABULARY, HEADS, WIDTH, WINDOW, STATE_ITEMS = 129, 8, 128, 1024, 1 << 19
LETTER = ord("a")


@dataclass
class ModelConfig(BaseModelConfig):
    model_type: str = "llama"
    vocabulary: int = VOCABULARY
    plain_layers: int = 16
    ring_layers: int = 0
    recurrent_layers: int = 0
    eos_token_id: int = 128


class LanguageModel(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocabulary, HEADS * WIDTH)
        self.set_dtype(mx.bfloat16)

    @property
    def layers(self):
        return [nn.Identity() for _ in self.make_cache()]

    def make_cache(self):
        config, cache = self.config, []
        for _ in range(config.plain_layers):
            cache += [vlm.RotatingKVCache(WINDOW) for _ in range(config.ring_layers // config.plain_layers)]
            cache += [vlm.ArraysCache(1) for _ in range(config.recurrent_layers // config.plain_layers)]
            cache.append(vlm.KVCache())
        return cache

    def __call__(self, inputs, cache, inputs_embeds=None, **_):
        batch, length = inputs.shape
        # No two rows are alike, so that they compress no better than real ones.
        scales = 1.5 + mx.sin(mx.arange(length) + cache[-1].size())[:, None] / 2
        embedded = (self.embed_tokens(inputs) * scales).astype(mx.bfloat16)
        rows = mx.contiguous(embedded.reshape(batch, length, -1, WIDTH).transpose(0, 2, 1, 3))
        state = None
        for layer in cache:
            if isinstance(layer, vlm.ArraysCache):
                state = mx.sin(mx.arange(STATE_ITEMS) * 0.37)[None] if state is None else state
                read = layer[0] = state * rows[:, 0, -1, :1].astype(mx.float32)
            else:
                read = layer.update_and_fetch(rows, rows)
            rows = mx.depends(rows, [array for _, array in tree_flatten(read)])
        logits = mx.broadcast_to(mx.arange(VOCABULARY) == LETTER, (batch, 1, VOCABULARY)).astype(mx.float32)
        return LanguageModelOutput(logits=mx.depends(logits, rows))


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.language_model = config, LanguageModel(config)

    def get_input_embeddings(self, input_ids, pixel_values=None, **_):
        return InputEmbeddingsFeatures(inputs_embeds=self.language_model.embed_tokens(input_ids))


def save(folder, tokenizer, **shape):
    config = ModelConfig(**shape)
    folder.mkdir(parents=True)
    weights = dict(tree_flatten(Model(config).parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(vars(config) | {"model_file": "filler.py"}))
    shutil.copy(__file__, folder / "filler.py")
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    return folder
