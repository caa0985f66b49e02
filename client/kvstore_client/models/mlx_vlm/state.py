"""What some of mlx-vlm's models keep of the latest prompt on themselves, and which of them cannot share a step.

The sweep in tests/sweep fails for an architecture that keeps more, or that answers otherwise in a batch.
"""

from typing import Any

from kvstore_client.models.step_rules import is_from

_POSITIONS = ("_position_ids", "_rope_deltas")
# A batch has no form for these.
_OTHER_STATE = {
    "molmo_point": "_image_cache _token_bounds _generated_ids_list _last_predicted_patch_id",
    "unlimited_ocr": "_prompt_ids",
    "falcon_perception": """
        _rope_delta _pos_hw _full_attn_mask _pending_coord_xy _pending_size_hw _detections _current_det _orig_hw
        _segm_features _segm_features_computed _prefill_hidden_state _prefill_pixel_values _prefill_grid_hw
        _prefill_input_ids""",
}
# These raise in a batch of unequal lengths, or give its rows wrong positions or masks.
_WRONG_IN_A_BATCH = """
    afm7 bailing_moe_linear cohere_compass gpt_bigcode hunyuan_vl inkling jina_vlm limite longcat_flash_sparse"""
# Qwen 3.5 masks a batch's padding in an attention of its own, which it skips for quantized rows.
_WRONG_IN_A_QUANTIZED_BATCH = "qwen3_5"


def _is_one_of(module: Any, architecture: str) -> bool:
    return any(is_from(each, f"mlx_vlm.models.{architecture}") for each in (module, module.language_model))


def _other_names(module: Any) -> list[str]:
    return [name for family, names in _OTHER_STATE.items() if _is_one_of(module, family) for name in names.split()]


def is_wrong_in_a_batch(module: Any, is_quantized: bool = False) -> bool:
    """Returns whether the model's own code fails on a batch of its cache classes."""
    listed = _WRONG_IN_A_BATCH.split() + (_WRONG_IN_A_QUANTIZED_BATCH.split() if is_quantized else [])
    return any(_is_one_of(module, each) for each in listed)


def shares_steps(module: Any, is_quantized: bool) -> bool:
    """Returns whether the model gives each sequence of a batch the logits that it would get alone."""
    return not (_other_names(module) or is_wrong_in_a_batch(module, is_quantized))


def needs_an_image(module: Any) -> bool:
    """Returns True for Nemotron Parse, which refuses a prompt of text alone."""
    return any(_is_one_of(module, each) for each in ("nemotron_parse", "nemotron_parse_v3_5"))


def switches_weights(module: Any) -> bool:
    """Returns True for Phi-4-multimodal, which merges one adapter into its weights for audio and another for images."""
    return hasattr(module, "set_modality") and bool(getattr(module, "_base_weights", None))


def has_audio(arrays: dict[str, Any]) -> bool:
    """Returns whether a model that switches its weights would take these inputs for audio."""
    return bool(getattr(arrays.get("input_audio_embeds"), "size", 0))


def _blank(value: Any) -> Any:
    return type(value)() if type(value) in (list, dict, bool) else None


class PromptState:
    """Holds one prompt's values of those attributes, and puts them on the model for the time of a `with` block."""

    def __init__(self, module: Any, arrays: dict[str, Any]) -> None:
        self._module, self._modality = module, None
        owners = [module] if module.language_model is module else [module, module.language_model]
        names = [*_POSITIONS, *_other_names(module)]
        self._slots = [(owner, name) for owner in owners for name in names if hasattr(owner, name)]
        self._values: list[Any] = [_blank(getattr(owner, name)) for owner, name in self._slots]
        if switches_weights(module):
            # Left alone, text would get the weights of whichever request came before. It is loaded with the images'.
            has_image = arrays.get("pixel_values") is not None or not has_audio(arrays)
            self._modality = {"has_image": has_image, "has_audio": has_audio(arrays)}

    def set_rope_deltas(self, deltas: Any) -> None:
        """Says how far the positions are from the cache's offsets. Without it, some models count from 0 again."""
        pairs = zip(self._slots, self._values, strict=True)
        self._values = [deltas if name == "_rope_deltas" else value for (_, name), value in pairs]

    def __enter__(self) -> None:
        if self._modality:
            self._module.set_modality(**self._modality)
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        for index, (owner, name) in enumerate(self._slots):
            value, self._values[index] = self._values[index], getattr(owner, name)
            setattr(owner, name, value)
