"""Gathers a model's conversations from the tags of its tips, each with its tenant and its pins."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from kvstore.engine.eviction_log import EvictionLog
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.records import PARENT_PREFIX_BYTES, PATH_SUFFIX_BYTES, label_of
from kvstore.matching.conversations import checkpoint_key_of, tag_of
from kvstore.matching.tree import Tree
from kvstore.retention import pin_names
from kvstore.retention.pins import Pins
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, InvalidInput

_REMEMBERED_MODELS = 8


class Tip(NamedTuple):
    """Describes the last block of one of a conversation's branches."""

    key: bytes
    root: bytes
    end: int
    created: int
    tag: pb.Tag
    checkpoint_key: bytes


class Owner(NamedTuple):
    """Says whose a chain is."""

    scope: bytes
    label: bytes
    """Its tenant's. It is empty in a chain from before 0.2.0."""


class HeldBy(NamedTuple):
    """Says how one pin holds a conversation."""

    name: bytes
    until: float
    tokens: int
    is_of_model: bool


@dataclass
class Conversation:
    """Describes one conversation, as `ls`, `evict`, `pin`, `save` and the dashboard all know it."""

    id: bytes
    owner: Owner
    tips: list[Tip] = field(default_factory=list)
    """The latest first."""
    last_use: int = 0
    pins: list[HeldBy] = field(default_factory=list)

    @property
    def latest_turn(self) -> list[Tip]:
        """Returns the tip of its latest request, and before that any predictions of the next."""
        first = self.tips[0].tag
        num_ahead = sum(1 for _ in itertools.takewhile(lambda tip: tip.tag.is_ahead, self.tips))
        turn = first.message, first.prompt_end
        return [tip for tip in self.tips[: num_ahead + 1] if (tip.tag.message, tip.tag.prompt_end) == turn]

    @property
    def version(self) -> int:
        """Returns a number that changes with its tokens."""
        return xxhash.xxh3_64_intdigest(b"".join([self.id, *(tip.key for tip in self.tips)]))


def tips_among(tree: Tree, paths: Mapping[bytes, bytes], keys: Iterable[bytes]) -> Iterator[bytes]:
    """Yields those of some blocks that none of the others goes on from. `paths` has each block's path, by its key.

    A path holds a block's parent and a fingerprint of its tokens, so hardly any record has to be read.
    """
    blocks = sorted((paths[key], key) for key in keys if key in paths)
    parents = {path[:PARENT_PREFIX_BYTES] for path, _ in blocks}

    def is_covered(index: int) -> bool:
        """Longer blocks with the same start come next in the order, but fingerprints may agree by chance."""
        stem, later = blocks[index][0][:-PATH_SUFFIX_BYTES], index + 1
        while later < len(blocks) and blocks[later][0].startswith(stem):
            short, long = tree.find(blocks[index][1]), tree.find(blocks[later][1])
            if short and long and long.tokens.startswith(short.tokens):
                return True
            later += 1
        return False

    for index, (_, key) in enumerate(blocks):
        if key[:PARENT_PREFIX_BYTES] not in parents and not is_covered(index):
            yield key


class Conversations:
    """Lists conversations. It reads each tip once, and gathers a model's again only when that has changed.

    `_lock` guards what it remembers, and is held while it asks the tiers.
    """

    def __init__(self, tiers: LocalTiers, usage_by_model: UsageByModel, pins: Pins, evictions: EvictionLog) -> None:
        self._tiers, self._usage_by_model, self._pins, self._evictions = tiers, usage_by_model, pins, evictions
        self._lock = threading.Lock()
        self._evictions_version = evictions.version
        self._tips: dict[bytes, Tip] = {}
        self._owners: dict[bytes, Owner] = {}
        self._gathered: dict[str, tuple[object, list[Conversation]]] = {}

    def of(self, model_id: str) -> list[Conversation]:
        """Returns a model's conversations, the latest used first. The caller must not change them."""
        with self._lock:
            if self._evictions_version != (version := self._evictions.version):
                # What was evicted may have been stored again since, under the same keys and another tag.
                self._evictions_version, self._tips, self._gathered = version, {}, {}
            state = [each.totals for each in self._usage_by_model.models() if each.id == model_id], self._pins.changes
            known_state, conversations = self._gathered.pop(model_id, (None, []))
            if known_state != state:
                conversations = self._gather(model_id)
            self._gathered = dict([*self._gathered.items(), (model_id, (state, conversations))][-_REMEMBERED_MODELS:])
            return conversations

    def named(self, model_id: str, listed_id: str) -> Conversation:
        """Returns the conversation of that id. Raises InvalidInput if the model has none."""
        for conversation in self.of(model_id):
            if conversation.id.hex() == listed_id.strip().lower():
                return conversation
        raise InvalidInput(f"that model has no conversation {listed_id[:80]!r}; `kvstore-cli ls MODEL` lists them")

    def _gather(self, model_id: str) -> list[Conversation]:
        tree, roots, paths = self._tiers.tree(), self._usage_by_model.roots(model_id), self._tiers.block_paths()
        self._tips = {key: tip for key, tip in self._tips.items() if key in paths}
        self._owners = {root: self._owners[root] for root in self._usage_by_model.roots() if root in self._owners}
        owners = {root: owner for root in roots if (owner := self._owner(tree, root))}
        by_id: dict[bytes, Conversation] = {}

        def tips_of(keys: Iterable[bytes]) -> list[Tip]:
            tips = (self._tip(tree, key) for key in tips_among(tree, paths, keys))
            return [tip for tip in tips if tip and tip.root in owners]

        def add(tip: Tip) -> None:
            conversation = by_id.setdefault(tip.tag.conversation, Conversation(tip.tag.conversation, owners[tip.root]))
            conversation.tips.append(tip)
            conversation.last_use = max(conversation.last_use, self._last_use(tip))

        for tip in tips_of(paths):
            add(tip)
        for name, pin in self._pins.items():
            for tip in tips_of(pin.sizes):
                is_of_model = pin_names.is_of_whole_model(name, model_id, owners[tip.root].scope)
                its_id = pin_names.conversation_of(name) or tip.tag.conversation
                if its_id not in by_id and not is_of_model:
                    add(tip)  # Longer prompts go on from it, as from a system prompt, and its pin must show.
                if its_id in by_id:
                    by_id[its_id].pins.append(HeldBy(name, pin.until, tip.end, is_of_model))
        for conversation in by_id.values():
            conversation.tips.sort(key=lambda tip: (tip.tag.branch, tip.created), reverse=True)
        return sorted(by_id.values(), key=lambda conversation: -conversation.last_use)

    def _last_use(self, tip: Tip) -> int:
        """A short chat's last block also serves any other that begins alike, so a request's checkpoint says more."""
        is_of_a_request = bool(tip.tag.message)
        return (self._tiers.last_use(tip.checkpoint_key) if is_of_a_request else 0) or self._tiers.last_use(tip.key)

    def _tip(self, tree: Tree, key: bytes) -> Tip | None:
        if key not in self._tips and (block := tree.find(key)):
            self._tips[key] = Tip(key, block.root, block.end, block.created, tag_of(block), checkpoint_key_of(block))
        return self._tips.get(key)

    def _owner(self, tree: Tree, root: bytes) -> Owner | None:
        if root not in self._owners and (record := tree.find(root)):
            with suppress(Damage):
                self._owners[root] = Owner(record.parent, label_of(record))
        return self._owners.get(root)
