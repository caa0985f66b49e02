"""Runs one prompt and its reply through one of mlx-vlm's models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx_vlm.generate import ar
from mlx_vlm.vision_cache import processed_image_key

from kvstore_client.models.mlx_vlm.caches import as_batch_of_one, drop_projections
from kvstore_client.models.mlx_vlm.media import as_one_piece, media_spans
from kvstore_client.models.mlx_vlm.prompts import PromptInputs, end_outside_images, splittable
from kvstore_client.models.mlx_vlm.state import PromptState, has_audio, switches_weights
from kvstore_client.models.protocol import OwnDecoding
from kvstore_client.models.step_rules import is_from
from kvstore_client.tensors.layers import Cache
from kvstore_client.tokens import Tokens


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
    may_be_remembered: bool = True
    """Whether the features of its images may stay in the vision cache."""
    drafting: Drafting | None = None
    diffusion: Callable[[Tokens], Iterator[list[int]]] | None = None


def logits_of(output: Any) -> mx.array:
    """Returns the logits of a language model's output, which some architectures do not wrap."""
    logits: mx.array = getattr(output, "logits", output)
    return logits


def _encoder_inputs(output: Any) -> dict[str, mx.array]:
    """Returns what a model with cross-attention needs again for each token of its reply."""
    for name in ("cross_attention_states", "encoder_outputs"):
        if (states := getattr(output, name, None)) is not None:
            return {name: states}
    return {}


def _embed(module: Any, tokens: Tokens, arrays: dict[str, Any], vision_cache: Any) -> dict[str, Any]:
    """Returns a prompt's embeddings and the language model's other inputs, lazily."""
    others = {name: value for name, value in arrays.items() if name not in ("pixel_values", "attention_mask")}
    pixels, cached = arrays.get("pixel_values"), {}
    if pixels is not None and vision_cache is not None:
        cached = {"vision_cache": vision_cache, "_image_key": processed_image_key(pixels, **others)}
    ids = mx.array(tokens.tolist())[None]
    mask = arrays.get("attention_mask") if arrays else mx.ones_like(ids)
    embedded = module.get_input_embeddings(ids, pixels, mask=mask, **others, **cached)
    inputs = others | {name: value for name, value in embedded.to_dict().items() if value is not None}
    # GLM-4V reads those that it keeps only in a prompt's first step, but takes them as an input in any.
    kept = getattr(module.language_model, "_position_ids", None)
    if getattr(kept, "shape", None) == (3, 1, len(tokens)):
        inputs.setdefault("position_ids", kept)
    return inputs


