"""Where the prompts of mlx-vlm's models can be cut into steps."""

import dataclasses
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm.generate import ar
from mlx_vlm.models.base import InputEmbeddingsFeatures

from kvstore.wire.images import ends_inside_image
from kvstore_client.models.mlx_vlm.media import as_one_piece, media_spans
from kvstore_client.models.step_rules import is_from
from kvstore_client.tokens import Tokens

_PACKED = "deepstack_visual_embeds"


def takes_text_in_chunks(model: Any) -> bool:
    """If not, a token's rows may depend on later tokens."""
    return bool(ar._chunked_prefill_enabled(model, prefill_kwargs={"has_image_tokens": False}))


def _has_packed_features(batch: Any) -> bool:
    """Qwen3-VL adds features of its images to some layers. They have a row for each image token, and no others."""
    keys = batch._prompt_length_aware_keys
    return _PACKED in batch._prompt_kwargs and _PACKED not in keys and "visual_pos_masks" in keys


def give_each_row_its_features(rows: list[dict[str, Any]]) -> bool:
    """mlx-vlm splits a batch's arrays by prompt, but gives each prompt all of a list. False if we cannot split one."""
    if len(rows) < 2:
        return True
    names = (each.name for each in dataclasses.fields(InputEmbeddingsFeatures))
    unsplit = [name for name in names if rows[0].get(name) is not None and not isinstance(rows[0][name], mx.array)]
    if not unsplit:
        return True
    if unsplit != [_PACKED] or rows[0].get("visual_pos_masks") is None:
        return False
    ends = np.cumsum([int(row["visual_pos_masks"].sum()) for row in rows]).tolist()
    if any(len(features) != ends[-1] for features in rows[0][_PACKED]):
        return False
    for row, start, end in zip(rows, [0, *ends], ends, strict=False):
        row[_PACKED] = [features[start:end] for features in row[_PACKED]]
    return True


def _has_inputs_of_unknown_extent(batch: Any) -> bool:
    """Whether the vision side has given the model something that we cannot cut to fit a step."""
    known = {*batch._prompt_length_aware_keys, "rope_deltas", *([_PACKED] if _has_packed_features(batch) else [])}
    return any(each.name in batch._prompt_kwargs.keys() - known for each in dataclasses.fields(InputEmbeddingsFeatures))


def splittable(model: Any, batch: Any, tokens: Tokens, ids: Tokens) -> tuple[Tokens, bool] | None:
    """Returns ids that let no hit end where the model cannot be stopped, and whether steps may end in images.

    Returns None if the prompt has to be computed in one piece, or has inputs that its ids do not stand for.
    """
    has_other_inputs = any(name in batch._prompt_kwargs for name in ("cross_attention_states", "encoder_outputs"))
    length = len(ids)
    if has_other_inputs or batch._inputs_embeds.shape[1] != length or length < 2:
        return None
    if getattr(model, "_image_cache", None) is not None:
        return None  # Molmo points with the hidden states of its image's tokens, which no cache holds.
    spans = media_spans(model.config, tokens)
    if spans and is_from(model, "mlx_vlm.models.hunyuan_vl"):  # Only a prompt's first step gets an image's positions.
        return (as_one_piece(ids, spans[-1][1]), False) if spans[-1][1] < length else None
    if ar._chunked_prefill_enabled(model, input_ids=batch._input_ids, prefill_kwargs=batch._prompt_kwargs):
        return as_one_piece(ids, spans[-1][1]) if spans and _has_inputs_of_unknown_extent(batch) else ids, True
    if not (spans and spans[-1][1] < length and takes_text_in_chunks(model)):
        return None
    # An image's tokens attend to each other. Only a model that names its spans does so after earlier steps too.
    return ids if batch._image_spans else as_one_piece(ids, spans[-1][1]), False


class PromptInputs:
    """Cuts the inputs that one of mlx-vlm's prompt batches holds for one prompt to fit any step."""

    def __init__(self, batch: Any) -> None:
        self._embeddings, self._inputs = batch._inputs_embeds, dict(batch._prompt_kwargs)
        self._per_token = batch._prompt_length_aware_keys
        self._is_visual = np.array(self._inputs["visual_pos_masks"])[0] if _has_packed_features(batch) else None

    def between(self, start: int, end: int | None) -> tuple[mx.array, dict[str, Any]]:
        """Returns the embeddings and the other inputs of these positions."""
        inputs = dict(self._inputs)
        for key in self._per_token:
            inputs[key] = ar._slice_sequence_aligned_prompt_kwarg(key, inputs[key], start=start, stop=end)
        if self._is_visual is not None:  # mlx-vlm's batch would start each step on the first image's rows.
            inputs[_PACKED] = [each[int(self._is_visual[:start].sum()) :] for each in inputs[_PACKED]]
        return self._embeddings[:, start:end], inputs

    def skip_to(self, batch: Any, tokens: Tokens, start: int) -> None:
        """Makes the batch go on from this position, as if it had taken the steps before it."""
        batch._input_ids = mx.array(tokens[start:].tolist())[None]
        batch._inputs_embeds, batch._prompt_kwargs = self.between(start, None)


def end_outside_images(ids: Tokens, end: int) -> int:
    """Returns this length, or the end of the image that it would end inside."""
    while ends_inside_image(ids, end):
        end += 1
    return end
