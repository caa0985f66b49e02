"""The ids by which the store knows a prompt with images, video or audio."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm import apc

from kvstore_client.tensors.arrays import digest_of
from kvstore_client.tokens import Image, Tokens, as_tokens, with_images

Span = tuple[int, int]

# These have an entry for each token, which follows from the tokens up to it.
_PER_TOKEN = frozenset({"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"})


def media_spans(config: Any, tokens: Tokens) -> list[Span]:
    """The runs of placeholders."""
    audio = (getattr(config, name, None) for name in ("audio_token_id", "audio_token_index"))
    placeholders = [*apc.multimodal_token_ids_from_config(config), *(each for each in audio if isinstance(each, int))]
    edges = np.flatnonzero(np.diff(np.isin(tokens, placeholders), prepend=False, append=False))
    return [(start, end) for start, end in edges.reshape(-1, 2).tolist()]


def as_one_piece(ids: Tokens, end: int, digest: bytes = b"piece") -> Tokens:
    """Makes the first tokens count as one image, so that a hit has either all of them or none."""
    return as_tokens(with_images(ids, [Image(digest, 0, end)]))


def digest_of_call(media_hash: int, options: Mapping[str, Any]) -> bytes:
    """mlx-vlm's hash has the pixels, and not what the processor says of them, such as each image's grid."""
    about_media = {
        name: value
        for name, value in options.items()
        if isinstance(value, mx.array | np.ndarray) or (isinstance(value, list | tuple) and "image" in name)
        if name not in {*_PER_TOKEN, "cached_image_features"}
    }
    return digest_of([media_hash, about_media])


def _by_image(name: str, inputs: Mapping[str, Any], count: int) -> list[Any]:
    """Each image's share of one input. Where that cannot be told, each gets all of it."""
    value, grids = inputs[name], inputs.get("image_grid_thw")
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        return [value] * count
    if name == "pixel_values" and grids is not None and len(grids) == count:  # The patches of all, end to end.
        ends = np.cumsum(np.prod(np.asarray(grids), axis=1)).tolist()
        if ends[-1] == len(value):
            return [value[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return [value[index] for index in range(count)] if len(value) == count else [digest_of(value)] * count


def ids_of_request(config: Any, inputs: Mapping[str, Any], num_images: int, has_other_media: bool) -> Tokens | None:
    """From what the processor made of a request. None if there is no telling which tokens its media stand for."""
    tokens = as_tokens(inputs["input_ids"])
    spans = media_spans(config, tokens)
    if not (num_images or has_other_media):
        return tokens
    if not spans:
        return None
    media = {name: value for name, value in inputs.items() if name not in _PER_TOKEN and value is not None}
    if has_other_media or len(spans) != num_images:
        # The text before the first still hits. No hit ends between two, since they share their inputs.
        images = [Image(digest_of(media), spans[0][0], spans[-1][1] - spans[0][0])]
    else:
        shares = {name: _by_image(name, media, num_images) for name in media}
        images = [
            Image(digest_of({name: each[index] for name, each in shares.items()}), start, end - start)
            for index, (start, end) in enumerate(spans)
        ]
    return as_tokens(with_images(tokens, images))
