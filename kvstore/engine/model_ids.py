"""What each model's id is made of, and which ids of the first release stand for which of today's."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import zstandard

from kvstore.v1 import kvstore_pb2 as pb

_MAX_MAKEUPS = 32
_MAX_LIBRARIES = 32
_NAMED_PARTS = 3
_NAME_CHARS = 200


class Makeup(NamedTuple):
    """Holds what a worker has said of its model's id."""

    weights: str
    vocabulary: str
    libraries: str
    packed_parts: bytes
    all_libraries: Sequence[str] = ()
    """Each `libraries` on which a model has had this id; the latest last."""

    @classmethod
    def of(cls, request: pb.IdentifyRequest) -> "Makeup":
        """Takes it from a request that has the parts."""
        packed = zstandard.compress(msgpack.packb(dict(sorted(request.parts.items()))))
        return cls(request.weights, request.vocabulary, request.libraries, packed)

    @property
    def parts(self) -> dict[str, str]:
        parts: dict[str, str] = msgpack.unpackb(zstandard.decompress(self.packed_parts))
        return parts


class Adoption(NamedTuple):
    """Says that the prompts under an id of the first release are a model's."""

    former_id: str
    is_in_use: bool
    """The model's new prompts go there too. Otherwise it had begun under its own id, and these are only read."""


def _changed(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Names what differs. A part that only one has is mostly there because of one that was edited."""
    names = sorted(name for name in old.keys() & new.keys() if old[name] != new[name]) or sorted(
        old.keys() ^ new.keys()
    )
    more = f" and {len(names) - _NAMED_PARTS} more" if len(names) > _NAMED_PARTS else ""
    return ", ".join(name[:_NAME_CHARS] for name in names[:_NAMED_PARTS]) + more


class ModelIds:
    """Keeps the makeup of the latest models, and the adoptions, both by `Model.id`. The registry saves it.

    `_lock` guards the tables, and no other is taken under it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._makeups: dict[str, Makeup] = {}
        """By the id that is in use; the latest last."""
        self._adoptions: dict[str, Adoption] = {}
        """By the model's own id."""
        self._twins: dict[str, str] = {}
        """By the id that is in use: the other id of a model that has prompts under both."""
        self.has_changed = False

    # ---- Ids of the first release ----

    def adoption(self, own_id: str) -> Adoption | None:
        """Returns the former id that a model has taken, if any."""
        return self._adoptions.get(own_id)

    def is_taken(self, former_id: str) -> bool:
        """Returns True if some model has taken a former id. That id tells fewer models apart, so only one may."""
        with self._lock:
            return any(each.former_id == former_id for each in self._adoptions.values())

    def adopt(self, own_id: str, adoption: Adoption) -> None:
        """Gives a former id to a model, unless either has been paired meanwhile."""
        with self._lock:
            if own_id not in self._adoptions and all(
                adoption.former_id != each for each, _ in self._adoptions.values()
            ):
                self._adoptions[own_id], self.has_changed = adoption, True

    def set_twin(self, used_id: str, other_id: str) -> None:
        """Notes that the model of one id has prompts under another too."""
        with self._lock:
            self._twins[used_id] = other_id

    def twins(self) -> dict[str, str]:
        """Returns the other id of each model that has two, by the one that is in use."""
        with self._lock:
            return dict(self._twins)

    def twin_of(self, model: pb.Model) -> pb.Model | None:
        """Returns a model under its other id, if it has prompts there."""
        other = self._twins.get(model.id)
        return pb.Model(id=other, salt=model.salt, settings=model.settings) if other else None

    # ---- Makeups ----

    def makeup(self, used_id: str) -> Makeup | None:
        """Returns what an id is made of, if a worker has said so lately."""
        return self._makeups.get(used_id)

    def note(self, used_id: str, makeup: Makeup, has_prompts: Callable[[str], bool]) -> None:
        """Records what an id is made of. When there are too many, one with nothing stored goes first."""
        with self._lock:
            old = self._makeups.pop(used_id, None)
            earlier = [each for each in (old or makeup).all_libraries if each != makeup.libraries]
            makeup = makeup._replace(
                vocabulary=makeup.vocabulary or (old or makeup).vocabulary,
                all_libraries=[*earlier, makeup.libraries][-_MAX_LIBRARIES:],
            )
            self._makeups[used_id] = makeup
            self.has_changed |= makeup != old
            others = list(self._makeups)[:-1]
        if len(others) >= _MAX_MAKEUPS:
            unneeded = next((each for each in others if not has_prompts(each)), others[0])
            with self._lock:
                self._makeups.pop(unneeded, None)

    def of_same_weights(self, used_id: str) -> list[tuple[str, Makeup]]:
        """Returns the other ids that have been seen with a model's weights, the latest first."""
        with self._lock:
            own, makeups = self._makeups.get(used_id), list(self._makeups.items())
        return [
            (other, each) for other, each in makeups[::-1] if own and each.weights == own.weights and other != used_id
        ]

    def before_upgrades(self, used_id: str) -> list[tuple[str, Makeup]]:
        """Returns those of `of_same_weights` that were last opened on libraries on which no model has had this id.

        Two ids on the same libraries are two models, such as one with its context extended and one without.
        """
        own = self.makeup(used_id)
        return [
            (other, each)
            for other, each in self.of_same_weights(used_id)
            if own and each.libraries not in own.all_libraries
        ]

    def difference(self, used_id: str, other_id: str) -> str:
        """Returns the names of the functions and other parts in which two models of the same weights differ."""
        own, other = self.makeup(used_id), self.makeup(other_id)
        return _changed(other.parts, own.parts) if own and other and own.weights == other.weights else ""

    # ---- Keeping it ----

    def dump(self) -> Any:
        """Returns the tables for msgpack, and counts them as saved."""
        with self._lock:
            self.has_changed = False
            return [list(self._makeups.items()), list(self._adoptions.items()), dict(self._twins)]

    def load(self, dumped: Any) -> None:
        """Takes in the tables of a store that has been opened."""
        makeups, adoptions, twins = dumped or ((), (), {})
        with self._lock:
            self.has_changed = bool(self._makeups or self._adoptions)
            self._makeups = {key: Makeup(*each) for key, each in makeups} | self._makeups
            self._adoptions |= {key: Adoption(*each) for key, each in adoptions}
            self._twins |= twins
