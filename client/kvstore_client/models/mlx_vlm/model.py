"""mlx-vlm's models, behind the runtime's interface."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx_vlm.apc_adapters import merge_cache_entries
from mlx_vlm.generate import ar
from mlx_vlm.vision_cache import processed_image_key

from kvstore_client.engines import new_cache
from kvstore_client.models.mlx_vlm.caches import as_batch_of_one, can_merge
from kvstore_client.models.mlx_vlm.prompts import PromptInputs, end_outside_images, splittable
from kvstore_client.models.protocol import Feed, OwnDecoding
from kvstore_client.tensors.layers import Cache, leaves
from kvstore_client.tokens import Tokens

# Some architectures keep the positions of the latest prompt on the model.
_POSITION_NAMES = ("_position_ids", "_rope_deltas")


@dataclass(frozen=True)
class Drafting:
    """Says how one of mlx-vlm's drafters is to generate a reply."""

    drafter: Any
    kind: str
    block_size: int | None
    sample: Any
    is_greedy: bool
    max_tokens: int
    batch_cache: Callable[[int], Cache]
    """Returns an empty cache for a prompt of some length, in the batch classes that a drafter's rounds work on."""


@dataclass(frozen=True)
class Inputs:
    """Holds what the processor made of a prompt, besides its tokens."""

    arrays: dict[str, Any] = field(default_factory=dict)
    has_ids: bool = True
    """Whether the prompt's ids stand for all of it."""
    drafting: Drafting | None = None
    diffusion: Callable[[Tokens], Iterator[list[int]]] | None = None


def _logits(output: Any) -> mx.array:
    logits: mx.array = getattr(output, "logits", output)
    return logits


class _Positions:
    """Gives one prompt the positions that a model keeps on itself, for the time of a step."""

    def __init__(self, module: Any) -> None:
        owners = (module, module.language_model)
        self._values = {
            (id(owner), name): (owner, None) for owner in owners for name in _POSITION_NAMES if hasattr(owner, name)
        }

    def __enter__(self) -> None:
        for (_, name), (owner, value) in self._values.items():
            setattr(owner, name, value)

    def __exit__(self, *_: object) -> None:
        for (key, name), (owner, _value) in self._values.items():
            self._values[key, name] = owner, getattr(owner, name)
            setattr(owner, name, None)


class _VlmFeed:
    """Takes a prompt's steps as one of mlx-vlm's prompt batches would, and its reply's as a generation batch would."""

    def __init__(self, model: "VlmModel", tokens: Tokens, ids: Tokens, inputs: Inputs) -> None:
        self._language_model, self._tokens, self._drafting = model.module.language_model, tokens, inputs.drafting
        self.positions = _Positions(model.module)
        with self.positions:
            self._batch = self._prompt_batch(model.embed(tokens, inputs.arrays))
        found = splittable(model.module, self._batch, tokens, ids) if inputs.has_ids else None
        if self._drafting and self._batch.prefill_step_size is None:
            found = None  # The drafter needs the hidden states of one step.
        self.ids: Tokens | None = found[0] if found else None
        self._splits_images = bool(found and found[1])
        self._inputs: PromptInputs = PromptInputs(self._batch)
        self.rope_deltas: mx.array | None = None
        self.may_batch = False
        """Not before the prompt's last token, which needs its embedding."""

    def _prompt_batch(self, inputs: dict[str, Any]) -> Any:
        tokens, drafting = self._tokens.tolist(), self._drafting
        embeddings, others = ar._merge_prefill_prompt_kwargs([inputs], [tokens])
        of_drafter = {}
        if drafting:
            of_drafter = {"draft_model": drafting.drafter, "draft_kind": drafting.kind}
            of_drafter |= {"draft_block_size": drafting.block_size, "greedy_sampling": drafting.is_greedy}
        max_tokens = drafting.max_tokens + 1 if drafting else 1  # The listener ends the reply.
        return ar.PromptProcessingBatch(
            self._language_model, [0], [tokens], [max_tokens], embeddings, others, warm_cache=[], **of_drafter
        )

    def begin(self, start: int) -> None:
        self._batch._speculative_prefill.chunks.clear()
        self.may_batch = False

    def step_end(self, start: int, end: int) -> int:
        last = len(self._tokens) - 1
        if start >= last:
            return start + 1  # A reply that is computed again takes the path that it took before.
        end = min(end, last)
        return end if self._splits_images or self.ids is None else end_outside_images(self.ids, end)

    def forward(self, tokens: mx.array, start: int, cache: Cache) -> mx.array:
        num_prompt = min(max(len(self._tokens) - start, 0), len(tokens))
        with self.positions:
            if num_prompt:
                logits = self._forward_prompt(tokens[:num_prompt], start, cache)
            for index in range(num_prompt, len(tokens)):
                deltas = {} if self.rope_deltas is None else {"rope_deltas": self.rope_deltas}
                token = tokens if len(tokens) == 1 else tokens[index : index + 1]
                logits = _logits(self._language_model(token[None], cache=cache, **deltas))
        return logits

    def _forward_prompt(self, tokens: mx.array, start: int, cache: Cache) -> mx.array:
        end, drafter_inputs = start + len(tokens), self._batch._speculative_prefill
        is_last = end == len(self._tokens)
        embeddings, inputs = self._inputs.between(start, None if is_last else end)
        if not is_last:
            inputs |= {"n_to_process": len(tokens), **drafter_inputs.kwargs}
        output = self._language_model(
            tokens[None], cache=cache, inputs_embeds=embeddings, **inputs | {"logits_to_keep": 1}
        )
        if is_last:
            self.rope_deltas = self._batch._capture_rope_deltas_from_prompt_kwargs(inputs, self._language_model, 1)
            self.may_batch = True
        else:
            drafter_inputs.append(output)
        return _logits(output)

    def own_decoding(self) -> OwnDecoding | None:
        return self._draft if self._drafting else None

    def _draft(self, cache: Cache) -> Iterator[list[int]]:
        """Has mlx-vlm take the prompt's last token, and then yields the tokens of each of its drafter's rounds."""
        assert self._drafting
        batch, start = self._batch, 0 if self.ids is None else len(self._tokens) - 1
        self._inputs.skip_to(batch, self._tokens, start)
        empty = self._drafting.batch_cache(len(self._tokens))
        batch.prompt_cache = as_batch_of_one(cache, empty, start) if start else empty
        del cache
        with self.positions:
            rounds = batch.generate(self._drafting.sample, lambda token: False, compute_logprobs=False)
        while len(rounds):
            with self.positions:
                responses = rounds.next()
            yield [each.token for each in responses if each.token is not None]


