"""Changes to a built model, for the few that cannot run on a CPU or without a checkpoint's files otherwise."""

import importlib
import inspect

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from sweep.muse_kernels import STAND_INS


def _use_plain_linear_layers(model):
    """Replaces BitNet's layers, whose kernel needs Metal. They work on each token alone, as these do."""
    ternary = [(name, layer) for name, layer in model.named_modules() if type(layer).__name__ == "BitLinear"]
    plain = [(name, nn.Linear(layer.in_features, layer.out_features)) for name, layer in ternary]
    model.update_modules(tree_unflatten(plain))


def _mask_no_logits(model):
    """Stops Phi-3-small from writing to the logits of fixed token ids, which lie out of bounds here."""
    getattr(model, "language_model", model)._dummy_tokenizer_ids = mx.array([], mx.int32)


def _add_token_map(model):
    """Turns on DeepSeek-V4.1's n-gram tables, whose map of tokens comes from the checkpoint's folder."""
    text = model.language_model
    engram = importlib.import_module("mlx_vlm.models.deepseek_v41.engram")
    text.engram_hash = engram.NgramHashState(text.config, text.layout, token_map=range(text.config.vocab_size))


def _use_stand_in_kernels(model):
    """Replaces Muse Spark's kernels for the rest of the process, unless there is Metal to run them."""
    if not mx.metal.is_available():
        attention = next(layer for layer in model.modules() if hasattr(layer, "qkvg_proj"))
        vars(inspect.getmodule(attention)).update(STAND_INS)


REPAIRS = {
    "mlx_lm.muse_spark": _use_stand_in_kernels,
    "mlx_vlm.muse_spark": _use_stand_in_kernels,
    "mlx_lm.bitnet": _use_plain_linear_layers,
    "mlx_lm.phi3small": _mask_no_logits,
    "mlx_vlm.phi3small": _mask_no_logits,
    "mlx_vlm.deepseek_v41": _add_token_map,
}
