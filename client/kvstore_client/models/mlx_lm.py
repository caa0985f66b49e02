"""mlx-lm's models, behind the runtime's interface and the server's."""

import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as lm
from mlx_lm.utils import does_model_support_input_embeddings

from kvstore.wire.errors import InvalidInput
from kvstore_client.codecs.classes import BatchableQuantizedKVCache
from kvstore_client.models.loaded import Encoded
from kvstore_client.models.options import Media
from kvstore_client.models.protocol import Feed
from kvstore_client.tensors.arrays import digest_of
from kvstore_client.tensors.layers import Cache, leaves
from kvstore_client.tokenizing import Owner, encode_text
from kvstore_client.tokens import Image, Tokens, as_tokens, with_images

Embed = Callable[[int], mx.array | None]
"""Returns a prompt's input embeddings from a position on, or None if its tokens will do from there."""


def make_batchable(cache: Iterable[Any], kv_bits: int | None = None, kv_group_size: int = 64) -> list[Any]:
    """Returns a restored or new prompt cache in a form that BatchGenerator accepts. Use it in place of the one given.

    With `kv_bits`, plain layers are quantized first, as mlx-lm would quantize them.
    """
    layers = []
    for layer in cache:
        if kv_bits and type(layer) is lm.KVCache:
            layer = layer.to_quantized(group_size=kv_group_size, bits=kv_bits)
        if type(layer) is lm.QuantizedKVCache:
            batchable = BatchableQuantizedKVCache()
            batchable.__dict__ = dict(vars(layer))
            layer = batchable
        elif type(layer) is lm.CacheList:
            layer = lm.CacheList(*make_batchable(layer.caches))
        if not hasattr(layer, "merge"):
            raise InvalidInput(f"mlx-lm cannot batch a {type(layer).__name__}")
        layers.append(layer)
    return layers


def _merges(layer: Any) -> bool:
    if isinstance(layer, lm.RotatingKVCache) and layer.keep:
        return False  # mlx-lm's batch would overwrite the rows that it keeps.
    if type(layer) is lm.ArraysCache and any(slot is None for slot in layer.cache):
        return False
    is_unused = getattr(layer, "keys", ...) is None
    return not is_unused and (hasattr(layer, "merge") or type(layer) is lm.QuantizedKVCache)


class _TokenFeed:
    def __init__(self, module: Any, ids: Tokens, embed: Embed | None) -> None:
        self._module, self._embed = module, embed
        self.ids: Tokens | None = ids
        self._embeddings: mx.array | None = None
        self._start = 0

    @property
    def may_batch(self) -> bool:
        return self._embeddings is None

    def begin(self, start: int) -> None:
        self._embeddings, self._start = self._embed(start) if self._embed else None, start
        if self._embeddings is not None and not does_model_support_input_embeddings(self._module):
            raise InvalidInput("this model does not take input_embeddings")

    def step_end(self, start: int, end: int) -> int:
        if self._embeddings is not None and start < self._start + len(self._embeddings):
            return min(end, self._start + len(self._embeddings))
        return end

    def forward(self, tokens: mx.array, start: int, cache: Cache) -> mx.array:
        extra, first = {}, start - self._start
        if self._embeddings is not None and first < len(self._embeddings):
            extra["input_embeddings"] = self._embeddings[None, first : first + len(tokens)]
        logits: mx.array = self._module(tokens[None], cache=cache, **extra)
        return logits

    def own_decoding(self) -> None:
        return None


class MlxLmModel:
    """Runs a model that mlx-lm has loaded. A prompt's media are an `Embed`."""

    runs_alone = False

    def __init__(self, module: Any) -> None:
        self.module = module

    def new_cache(self) -> Cache:
        return list(lm.make_prompt_cache(self.module))

    def feed(self, tokens: Tokens, ids: Tokens, media: Embed | None) -> Feed:
        return _TokenFeed(self.module, ids, media)

    def can_merge(self, cache: Cache) -> bool:
        return all(map(_merges, leaves(cache)))

    def merge(self, caches: Sequence[Cache], lengths: Sequence[int]) -> Cache:
        return [layers[0].merge(list(layers)) for layers in zip(*map(make_batchable, caches), strict=True)]

    def forward_batch(self, feeds: Sequence[Feed], tokens: mx.array, cache: Cache) -> mx.array:
        logits: mx.array = self.module(tokens[:, None], cache=cache)
        return logits


class MlxLmChatModel:
    """Renders and tokenizes prompts with one of mlx-lm's tokenizers; with a processor, their images too."""

    def __init__(self, tokenizer: Any, module: Any = None, processor: Any = None) -> None:
        self.tokenizer, self._module, self._processor = tokenizer, module, processor
        self.end_tokens = frozenset(tokenizer.eos_token_ids)
        self.takes_media = frozenset(["image"] if processor else [])
        if module is None:
            self.vocabulary_size = len(tokenizer.get_vocab())
        else:  # Nothing is computed.
            self.vocabulary_size = module(mx.zeros((1, 1), mx.int32), cache=lm.make_prompt_cache(module)).shape[-1]

    def chat_template(self, has_tools: bool) -> str | None:
        if not self.tokenizer.has_chat_template:
            return None
        if getattr(self.tokenizer, "_chat_template", None) is not None:
            return ""
        source: str = self.tokenizer.get_chat_template(tools=[{}] if has_tools else None)
        return source

    def apply_template(self, messages: list[dict[str, Any]], **arguments: Any) -> str:
        text: str = self.tokenizer.apply_chat_template(messages, **arguments | {"tokenize": False})
        return text

    def encode(
        self, text: str, media: Sequence[Media], options: dict[str, Any], is_chat: bool, owner: Owner | None = None
    ) -> Encoded:
        if not media:
            tokens = encode_text(self.tokenizer, text, not is_chat, owner)
            return Encoded(tokens, tokens)
        import PIL.Image

        pictures = [np.asarray(PIL.Image.open(io.BytesIO(each.data)).convert("RGB")) for each in media]
        text, pixels = self._processor(text, images=pictures)
        mx.eval(pixels)  # The model's thread could not.
        tokens = encode_text(self.tokenizer, text, False, owner)
        is_patch = tokens == self.tokenizer.convert_tokens_to_ids(self._processor.image_token)
        spans = np.flatnonzero(np.diff(is_patch, prepend=False, append=False)).reshape(-1, 2).tolist()
        if len(spans) != len(media):
            raise InvalidInput(f"the prompt has places for {len(spans)} images, and {len(media)} were given")
        # By what the processor made of each, so that another processor misses.
        images = [Image(digest_of(each), start, end - start) for each, (start, end) in zip(pixels, spans, strict=True)]

        def embed(start: int) -> mx.array | None:
            ahead = [each for image, each in zip(images, pixels, strict=True) if image.start >= start]
            if not ahead:
                return None
            embeddings: mx.array = self._module.embed_inputs(mx.array(tokens[start:].tolist()), pixel_values=ahead)
            mx.eval(embeddings)
            return embeddings

        return Encoded(tokens, as_tokens(with_images(tokens, images)), embed)
