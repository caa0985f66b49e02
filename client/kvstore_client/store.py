"""One model's view of the daemon."""

import dataclasses
import logging
import os
from collections.abc import Generator
from typing import Any

import mlx.core as mx

from kvstore.errors import InvalidInput, Unavailable
from kvstore.layout import check_model
from kvstore.limits import GIB
from kvstore.text import parse_duration
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import files, generation, ranks, transfer
from kvstore_client.client import Client
from kvstore_client.codecs.builtin import STACKED
from kvstore_client.codecs.registry import BY_KIND
from kvstore_client.identity import Identity
from kvstore_client.layers import front_bytes, is_ring, leaves, rewound
from kvstore_client.results import Evicted, Hit, Match, Reason, Saved
from kvstore_client.settings import Settings
from kvstore_client.snapshot import Description, Snapshot
from kvstore_client.tokens import Tokens, as_tokens, ends_inside_image

log = logging.getLogger("kvstore_client")

_RESTORE_ATTEMPTS = 3
_MAX_FRONT_BYTES = GIB
_REWINDABLE_KINDS = ("KVCache", "QuantizedKVCache", "RotatingKVCache", "CacheList")


def _miss(ids: Tokens, reason: Reason, matched: int = 0) -> Hit:
    return Hit(None, 0, ids.tolist(), None, reason, matched)


