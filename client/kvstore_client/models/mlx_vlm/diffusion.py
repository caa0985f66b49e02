"""Replies of mlx-vlm's diffusion models, which write a block of tokens at a time."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx_vlm.generate.diffusion import stream_diffusion_generate_from_kwargs

from kvstore_client.models.options import SamplingOptions
from kvstore_client.tokens import Tokens


def denoise(
    module: Any,
    processor: Any,
    arrays: dict[str, Any],
    options: SamplingOptions,
    max_tokens: int,
    end_tokens: frozenset[int],
    prompt: Tokens,
) -> Iterator[list[int]]:
    """Yields the tokens of each block, and then an end token, which a reply of `max_tokens` never reaches."""
    # A model with a canvas reports each token. The others report text, which without a tokenizer is their ids.
    has_canvas = getattr(module.config, "canvas_length", None) is not None
    tokenizer = getattr(processor, "tokenizer", processor) if has_canvas else None
    settings = {"max_tokens": max_tokens, "temperature": options.temperature or 0.0, "seed": options.seed}
    settings |= {"top_p": options.top_p or 1.0, "top_k": options.top_k or 0, "manage_wired_limit": False}
    settings |= {"mm_token_type_ids": arrays.get("mm_token_type_ids"), **options.diffusion}
    inputs = mx.array(prompt.tolist())[None], arrays.get("pixel_values"), arrays.get("attention_mask")
    block: list[int] = []
    for result in stream_diffusion_generate_from_kwargs(module, processor, tokenizer, *inputs, set(), settings):
        if result.is_draft:
            continue
        ends_block = result.diffusion_block_complete or result.finish_reason
        if not has_canvas:
            block += map(int, result.text.split())
        elif not ends_block:
            block.append(result.token)
        if ends_block:
            yield block
            block = []
    yield [*block, min(end_tokens)]
