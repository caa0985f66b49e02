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
    """Yields the tokens of each block, and then an end token. mlx-vlm gives a block as text, which is encoded again."""
    tokenizer = getattr(processor, "tokenizer", processor)
    settings = {"max_tokens": max_tokens, "temperature": options.temperature or 0.0, "seed": options.seed}
    settings |= {"top_p": options.top_p or 1.0, "top_k": options.top_k or 0, "manage_wired_limit": False}
    settings |= {"mm_token_type_ids": arrays.get("mm_token_type_ids"), **options.diffusion}
    inputs = mx.array(prompt.tolist())[None], arrays.get("pixel_values"), arrays.get("attention_mask")
    block = ""
    for result in stream_diffusion_generate_from_kwargs(module, processor, tokenizer, *inputs, set(), settings):
        if result.is_draft:
            continue
        block += result.text or ""
        if result.diffusion_block_complete or result.finish_reason:
            yield tokenizer.encode(block, add_special_tokens=False)
            block = ""
    yield [*tokenizer.encode(block, add_special_tokens=False), min(end_tokens)]