class _DiffusionFeed:
    """Leaves all of a request to mlx-vlm. A token's rows depend on later tokens, so nothing can be reused."""

    ids: Tokens | None = None
    may_batch = False

    def __init__(self, tokens: Tokens, inputs: Inputs) -> None:
        self._tokens, self._generate = tokens, inputs.diffusion

    def begin(self, start: int) -> None:
        pass

    def step_end(self, start: int, end: int) -> int:
        return end

    def forward(self, tokens: mx.array, start: int, cache: Cache) -> mx.array:
        raise NotImplementedError("a diffusion model takes no steps of ours")

    def own_decoding(self) -> OwnDecoding | None:
        generate = self._generate
        return generate and (lambda cache: generate(self._tokens))


class VlmModel:
    """Runs a model that mlx-vlm has loaded. A prompt's media are `Inputs`."""

    def __init__(
        self, module: Any, vision_cache: Any = None, has_drafter: bool = False, is_diffusion: bool = False
    ) -> None:
        self.module, self._vision_cache, self._is_diffusion = module, vision_cache, is_diffusion
        self.runs_alone = has_drafter or is_diffusion  # A drafter keeps a cache of its own, for one reply.

    def new_cache(self) -> Cache:
        return [] if self._is_diffusion else new_cache(self.module)

    def embed(self, tokens: Tokens, arrays: dict[str, Any]) -> dict[str, Any]:
        """Returns a prompt's embeddings and the language model's other inputs, lazily."""
        others = {name: value for name, value in arrays.items() if name not in ("pixel_values", "attention_mask")}
        pixels, cached = arrays.get("pixel_values"), {}
        if pixels is not None and self._vision_cache is not None:
            cached = {"vision_cache": self._vision_cache, "_image_key": processed_image_key(pixels, **others)}
        inputs = mx.array(tokens.tolist())[None]
        embedded = self.module.get_input_embeddings(
            inputs, pixels, mask=arrays.get("attention_mask"), **others, **cached
        )
        return others | {name: value for name, value in embedded.to_dict().items() if value is not None}

    def feed(self, tokens: Tokens, ids: Tokens, media: Inputs | None) -> Feed:
        inputs = media or Inputs()
        return _DiffusionFeed(tokens, inputs) if self._is_diffusion else _VlmFeed(self, tokens, ids, inputs)

    def can_merge(self, cache: Cache) -> bool:
        return all(map(can_merge, leaves(cache)))

    def merge(self, caches: Sequence[Cache], lengths: Sequence[int]) -> Cache:
        return [merge_cache_entries(list(layers), list(lengths)) for layers in zip(*caches, strict=True)]

    def forward_batch(self, feeds: Sequence[Any], tokens: mx.array, cache: Cache) -> mx.array:
        deltas = {}
        if feeds[0].rope_deltas is not None:
            deltas["rope_deltas"] = mx.concatenate([feed.rope_deltas for feed in feeds])
        with _Positions(self.module):
            return _logits(self.module.language_model(tokens[:, None], cache=cache, **deltas))
