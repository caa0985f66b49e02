"""One model's view of the daemon."""

import dataclasses
import functools
import logging
import os
import time
from collections.abc import Generator
from typing import Any

from kvstore.format.layout import check_model
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput, Unavailable
from kvstore.wire.limits import GIB
from kvstore.wire.text import parse_duration
from kvstore_client.caching.lifecycle import CacheSpec
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.parking import run_blocking
from kvstore_client.caching.scope import Restored, Scope
from kvstore_client.caching.settings import SETTING_NAMES, Settings
from kvstore_client.engines import MLX_LM, engine_of
from kvstore_client.identity.models import DraftIdentity, Identity
from kvstore_client.models.step_rules import StepRule, step_rule
from kvstore_client.results import Evicted, Hit, Match, Reason, Saved
from kvstore_client.runtime import generate
from kvstore_client.runtime.options import Options, Progress, encode
from kvstore_client.tensors import files
from kvstore_client.tensors.layers import front_bytes, rewound
from kvstore_client.tensors.snapshot import Snapshot
from kvstore_client.tokens import Tokens, as_tokens
from kvstore_client.transport.link import Link
from kvstore_client.verifying import origin_of, verified_cache

log = logging.getLogger("kvstore_client")

_MAX_FRONT_BYTES = GIB
_CHANGED = "the model has changed since this store last saw it, so the cache may come from the earlier weights"


