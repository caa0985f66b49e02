"""The identity of a loaded model, kept up to date as the model changes."""

import hashlib
import logging
import threading
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import cache as lm

from kvstore.wire.errors import InvalidInput
from kvstore_client.engines import MLX_LM, engine_of
from kvstore_client.identity import code, names
from kvstore_client.identity.survey import Place, Survey
from kvstore_client.models.step_rules import StepRule, step_rule
from kvstore_client.ranks import Ranks
from kvstore_client.tensors.layers import leaves

log = logging.getLogger("kvstore_client")

REVISION = "revision=2"
"""Marks the models for which stores and buckets may hold padding from mlx-lm's batches, so that those rows miss."""
_STEPS_REVISION = "cold-run steps"
"""Marks the models whose rows depend on the prefill's steps, so that those from any other steps miss."""


def trace(model: Any, cache: list[Any], num_tokens: int) -> Any:
    """Runs the model's Python for one step. MLX computes nothing unless the logits are asked for."""
    return model(mx.zeros((1, num_tokens), mx.int32), cache=cache)


def _trace_a_turn(model: Any, prompt_tokens: int) -> None:
    if engine_of(model) != MLX_LM:
        return  # mlx-vlm's models would keep these tokens' positions for the next step.
    try:
        cache = lm.make_prompt_cache(model)
        trace(model, cache, prompt_tokens)
        trace(model, cache, 1)
    except Exception as error:  # Any module may be given, and not every one takes tokens and a cache.
        log.debug("could not trace the model: %r", error)


class ModelDigest:
    """Computes the digest of one model's weights, settings and code, and keeps it up to date. Threads may share it.

    Some models rewrite their own attributes as they run. What a first step sets up, such as a weight in
    another type, counts as it is after that step. What changes at every step, such as a counter, does not count.
    """

    def __init__(self, model: Any) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidInput(f"for_model takes a loaded MLX model, not a {type(model).__name__}; or use for_id")
        self._model = model
        self._lock = threading.Lock()
        self._read_model(None)

    def _read_model(self, earlier: Survey | None) -> None:
        model = self._model
        self._patches = code.patches({type(module) for module in model.modules()}, engine_of(model))
        _trace_a_turn(model, 2)
        first = Survey(model, self._patches, earlier=earlier)
        _trace_a_turn(model, 3)
        second = Survey(model, self._patches, earlier=first)
        self._restless: set[Place] = second.differences(first)
        self._survey = Survey(model, self._patches, self._restless, second) if self._restless else second
        self.value = self._survey.digest(code.version(engine_of(model)))
        self.step_rule = step_rule(model)
        if self.step_rule != StepRule():
            self.value = hashlib.sha256(f"{self.value} {_STEPS_REVISION}".encode()).hexdigest()

    def current(self) -> str:
        """Checks the model for changes, and returns its digest.

        Only arrays that have been replaced or written to are read again.
        """
        with self._lock:
            survey = Survey(self._model, self._patches, self._restless, self._survey)
            if survey.is_same_as(self._survey):
                self._survey = survey
            else:
                names = sorted({name for _, name in survey.differences(self._survey)})
                log.info("the model has changed: %s", ", ".join(names[:5]))
                self._read_model(survey)
            return self.value


def _batches_may_have_spoiled(model: Any) -> bool:
    """Whether the model has rings, or recurrent state alone."""
    if engine_of(model) != MLX_LM or not hasattr(model, "make_cache"):
        return False
    layers = list(leaves(model.make_cache()))
    has_rings = any(isinstance(layer, lm.RotatingKVCache) for layer in layers)
    return has_rings or all(isinstance(layer, lm.ArraysCache) for layer in layers)


class Identity:
    """Identifies a model by an id that the caller vouches for."""

    model: Any = None
    step_rule = StepRule()

    def __init__(self, model_id: str) -> None:
        self.id = self.name = model_id
        self.ranks = Ranks()
        self.is_name_guessed, self.engine, self.tokenizer = False, "", ""

    def note_tokenizer(self, tokenizer: Any) -> None:
        """Records where the tokenizer was loaded from.

        Its folder lets the store's owner read the prompts, and names a model that nobody has named.
        """
        self.tokenizer = names.folder_of(tokenizer) or self.tokenizer
        if self.is_name_guessed and self.tokenizer:
            self.name, self.is_name_guessed = self._of_this_rank(names.name_of_folder(self.tokenizer)), False

    def _of_this_rank(self, name: str) -> str:
        return f"{name} (rank {self.ranks.rank} of {self.ranks.size})" if self.ranks.size > 1 else name

    def refresh(self) -> None:
        """Brings `id` up to date."""


class ModelIdentity(Identity):
    """Identifies a loaded model, or this rank's shard of it, by its digest."""

    def __init__(self, model: Any, name: str | None, ranks: Ranks) -> None:
        self._digest = ModelDigest(model)
        self._first_digest = self._digest.value
        self._is_revised = _batches_may_have_spoiled(model)
        super().__init__(self._revised(self._digest.value))
        self.model, self.ranks, self.step_rule = model, ranks, self._digest.step_rule
        self.name = self._of_this_rank(names.guess_name(model) if name is None else name)
        self.is_name_guessed = name is None
        package, version, *edits = code.version(engine_of(model)).split()
        self.engine = f"{package} {version}{' (edited)' if edits else ''}"
        if ranks.size > 1:
            # A rank's rows depend on every other rank's weights too.
            everyone = hashlib.sha256(ranks.gather(list(bytes.fromhex(self.id))).tobytes()).hexdigest()
            self.id = f"{everyone} rank {ranks.rank} of {ranks.size}"

    def _revised(self, digest: str) -> str:
        return hashlib.sha256(f"{digest} {REVISION}".encode()).hexdigest() if self._is_revised else digest

    def refresh(self) -> None:
        digest, self.step_rule = self._digest.current(), self._digest.step_rule
        if self.ranks.size == 1:
            self.id = self._revised(digest)
        elif digest != self._first_digest:  # The other ranks may not be making this call, so they cannot be asked.
            raise InvalidInput("this sharded model has changed; call for_model again on every rank")
