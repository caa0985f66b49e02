"""The arguments of `stream_generate`, checked and turned into a prompt."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
import xxhash
from mlx_lm.generate import generation_stream

from kvstore.wire.errors import InvalidInput
from kvstore.wire.images import ends_inside_image
from kvstore_client.caching.planning import Prompt, opener_start
from kvstore_client.models.options import MAX_DRAFT_TOKENS
from kvstore_client.models.protocol import Sample
from kvstore_client.runtime.headers import headers_of, preamble_checkpoints
from kvstore_client.runtime.sampling import Processor
from kvstore_client.runtime.scheduler import DEFAULT_STEP_SIZE
from kvstore_client.tensors.arrays import as_matrix, raw_views
from kvstore_client.tensors.layers import Cache
from kvstore_client.tokenizing import Owner, encode_text
from kvstore_client.tokens import Image, Tokens, as_tokens, negative_id, with_images

Progress = Callable[[int, int], None]

_MAX_CHECKPOINTS = 256


@dataclass(frozen=True)
class Options:
    """Holds the options of mlx-lm's `stream_generate` that are not cache settings, and our own last three."""

    sampler: Sample | None = None
    logits_processors: Sequence[Processor] | None = None
    prefill_step_size: int = DEFAULT_STEP_SIZE
    num_draft_tokens: int = 2
    prompt_progress_callback: Progress | None = None
    prompt_cache: Cache | None = None
    input_embeddings: mx.array | None = None
    stream: Any = generation_stream
    images: Sequence[Image] | None = None
    checkpoints: Iterable[int] | None = None
    cache_write: bool = True

    def __post_init__(self) -> None:
        if self.prefill_step_size < 1 or not 0 <= self.num_draft_tokens <= MAX_DRAFT_TOKENS:
            raise InvalidInput(f"prefill_step_size must be 1 or more, and num_draft_tokens 0 to {MAX_DRAFT_TOKENS}")
        if self.prompt_cache and not all(layer.empty() for layer in self.prompt_cache):
            raise InvalidInput("give the whole prompt, and no prompt_cache or an empty one: the store fills it")


def encode(tokenizer: Any, prompt: Any, owner: Owner | None = None) -> Tokens:
    """Returns a prompt's tokens. As in mlx-lm, text gets special tokens unless it begins with them."""
    if isinstance(prompt, str) and tokenizer is not None:
        has_bos = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        return encode_text(tokenizer, prompt, not has_bos, owner)
    return as_tokens(prompt)


def ids_of_rows(embeddings: mx.array) -> Tokens:
    """Returns an id for each row of some embeddings, for a prompt of which nothing says which rows are text."""
    rows = as_matrix(raw_views([embeddings])[0], len(embeddings))
    return as_tokens([negative_id(xxhash.xxh3_64_digest(row.data)) for row in rows])


def _store_ids(tokens: Tokens, options: Options) -> Tokens:
    if options.images:
        return as_tokens(with_images(tokens, options.images))
    if options.input_embeddings is None or (tokens < 0).any():
        return tokens
    return ids_of_rows(options.input_embeddings)


def _named_checkpoints(given: Iterable[int] | None, ids: Tokens) -> list[int]:
    try:
        lengths = [*map(operator.index, itertools.islice(() if given is None else given, _MAX_CHECKPOINTS + 1))]
    except TypeError:
        raise InvalidInput("checkpoints must be a list of whole numbers, each a count of tokens") from None
    if len(lengths) > _MAX_CHECKPOINTS:
        raise InvalidInput(f"a prompt takes at most {_MAX_CHECKPOINTS} checkpoints")
    for length in lengths:
        if not 0 < length <= len(ids):
            raise InvalidInput(
                f"a checkpoint at {length} is outside the prompt, whose tokens count from 1 to {len(ids)}"
            )
        if ends_inside_image(ids, length):
            raise InvalidInput(f"a checkpoint at {length} is inside an image")
    return sorted(set(lengths))


def read_prompt(tokenizer: Any, given: Any, options: Options, salt: str) -> Prompt:
    """Returns the prompt for some text or tokens, with the images and checkpoints of the options."""
    tokens, embeddings = encode(tokenizer, given, Owner(salt, options.cache_write)), options.input_embeddings
    if embeddings is not None and not len(tokens):
        tokens = np.zeros(len(embeddings), tokens.dtype)
    if not len(tokens):
        raise InvalidInput("the prompt is empty")
    if embeddings is not None and len(embeddings) != len(tokens):
        raise InvalidInput(f"there are {len(embeddings)} input_embeddings for {len(tokens)} tokens")
    embed_from = None if embeddings is None else lambda start: embeddings[start:]
    ids = _store_ids(tokens, options)
    named = _named_checkpoints(options.checkpoints, ids)
    if named and not options.cache_write:
        raise InvalidInput("checkpoints are stored, which cache_write=False forbids")
    opener, tokens = opener_start(tokenizer, tokens), np.maximum(tokens, 0)
    return Prompt(
        tokens,
        ids,
        opener,
        media=embed_from,
        named_checkpoints=named,
        message_checkpoints=functools.partial(preamble_checkpoints, tokenizer, tokens),
        get_headers=functools.partial(headers_of, tokenizer),
    )


def check_vocabulary(model: Any, ids: Tokens) -> None:
    """Refuses tokens that the model does not have."""
    if not len(ids):
        raise InvalidInput("there are no tokens")
    if (ids < 0).any():
        raise InvalidInput("this takes text alone, and these tokens have a negative id")
    size = getattr(getattr(model, "args", None), "vocab_size", None)
    if size and ids.max() >= size:  # MLX does not check indices.
        raise InvalidInput(f"the token {ids.max()} is outside this model's vocabulary of {size}")