class VlmFeed:
    """Takes a prompt's steps as one of mlx-vlm's prompt batches would, and its reply's as a generation batch would."""

    def __init__(self, module: Any, tokens: Tokens, ids: Tokens, inputs: Inputs, vision_cache: Any) -> None:
        self._module, self._tokens, self._arrays, self._vision_cache = module, tokens, inputs.arrays, vision_cache
        self._drafting = inputs.drafting
        self._batch: Any = None
        """Holds the embeddings. None once the prompt's last token has been taken."""
        self._inputs: PromptInputs | None = None
        self.rope_deltas: mx.array | None = None
        self._of_encoder: dict[str, mx.array] = {}
        self._prepare()
        with self._state:
            found = splittable(module, self._batch, tokens, ids) if inputs.has_ids else None
        self.ids: Tokens | None = found[0] if found else None
        self._splits_images = bool(found and found[1])
        if self.ids is not None and switches_weights(module) and has_audio(self._arrays):
            # Even the text before the audio gets other rows than it would without.
            self.ids = as_one_piece(self.ids, media_spans(module.config, tokens)[-1][1])

    def _prepare(self) -> None:
        """Embeds the prompt, and has mlx-vlm work out which inputs go by token."""
        tokens, drafting = self._tokens.tolist(), self._drafting
        self._state = PromptState(self._module, self._arrays)
        with self._state:
            inputs = _embed(self._module, self._tokens, self._arrays, self._vision_cache)
        embeddings, others = ar._merge_prefill_prompt_kwargs([inputs], [tokens])
        of_drafter = {}
        if drafting:
            of_drafter = {"draft_model": drafting.drafter, "draft_kind": drafting.kind}
            of_drafter |= {"draft_block_size": drafting.block_size, "greedy_sampling": drafting.is_greedy}
        max_tokens = drafting.max_tokens + 1 if drafting else 1  # The listener ends the reply.
        self._batch = ar.PromptProcessingBatch(
            self._module.language_model, [0], [tokens], [max_tokens], embeddings, others, warm_cache=[], **of_drafter
        )
        self._inputs, self._has_begun = PromptInputs(self._batch), False

    @property
    def may_batch(self) -> bool:
        return self._batch is None  # The prompt's last token needs its embedding.

    def begin(self, start: int) -> None:
        if self._has_begun:
            self._prepare()
        self._has_begun = True
        if start:
            self._note_rope_deltas()

    def _note_rope_deltas(self) -> None:
        with self._state:
            inputs, language_model = self._batch._prompt_kwargs, self._module.language_model
            self.rope_deltas = self._batch._capture_rope_deltas_from_prompt_kwargs(inputs, language_model, 1)
        self._state.set_rope_deltas(self.rope_deltas)

    def step_end(self, start: int, end: int) -> int:
        last = len(self._tokens) - 1
        if start >= last:
            return start + 1  # A reply that is computed again takes the path that it took before.
        end = min(end, last)
        return end if self._splits_images or self.ids is None else end_outside_images(self.ids, end)

    def forward(self, tokens: mx.array, start: int, cache: Cache) -> mx.array:
        num_prompt = min(max(len(self._tokens) - start, 0), len(tokens))
        if num_prompt:
            logits = self._forward_prompt(tokens[:num_prompt], start, cache)
        elif self._batch is not None:  # A restart has resumed from within the reply.
            self._batch = self._inputs = None
        deltas = {} if self.rope_deltas is None else {"rope_deltas": self.rope_deltas}
        for index in range(num_prompt, len(tokens)):
            token = tokens if len(tokens) == 1 else tokens[index : index + 1]
            with self._state:
                logits = logits_of(self._module.language_model(token[None], cache=cache, **deltas, **self._of_encoder))
        return logits

    def _forward_prompt(self, tokens: mx.array, start: int, cache: Cache) -> mx.array:
        assert self._inputs
        end, for_drafter = start + len(tokens), self._batch._speculative_prefill
        is_last = end == len(self._tokens)
        embeddings, inputs = self._inputs.between(start, None if is_last else end)
        if not is_last:
            inputs |= {"n_to_process": len(tokens), **for_drafter.kwargs}
        with self._state:
            output = self._module.language_model(
                tokens[None], cache=cache, inputs_embeds=embeddings, **inputs | {"logits_to_keep": 1}
            )
        if is_from(self._module.language_model, "mlx_vlm.models.glm5_next"):
            drop_projections(cache)
        if is_last:
            self._note_rope_deltas()
            self._batch, self._inputs, self._of_encoder = None, None, _encoder_inputs(output)
        else:
            for_drafter.append(output)
        return logits_of(output)

    def own_decoding(self) -> OwnDecoding | None:
        return self._draft if self._drafting else None

    def _draft(self, cache: Cache) -> Iterator[list[int]]:
        """Has mlx-vlm take the prompt's last token, and then yields the tokens of each of its drafter's rounds."""
        rounds = self._start_rounds(cache)
        del cache
        while len(rounds):
            with self._state:
                responses = rounds.next()
            yield [each.token for each in responses if each.token is not None]

    def _start_rounds(self, cache: Cache) -> Any:
        assert self._drafting and self._inputs
        batch, drafting, start = self._batch, self._drafting, 0 if self.ids is None else len(self._tokens) - 1
        self._inputs.skip_to(batch, self._tokens, start)
        # Rounds begin only at the prompt's end, so after a restart the reply goes on without them.
        self._batch = self._inputs = self._drafting = None
        empty = drafting.batch_cache(len(self._tokens))
        batch.prompt_cache = as_batch_of_one(cache, empty, start) if start else empty
        cache.clear()  # A second reference to the rows would have the next step copy them.
        with self._state:
            return batch.generate(drafting.sample, lambda token: False, compute_logprobs=False)


class SteplessFeed:
    """Leaves all of a request to mlx-vlm. Under diffusion a row depends on later tokens, so nothing can be reused."""

    ids: Tokens | None = None
    may_batch = False

    def __init__(self, tokens: Tokens, inputs: Inputs) -> None:
        self._tokens, self._generate = tokens, inputs.diffusion

    def begin(self, start: int) -> None:
        pass

    def step_end(self, start: int, end: int) -> int:
        return end

    def forward(self, tokens: mx.array, start: int, cache: Cache) -> mx.array:
        raise NotImplementedError("this prompt takes no steps of ours")

    def own_decoding(self) -> OwnDecoding | None:
        generate = self._generate
        return generate and (lambda cache: generate(self._tokens))
