"""Where a caller enters a model's code, and a trial run of it."""

import contextlib
import importlib
import logging
import random
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from kvstore_client.engines import MLX_LM, engine_of, new_cache
from kvstore_client.models.mlx_vlm.state import PromptState

log = logging.getLogger("kvstore_client")

_OF_A_MODEL = """
    layers make_cache embed_inputs language_model get_input_embeddings get_rope_index encode_image encode_images
    prepare_video_frame_pairs resolve_generation_inputs uses_prompt_cache_for_embeddings set_modality to_dict"""
_OF_A_CACHE = "state meta_state from_state trim to_quantized merge extend extract filter prepare finalize"
ENTRY_NAMES = frozenset([*_OF_A_MODEL.split(), *_OF_A_CACHE.split()])
"""The methods that the engines' loops and ours call, besides `__call__`."""

_ENTRY_FUNCTIONS = {
    "mlx_lm": {"models.cache": ["make_prompt_cache"]},
    "mlx_vlm": {
        "models.cache": ["make_prompt_cache"],
        # These decide which of the vision side's outputs each step gets.
        "generate.ar": [
            "_chunked_prefill_enabled",
            "_merge_prefill_prompt_kwargs",
            "_slice_sequence_aligned_prompt_kwarg",
        ],
    },
}


def entry_functions(model: Any) -> list[tuple[dict[str, Any], list[str]]]:
    """Returns the engine's functions that make a model's caches and inputs: the globals of each module, and names."""
    engine = engine_of(model)
    modules = _ENTRY_FUNCTIONS[engine].items()
    return [(vars(importlib.import_module(f"{engine}.{module}")), names) for module, names in modules]


class Draws(NamedTuple):
    """Says which generators of random numbers were used during a trial."""

    from_mlx: bool
    from_python: bool
    """Python's or NumPy's. Unlike MLX's they are not a thread's own, so another thread may have used them."""


def _state_of_pythons_generators() -> Any:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def _run(model: Any, lengths: tuple[int, ...]) -> None:
    cache, text_model = new_cache(model), model
    keeps_its_positions: Any = contextlib.nullcontext()
    if engine_of(model) != MLX_LM and hasattr(model, "language_model"):
        text_model, keeps_its_positions = model.language_model, PromptState(model, {})
    with keeps_its_positions:
        for length in lengths:
            text_model(mx.zeros((1, length), mx.int32), cache=cache)


def trace_a_turn(model: Any, prompt_tokens: int) -> Draws:
    """Runs the model's Python for a prompt and one step more. MLX computes nothing, since no logits are asked for."""
    key, others = mx.random.state[0], _state_of_pythons_generators()  # type: ignore[index]
    try:
        _run(model, (prompt_tokens, 1))
    except Exception as error:  # Any module may be given, and not every one takes tokens and a cache.
        log.debug("could not trace the model: %r", error)
    return Draws(mx.random.state[0] is not key, _state_of_pythons_generators() != others)  # type: ignore[index]