class ModelStore:
    """Saves and restores the prompt caches of one model, under one salt and one set of cache settings.

    Made by `Client.for_model` or `Client.for_id`. Only the caller's own mistakes raise.

    Each call first looks whether the model has changed, and goes on under its new identity if it has.
    """

    def __init__(
        self,
        link: Link,
        live: LiveCaches,
        identity: Identity,
        salt: str | None,
        settings: Settings,
        draft: DraftIdentity | None = None,
    ) -> None:
        self._link, self._live = link, live
        self.identity, self.salt, self.settings = identity, salt, settings
        self._draft = None if settings.draft_model is None else draft or DraftIdentity(settings.draft_model)
        check_model(self.scope.model)

    def with_salt(self, salt: str | None) -> "ModelStore":
        """Returns the same model's store for another tenant, without reading its weights again."""
        return ModelStore(self._link, self._live, self.identity, salt, self.settings, self._draft)

    def with_settings(self, **changes: Any) -> "ModelStore":
        """Returns the same model's store under other cache settings, without reading its weights again."""
        settings = dataclasses.replace(self.settings, **changes)
        draft = self._draft if settings.draft_model is self.settings.draft_model else None
        return ModelStore(self._link, self._live, self.identity, self.salt, settings, draft)

    @property
    def scope(self) -> Scope:
        """Returns the scope of the model as it was when last checked for changes."""
        identity, settings = self.identity, self.settings
        text = settings.text(self._draft.id_beside(identity) if self._draft else None)
        try:
            model = pb.Model(
                id=identity.id,
                salt=self.salt,
                settings=text,
                name=identity.name,
                is_name_guessed=identity.is_name_guessed,
                engine=identity.engine,
                tokenizer=identity.tokenizer,
            )
        except (TypeError, ValueError):
            raise InvalidInput("a model's id, name and salt must be valid text") from None
        return Scope(self._link, model, identity.ranks, settings.start if settings.kv_bits else 0)

    def settle(self) -> None:
        """Asks the daemon under which id it keeps the model, unless it has said so lately."""
        self.identity.settle(self._link)
        if self._draft:
            self._draft.settle(self._link, self.identity)

    def _refresh(self) -> None:
        self.identity.refresh()
        if self._draft:
            self._draft.refresh()

    def current_scope(self) -> Scope:
        """Checks the model and its draft model for changes, and returns their scope as it is now."""
        self._refresh()
        self.settle()
        return self.scope

    def _has_changed_since(self, scope: Scope) -> bool:
        self._refresh()
        return self.scope.key != scope.key

    def check(self, scope: Scope, cache: Any, length: int, in_prefill: bool = False) -> None:
        """Refuses a cache that contradicts the settings, or whose model has changed since `scope` was taken."""
        self._check_settings(cache, length, in_prefill)
        if self._has_changed_since(scope):
            raise InvalidInput(_CHANGED)

    def _check_settings(self, cache: Any, length: int, in_prefill: bool = False) -> None:
        if self.identity.model is not None and not hasattr(cache, "_fields"):
            self.settings.check(self.identity.model, list(cache), length, in_prefill)

    @property
    def step_rule(self) -> StepRule:
        """Returns the rule for whether this model's rows, or its draft model's, depend on a prefill's steps."""
        rules = [self.identity.step_rule, *([self._draft.step_rule] if self._draft else [])]
        thresholds = [rule.threshold for rule in rules if rule.threshold is not None]
        return StepRule(min(thresholds, default=None), rules[0].unstorable or rules[-1].unstorable)

    def doubt_about_steps(self, length: int) -> str | None:
        """Returns why a cache of this length cannot be shared if the caller takes the steps; None if it can."""
        rule = self.step_rule
        if rule.threshold is not None and length > rule.threshold:
            return (
                f"past {rule.threshold:,} tokens, this model's rows depend on the prefill's steps, "
                "so only stream_generate, prefill and serve can reuse them"
            )
        return rule.unstorable

    # ---- Reading ----

    def lookup(self, tokens: Any, *, like: Any = None) -> Match:
        """Returns how far the tokens match, and which lengths can be restored. Moves no rows."""
        ids, scope = as_tokens(tokens), self.current_scope()
        return scope.lookup(scope.query(ids, len(ids), like))

    def get(self, tokens: Any, *, allow_full: bool = False, length: int | None = None, like: Any = None) -> Hit:
        """Restores the longest prefix that every layer can serve; with `length`, exactly that many tokens or none."""
        started, ids, scope = time.perf_counter(), as_tokens(tokens), self.current_scope()

        def room_after(restored: int) -> int:
            return len(ids) - restored

        if doubt := self.doubt_about_steps(len(ids) - (not allow_full and length is None)):
            found = Restored(Reason(doubt, "other_settings"))
        elif allow_full or length is not None or like is not None:
            query = scope.query(ids, len(ids) if allow_full or length is not None else len(ids) - 1, like)
            if length is not None:
                if not 0 <= length <= query.max_length:
                    raise InvalidInput(f"cannot restore {length} tokens: there is room for {query.max_length}")
                query.min_length = query.max_length = length
            found = run_blocking(scope.restore(query, room_after, like))
        else:
            found = run_blocking(scope.restore_prompt(ids, room_after))
        where = found.tier.upper() if found.tier else None
        scope.report(len(ids), found.length, where, time.perf_counter() - started, found.reason, logging.DEBUG)
        return self._hit(found, ids)

    def _hit(self, found: Restored, ids: Tokens) -> Hit:
        """Returns the caller's hit. Rows that a prefill kept float past `quantized_kv_start` are quantized for it."""
        settings = self.settings
        if (
            found.length >= max(settings.start, 1)
            and isinstance(found.cache, list)
            and settings.will_quantize(found.cache)
        ):
            settings.quantize(found.cache)
        return Hit(found.cache, found.length, ids[found.length :].tolist(), found.tier, found.reason, found.matched)

    # ---- Writing ----

    def put(self, tokens: Any, cache: Any) -> Saved:
        """Stores a cache that holds exactly these tokens. Any worker's get sees it once this returns."""
        self.settle()
        ids, scope = as_tokens(tokens), self.scope
        if not len(ids):
            raise InvalidInput("there are no tokens to put")
        description = scope.describe(cache, len(ids))
        self._check_settings(cache, len(ids))
        if problem := _CHANGED if self._has_changed_since(scope) else self.doubt_about_steps(len(ids)):
            log.warning("this cache was not saved: %s", problem)
            return Saved(0, 0, problem)
        front = front_bytes(cache)
        if front <= _MAX_FRONT_BYTES:
            saved = scope.send(ids, Snapshot(description))
            if saved or not front:
                return saved
        # The fronts of rings go into one record, which may not fit. No model reads them, so do without.
        return scope.send(ids, Snapshot(scope.describe(rewound(cache, 0), len(ids))))

    def _target(self, tokens: Any) -> pb.Target:
        ids = b"" if tokens is None else as_tokens(tokens).tobytes()
        if tokens is not None and not ids:
            raise InvalidInput("the list of tokens is empty; give none at all to mean the whole model")
        self._link.saver.drain()
        return pb.Target(model=self.current_scope().model, tokens=ids)

    def evict(self, tokens: Any = None, *, shared: bool = False) -> Evicted:
        """Removes what only this prompt needs; without tokens, the whole model under this salt."""
        target = self._target(tokens)
        owner = target.model.id, target.model.salt
        self._live.forget(lambda each: (each.scope.model.id, each.scope.model.salt) == owner)
        try:
            done = self._link.evict(pb.EvictRequest(target=target, shared=shared))
        except Unavailable as error:
            return Evicted(0, 0, problem=str(error))
        return Evicted(done.records, done.bytes, done.shared_objects if done.HasField("shared_objects") else None)

    def pin(self, tokens: Any = None, *, expires: float | str = "1d") -> int:
        """Keeps what is stored of a prompt from eviction, for some seconds or "12h". Returns the bytes."""
        seconds = parse_duration(expires) if isinstance(expires, str) else expires
        if not 1 <= seconds < 2**62:
            raise InvalidInput(f"a pin lasts at least a second, and expires; {expires!r} will not do")
        return self._pin(tokens, int(seconds))

    def unpin(self, tokens: Any = None) -> int:
        """Releases the pins of a prompt; without tokens, those of the whole model. Returns the bytes."""
        return self._pin(tokens, 0)

    def _pin(self, tokens: Any, seconds: int) -> int:
        try:
            return self._link.pin(pb.PinRequest(target=self._target(tokens), seconds=seconds)).bytes
        except Unavailable:
            return 0

    # ---- Built on those ----

    def _model_to_run(self, given: Any) -> Any:
        model = self.identity.model if given is None else given
        if model is None or not (self.identity.model is None or model is self.identity.model):
            raise InvalidInput("a store runs the model of for_model; with for_id, pass it as model=")
        if engine_of(model) != MLX_LM:
            raise InvalidInput("this is one of mlx-vlm's models: use its own generate, with a StoreAPCManager")
        return model

    def cache_spec(self, model: Any) -> CacheSpec:
        """Returns how the runtime is to make, check and store this model's caches."""
        scope, new_cache = self.current_scope(), functools.partial(self.settings.new_cache, model)
        rule = self.step_rule if model is self.identity.model else step_rule(model)
        return CacheSpec(scope, self.settings, rule, new_cache, functools.partial(self.check, scope, in_prefill=True))

    def stream_generate(
        self, tokenizer: Any, prompt: Any, max_tokens: int = 256, **options: Any
    ) -> Generator[generate.Response, None, None]:
        """Resumes from the store, prefills the rest, yields the generated responses and saves the cache.

        It is called as mlx-lm's `stream_generate` is, less the model.
        """
        model = self._model_to_run(options.pop("model", None))
        self.identity.note_tokenizer(tokenizer)
        store = self.with_settings(**{name: options.pop(name) for name in SETTING_NAMES if name in options})
        rest = Options(**options)
        yield from generate.stream_generate(
            model, store.cache_spec(model), self._live, tokenizer, prompt, max_tokens, rest
        )

    def prefill(
        self,
        tokens: Any,
        *,
        prefill_step_size: int = Options.prefill_step_size,
        prompt_progress_callback: Progress | None = None,
        model: Any = None,
    ) -> Saved:
        """Computes what the store lacks of these tokens, and stores it as a put does."""
        options = Options(prefill_step_size=prefill_step_size, prompt_progress_callback=prompt_progress_callback)
        model = self._model_to_run(model)
        return generate.prefill(model, self.cache_spec(model), self._live, as_tokens(tokens), options)

    def import_file(
        self, path: str | os.PathLike[str], tokens: Any, tokenizer: Any = None, *, trust: bool = False
    ) -> Saved:
        """Stores a prompt-cache file. `tokens` may be the prompt's text, with a tokenizer.

        The store of `for_model` checks the file against its model, and needs `trust` for one that it cannot check.
        """
        file, scope = files.CacheFile(path), self.current_scope()
        ids = file.tokens_of(encode(tokenizer, tokens))
        if self.identity.model is None:
            return self.put(ids, file.cache(example=None))
        model, other_ids = self._model_to_run(None), self.identity.other_ids()
        return self.put(ids, verified_cache(file, ids, model, self.settings, scope, other_ids, trust))

    def export_file(self, path: str | os.PathLike[str], tokens: Any, metadata: dict[str, str] | None = None) -> Hit:
        """Writes the longest stored prefix as a prompt-cache file; nothing on a miss."""
        ids = as_tokens(tokens)
        scope = self.current_scope()
        query = scope.query(ids, len(ids))
        query.is_export = True
        hit = self._hit(run_blocking(scope.restore(query, lambda length: 0)), ids)
        if hit:
            files.write(path, ids[: hit.length], hit.cache, (metadata or {}) | origin_of(self.scope))
        return hit