class ModelStore:
    """Made by `Client.for_model` or `Client.for_id`. Only the caller's own mistakes raise."""

    def __init__(self, client: Client, identity: Identity, salt: str | None, settings: Settings) -> None:
        self.client, self.identity, self.salt, self.settings = client, identity, salt, settings
        try:
            self._model = pb.Model(id=identity.id, salt=salt, settings=settings.text, name=identity.name)
        except (TypeError, ValueError):
            raise InvalidInput("a model's id, name and salt must be valid text") from None
        check_model(self._model)

    def with_salt(self, salt: str | None) -> "ModelStore":
        """The same model for another tenant, without reading its weights again."""
        return ModelStore(self.client, self.identity, salt, self.settings)

    def with_settings(self, **changes: Any) -> "ModelStore":
        """The same model under other cache settings, without reading its weights again."""
        current = {name: getattr(self.settings, name) for name in changes}
        if all(v is current[k] or (k != "draft_model" and v == current[k]) for k, v in changes.items()):
            return self
        return ModelStore(self.client, self.identity, self.salt, dataclasses.replace(self.settings, **changes))

    # ---- Reading ----

    def _query(self, ids: Tokens, max_length: int, like: Any) -> pb.Query:
        query = pb.Query(model=self._model, tokens=ids.tobytes(), max_length=max(max_length, 0))
        if like is None:
            query.kinds.extend(BY_KIND)
        elif STACKED.serves(like):
            query.layout.CopyFrom(Description(like, 0).layout)
            query.max_length = min(query.max_length, like.k.shape[2])
        else:
            raise InvalidInput(f"like= takes a NamedTuple of k and v, not a {type(like).__name__}")
        return query

    def lookup(self, tokens: Any, *, like: Any = None) -> Match:
        """How far the tokens match, and which lengths can be restored. Moves no rows."""
        ids = as_tokens(tokens)
        return self._lookup(self._query(ids, len(ids), like))

    def _lookup(self, query: pb.Query) -> Match:
        try:
            found = self.client.connection.call("Lookup", query)
        except Unavailable as error:
            return Match(0, (), Reason(str(error), "daemon_away"))
        return Match(found.matched, tuple(range(r.start, r.end) for r in found.lengths), Reason.of(found.reason))

    def get(self, tokens: Any, *, allow_full: bool = False, length: int | None = None, like: Any = None) -> Hit:
        """The longest prefix that every layer can serve; or exactly `length` tokens, or a miss."""
        ids = as_tokens(tokens)
        query = self._query(ids, len(ids) - (not allow_full and length is None), like)
        if length is not None:
            if not 0 <= length <= query.max_length:
                raise InvalidInput(f"cannot restore {length} tokens: there is room for {query.max_length}")
            query.min_length = query.max_length = length
        hit = self._restore(ids, query, like) if self.identity.group is None else self._agree(ids, query, like)
        lacks_window = hit.reason.kind == "no_checkpoint" and hit.matched == len(ids)
        if lacks_window and not allow_full and length is None and self.identity.group is None:
            hit = self._all_but_the_last(ids) or hit
        if hit.reason.is_miss:
            self.client.misses[hit.reason.kind] += 1
        level = logging.INFO if hit.reason.is_miss else logging.DEBUG
        log.log(level, "restored %d of %d tokens: %s", hit.length, len(ids), hit.reason)
        return hit

    def _all_but_the_last(self, ids: Tokens) -> Hit | None:
        """A window that ends at the last token also holds all the rows that this token attends to."""
        length = len(ids) - 1
        query = pb.Query(model=self._model, tokens=ids.tobytes(), min_length=len(ids), kinds=_REWINDABLE_KINDS)
        quantized_here = self.settings.kv_bits and len(ids) == self.settings.start
        if not length or quantized_here or ends_inside_image(ids, length) or not self._lookup(query).lengths:
            return None
        whole = self._restore(ids, query, None)
        if not whole:
            return None
        cache = rewound(whole.cache, 1)
        mx.eval([(ring.keys, ring.values) for ring in leaves(cache) if is_ring(ring)])
        reason = Reason(f"restored all {length} tokens that were asked for", "hit")
        return Hit(cache, length, ids[length:].tolist(), whole.tier, reason, whole.matched)

    def _restore(self, ids: Tokens, query: pb.Query, like: Any) -> Hit:
        damage = None
        for _ in range(_RESTORE_ATTEMPTS):
            try:
                plan, cache, tier = transfer.restore(self.client, query, len(ids), like)
            except Unavailable as error:
                self.client.unreported_misses += 1
                return _miss(ids, Reason(str(error), "daemon_away"))
            except transfer.Unusable as error:
                damage, query.max_length = Reason(str(error), "damaged"), max(error.length - 1, 0)
                continue
            name = pb.Tier.Name(tier).lower() if plan.length else None
            return Hit(
                cache,
                plan.length,
                ids[plan.length :].tolist(),
                name,
                damage or Reason.of(plan.reason),
                plan.matched,
            )
        assert damage
        return _miss(ids, damage)

    def _agree(self, ids: Tokens, query: pb.Query, like: Any) -> Hit:
        """Every rank restores one length, or none does."""
        group, match = self.identity.group, self._lookup(query)
        length, matched = ranks.common_length(group, match)
        reason = match.reason
        if length < match.longest:
            reason = Reason(f"matched to token {matched}, but the ranks share only {length}", "no_checkpoint")
        if not length:
            return _miss(ids, reason, matched)
        query.min_length = query.max_length = length
        hit = self._restore(ids, query, like)
        if ranks.gather(group, [hit.length]).min() < length:
            return _miss(ids, Reason("a rank lost its shard during the restore", "damaged"), matched)
        return dataclasses.replace(hit, reason=reason, matched=matched)

    # ---- Writing ----

    def _describe(self, ids: Tokens, cache: Any) -> Description:
        if not len(ids):
            raise InvalidInput("there are no tokens to put")
        description = Description(cache, len(ids))
        if self.identity.model is not None:
            self.settings.check(self.identity.model, cache, description.layout, len(ids))
        return description

    def _send(self, ids: Tokens, snapshot: Snapshot) -> Saved:
        try:
            result = transfer.save(self.client, self._model, ids.tobytes(), snapshot)
        except Unavailable as error:
            return Saved(0, 0, str(error))
        if result.problem:
            log.info("stored %d of %d tokens: %s", result.length, len(ids), result.problem)
        return Saved(result.length, result.sent_bytes, result.problem or None)

    def put(self, tokens: Any, cache: Any) -> Saved:
        """Stores a cache that holds exactly these tokens. Any worker's get sees it once this returns."""
        ids = as_tokens(tokens)
        description = self._describe(ids, cache)
        front = front_bytes(cache) if isinstance(cache, list | tuple) else 0
        if front <= _MAX_FRONT_BYTES:
            saved = self._send(ids, Snapshot(description))
            if saved or not front:
                return saved
        # The fronts of rings go into one record, which may not fit. No model reads them, so do without.
        return self._send(ids, Snapshot(self._describe(ids, rewound(cache, 0))))

    def put_behind(self, ids: Tokens, cache: Any, role: Any) -> None:
        """Takes a snapshot now and sends it on another thread."""
        snapshot = Snapshot(self._describe(ids, rewound(cache, 0)))
        snapshot.checkpoint.role = role
        self.client.saver.submit(lambda: self._send(ids, snapshot), snapshot.held_bytes)

    def _target(self, tokens: Any) -> pb.Target:
        ids = b"" if tokens is None else as_tokens(tokens).tobytes()
        if tokens is not None and not ids:
            raise InvalidInput("the list of tokens is empty; give none at all to mean the whole model")
        self.client.saver.drain()
        return pb.Target(model=self._model, tokens=ids)

    def evict(self, tokens: Any = None, *, shared: bool = False) -> Evicted:
        """Removes what only this prompt needs; without tokens, the whole model under this salt."""
        request = pb.EvictRequest(target=self._target(tokens), shared=shared)
        try:
            done = self.client.connection.call_patiently("Evict", request)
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
        return self._pin(tokens, 0)

    def _pin(self, tokens: Any, seconds: int) -> int:
        try:
            request = pb.PinRequest(target=self._target(tokens), seconds=seconds)
            return int(self.client.connection.call_patiently("Pin", request).bytes)
        except Unavailable:
            return 0

    # ---- Built on those ----

    def stream_generate(
        self, tokenizer: Any, prompt: Any, max_tokens: int = 256, **options: Any
    ) -> Generator[generation.Response, None, None]:
        """mlx-lm's `stream_generate`, less the model: restores, prefills the rest, generates and saves."""
        return generation.stream_generate(self, tokenizer, prompt, max_tokens, options)

    def import_file(self, path: str | os.PathLike[str], tokens: Any, tokenizer: Any = None) -> Saved:
        """Stores one of mlx-lm's prompt-cache files. `tokens` may be the prompt's text, with a tokenizer."""
        ids = generation.encode(tokenizer, tokens)
        return self.put(ids, files.read(path, ids))

    def export_file(self, path: str | os.PathLike[str], tokens: Any, metadata: dict[str, str] | None = None) -> Hit:
        """Writes the longest stored prefix as a prompt-cache file; nothing on a miss."""
        ids = as_tokens(tokens)
        hit = self.get(ids, allow_full=True)
        if hit:
            files.write(path, ids[: hit.length], hit.cache, metadata or {})
        return hit
