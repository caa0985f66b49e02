"""The identity of a loaded model, kept up to date as the model changes."""

import functools
import hashlib
import logging
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore_client.engines import engine_of
from kvstore_client.identity import installed, names, packages
from kvstore_client.identity.digest import ModelDigest
from kvstore_client.identity.ids import IdInStore
from kvstore_client.identity.released import ReleasedDigest, released_id
from kvstore_client.models.step_rules import StepRule
from kvstore_client.ranks import Ranks
from kvstore_client.transport.link import Link

log = logging.getLogger("kvstore_client")

_DRAFT_ID_CHARS = 32
_PART_CHARS = 12


class _Former:
    """Holds the digest that release 0.2.0.dev0 gave a model as it is now. It is empty if those rows are retired."""

    def __init__(self, digest: ModelDigest) -> None:
        self._digest, self._reading, self.value = digest, digest.reading, ""
        if digest.step_rule == StepRule():
            try:
                self._released = ReleasedDigest(digest.model, self._reading.restless, self._reading.weights)
                self.value = self._released.value
            except Exception as error:  # That release would have raised too, and so stored nothing.
                log.debug("release 0.2.0.dev0 had no id for this model: %r", error)

    @functools.cached_property
    def is_sure(self) -> bool:
        """Returns True if the model is the one that its former digest stands for. A patched one had that digest too."""
        if not self.value:
            return False
        difference = installed.first_difference(self._digest.model, self._reading, self._released.counted)
        if difference:
            log.info("what release 0.2.0.dev0 stored is not used, since this is not as installed: %s", difference)
        return not difference and self._reading.changes() is None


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
        """Checks the model for changes, and brings `id` up to date."""

    def settle(self, link: Link) -> None:
        """Sets `id` to the one under which the daemon keeps the model."""

    @property
    def has_former_id(self) -> bool:
        """Returns True if `id` is that of release 0.2.0.dev0."""
        return False

    def other_ids(self) -> list[str]:
        """Returns the ids that the model may have had in another store."""
        return []


class ModelIdentity(Identity):
    """Identifies a loaded model, or this rank's shard of it, by its digest."""

    def __init__(self, model: Any, name: str | None, ranks: Ranks) -> None:
        self._digest = ModelDigest(model)
        super().__init__(self._digest.value)
        self.model, self.ranks = model, ranks
        self.name = self._of_this_rank(names.guess_name(model) if name is None else name)
        self.is_name_guessed = name is None
        self.engine = packages.release_of(engine_of(model))
        self._take_digest()

    def _take_digest(self) -> None:
        digest, former = self._digest, _Former(self._digest)
        own_id, former_id = digest.value, former.value and released_id(self.model, former.value)
        if self.ranks.size > 1:  # The other ranks cannot be asked later.
            own_id = self._of_all_ranks(own_id)
            former_id = self._of_all_ranks(former_id) if self.ranks.all(former.is_sure) else ""
        request = pb.IdentifyRequest(
            model=pb.Model(id=own_id),
            former_id=former_id,
            # The same weights on the other engine are another model, and not this one before an upgrade.
            weights=self._of_this_rank(f"{engine_of(self.model)} {digest.of_weights()}"),
            parts={
                name: hashlib.sha256(part.encode()).hexdigest()[:_PART_CHARS] for name, part in digest.parts.items()
            },
            libraries=packages.libraries_under(engine_of(self.model)),
        )
        self._in_store, self._former = IdInStore(request, lambda: former.is_sure), former
        self.id, self.step_rule, self._taken = own_id, digest.step_rule, digest.value

    def _of_all_ranks(self, digest: str) -> str:
        """A rank's rows depend on every other rank's weights too."""
        everyone = hashlib.sha256(self.ranks.gather(list(bytes.fromhex(digest))).tobytes()).hexdigest()
        return f"{everyone} rank {self.ranks.rank} of {self.ranks.size}"

    def refresh(self) -> None:
        if self._digest.current() == self._taken:
            return
        if self.ranks.size > 1:  # The other ranks may not be making this call, so they cannot be asked.
            raise InvalidInput("this sharded model has changed; call for_model again on every rank")
        self._take_digest()

    def settle(self, link: Link) -> None:
        in_store = self._in_store
        in_store.note_vocabulary(names.digest_of_tokenizer(self.tokenizer))
        in_store.settle(link)
        self.id = self._in_store.value

    @property
    def has_former_id(self) -> bool:
        return self.id != self._in_store.own_id

    def other_ids(self) -> list[str]:
        former_id = self._in_store.request.former_id
        return [self._in_store.own_id, *([former_id] if former_id and self._former.is_sure else [])]


class DraftIdentity:
    """Identifies a draft model, whose id is a part of a store's settings."""

    def __init__(self, model: Any) -> None:
        self._digest = ModelDigest(model)
        self._take_digest()

    def _take_digest(self) -> None:
        former, self._taken = _Former(self._digest), self._digest.value
        model = pb.Model(id=self._taken[:_DRAFT_ID_CHARS])
        request = pb.IdentifyRequest(model=model, former_id=former.value[:_DRAFT_ID_CHARS], is_draft=True)
        self._in_store = IdInStore(request, lambda: former.is_sure)

    @property
    def step_rule(self) -> StepRule:
        return self._digest.step_rule

    def refresh(self) -> None:
        """Checks the draft model for changes."""
        if self._digest.current() != self._taken:
            self._take_digest()

    def settle(self, link: Link, beside: Identity) -> None:
        """Asks for the draft's former id, if the model that it drafts for is kept under its own former id."""
        if beside.has_former_id:
            self._in_store.settle(link)

    def id_beside(self, identity: Identity) -> str:
        """Returns the id that the draft has in the settings of that model."""
        return self._in_store.value if identity.has_former_id else self._in_store.own_id
