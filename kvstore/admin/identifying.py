"""Identify: under which id this store keeps a model."""

import copy
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from kvstore.admin.names import ModelNames
from kvstore.engine.disk_thread import DiskThread, Job
from kvstore.engine.model_ids import Adoption, Makeup
from kvstore.engine.model_registry import ModelRegistry
from kvstore.engine.recency import Recency
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.layout import check_model
from kvstore.format.records import model_id
from kvstore.retention.quotas import Quotas
from kvstore.shared.tier import SharedTier
from kvstore.ssd.rebuild import batches
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput, Unavailable
from kvstore.wire.limits import MAX_TEXT_CHARS, MIB

_MAX_REQUEST_BYTES = MIB
_LISTING_SECONDS = 1.0
_LISTING_LASTS_SECONDS = 60.0
_RECORDS_PER_SLICE = 1000

_Request = TypeVar("_Request", pb.EvictRequest, pb.PinRequest)
_Response = TypeVar("_Response", pb.EvictResponse, pb.PinResponse)


def _listed(full_id: str) -> str:
    return model_id(pb.Model(id=full_id))


class _BucketModels:
    """Knows which models the bucket has, from a listing that it renews once a minute. `_lock` guards the thread."""

    def __init__(self, shared: SharedTier | None) -> None:
        self._shared, self._lock = shared, threading.Lock()
        self._ids: set[str] = set()
        self._listing: threading.Thread | None = None
        self._started_at = self._waits_until = 0.0

    def _list(self, shared: SharedTier) -> None:
        with suppress(Unavailable):
            self._ids = set(shared.model_ids())

    def __contains__(self, listed_id: str) -> bool:
        """Waits briefly for the first listing. After that it answers from the last, and so never waits."""
        if self._shared is None:
            return False
        with self._lock:
            is_due = time.monotonic() > self._started_at + _LISTING_LASTS_SECONDS
            if self._listing is None or (is_due and not self._listing.is_alive()):
                self._listing = threading.Thread(target=self._list, args=[self._shared], daemon=True)
                self._listing.start()
                self._started_at = time.monotonic()
                self._waits_until = self._waits_until or self._started_at + _LISTING_SECONDS
            listing = self._listing
        listing.join(max(self._waits_until - time.monotonic(), 0))
        return listed_id in self._ids


class Identifier:
    """Keeps a model under the id that the first release gave it, if the store has prompts there.

    Its pins, its quota and its names then stay as they are. The pairing is saved, and so outlasts the version of
    the engine that the former id was made of.
    """

    def __init__(
        self,
        *,
        registry: ModelRegistry,
        names: ModelNames,
        usage_by_model: UsageByModel,
        quotas: Quotas,
        tiers: LocalTiers,
        shared: SharedTier | None,
        recency: Recency,
        disk_thread: DiskThread,
    ) -> None:
        self._registry, self._ids, self._names = registry, registry.ids, names
        self._usage_by_model, self._quotas, self._tiers = usage_by_model, quotas, tiers
        self._recency, self._disk_thread = recency, disk_thread
        self._in_bucket = _BucketModels(shared)

    def _is_here(self, full_id: str) -> bool:
        return bool(self._usage_by_model.roots(_listed(full_id))) or _listed(full_id) in self._quotas.by_id

    def _is_anywhere(self, full_id: str) -> bool:
        return self._is_here(full_id) or _listed(full_id) in self._in_bucket

    def identify(self, request: pb.IdentifyRequest) -> pb.IdentifyResponse:
        """Returns the id to use for a model, and records what that is made of."""
        check_model(request.model)
        if request.ByteSize() > _MAX_REQUEST_BYTES or len(request.former_id) > MAX_TEXT_CHARS:
            raise InvalidInput(
                "a model's description may take at most 1 MiB, and its former id is an id like any other"
            )
        own_id, response = request.model.id, pb.IdentifyResponse()
        is_free = request.former_id and not (self._ids.adoption(own_id) or self._ids.is_taken(request.former_id))
        if is_free and (request.is_draft or self._is_anywhere(request.former_id)):
            if request.is_former_sure:
                self._ids.adopt(own_id, Adoption(request.former_id, is_in_use=not self._is_here(own_id)))
                self._disk_thread.submit_task(self._registry.save)
            response.has_former = not request.is_former_sure
        response.id = self._id_in_use(own_id)
        response.is_settled = response.id != own_id or self._is_here(own_id)
        if request.parts and not response.has_former:  # Otherwise the id may yet change.
            self._note_makeup(response.id, Makeup.of(request))
        return response

    def _id_in_use(self, own_id: str) -> str:
        if (adoption := self._ids.adoption(own_id)) is None:
            return own_id
        used, other = (adoption.former_id, own_id) if adoption.is_in_use else (own_id, adoption.former_id)
        if self._is_anywhere(other):
            self._ids.set_twin(used, other)
        return used

    def _note_makeup(self, used_id: str, makeup: Makeup) -> None:
        is_new = self._ids.makeup(used_id) is None
        self._ids.note(used_id, makeup, self._is_here)
        for outdated, _ in self._ids.before_upgrades(used_id) if is_new else ():
            self._disk_thread.submit_job(self._make_first_to_leave(outdated))

    def _make_first_to_leave(self, outdated_id: str) -> Job[None]:
        """Gives a model's records the lowest priority. A worker that still uses them raises it again."""
        tree = self._tiers.tree()
        for root in filter(None, map(tree.find, self._usage_by_model.roots(_listed(outdated_id)))):
            for batch in batches(tree.descendants(root), _RECORDS_PER_SLICE):
                self._recency.note_stale([record.key for record in batch])
                self._recency.save(now=True)
                yield

    def _for_twin(self, request: _Request) -> _Request | None:
        """Returns the same request for the other id of its model, if that has prompts under two."""
        twin = copy.deepcopy(request)
        if other := self._ids.twin_of(request.target.model):
            twin.target.model.CopyFrom(other)
            return twin
        named = twin.tenant if isinstance(twin, pb.EvictRequest) and twin.HasField("tenant") else twin.target
        if named.name and not request.target.prompt and (other_name := self._names.twin_named(named.name)):
            named.name = other_name
            return twin
        return None

    def under_each_id(self, verb: Callable[[_Request], _Response], request: _Request) -> _Response:
        """Evicts or pins under each id of a model, and returns the sums."""
        twin = self._for_twin(request)
        response = verb(request)
        if twin:
            more = verb(twin)
            for field, value in more.ListFields():
                if type(value) is int:
                    setattr(more, field.name, value + getattr(response, field.name))
            response.MergeFrom(more)
        return response
