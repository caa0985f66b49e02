"""Outdated: the prompts that a model had before an upgrade, and that are worth computing again."""

import heapq
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from kvstore.engine.model_ids import ModelIds
from kvstore.engine.tiers import LocalTiers
from kvstore.format.layout import check_model
from kvstore.format.records import Chain, Kind, Record
from kvstore.matching.planner import chains_of
from kvstore.matching.prompt import Prompt, prompt_of
from kvstore.matching.tree import Tree
from kvstore.retention.pins import MAX_SECONDS, Pins
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, InvalidInput
from kvstore.wire.limits import MAX_TOKENS, TOKEN_BYTES

_MOST_SYSTEM_PROMPTS = 32


def _before_images(tokens: bytes) -> bytes:
    """Returns the tokens up to the first image, whose pixels are not stored."""
    images = np.flatnonzero(np.frombuffer(tokens, "<i8") < 0)
    return tokens[: images[0] * TOKEN_BYTES] if len(images) else tokens


def _ends_a_system_prompt(record: Record) -> bool:
    with suppress(Damage):
        return record.kind == Kind.CHECKPOINT and record.checkpoint().role == pb.Checkpoint.BRANCH
    return False


class Outdated:
    """Finds what a model lacks of the pinned prompts and system prompts of its earlier ids, and moves the pins over."""

    def __init__(
        self, ids: ModelIds, tiers: LocalTiers, pins: Pins, pin: Callable[[pb.PinRequest], pb.PinResponse]
    ) -> None:
        self._ids, self._tiers, self._pins, self._pin = ids, tiers, pins, pin

    def _earlier_chains(self, tree: Tree, model: pb.Model) -> Iterator[Chain]:
        """Yields the chains of the same weights, tokenizer, salt and settings, from before an upgrade."""
        own = self._ids.makeup(model.id)
        for earlier_id, makeup in self._ids.before_upgrades(model.id):
            if own and own.vocabulary and makeup.vocabulary == own.vocabulary:
                chains = chains_of(tree, pb.Model(id=earlier_id, salt=model.salt))
                yield from (chain for chain in chains if chain.settings == model.settings)

    def prompts(self, model: pb.Model) -> pb.OutdatedResponse:
        """Returns the prompts to compute. Once the model has all the pinned ones, the pins move to those."""
        check_model(model)
        tree, response, room = self._tiers.tree(), pb.OutdatedResponse(), MAX_TOKENS * TOKEN_BYTES
        own = [chain for chain in chains_of(tree, model) if chain.settings == model.settings]

        def is_lacking(prompt: pb.OutdatedResponse.Prompt) -> bool:
            length = len(prompt.tokens) // TOKEN_BYTES
            return bool(length) and not any(Prompt(tree, each, prompt.tokens).longest(length, length) for each in own)

        for chain in self._earlier_chains(tree, model):
            pinned, system_prompts, latest_ends = self._sort(tree, chain)
            seconds_left = dict(self._pinned_prompts(tree, pinned))
            prompts = [pb.OutdatedResponse.Prompt(tokens=tokens, is_pinned=True) for tokens in seconds_left]
            if pinned and not any(map(is_lacking, prompts)):
                self._move_pins(model, pinned, seconds_left)
            others = itertools.chain(self._read(tree, system_prompts, False), self._read(tree, latest_ends, True))
            for prompt in filter(is_lacking, itertools.chain(prompts, others)):
                if len(prompt.tokens) <= room:
                    room -= len(prompt.tokens)
                    response.prompts.append(prompt)
        return response

    def _sort(self, tree: Tree, chain: Chain) -> tuple[list[Record], list[Record], list[Record]]:
        """Returns a chain's pinned records, its latest system prompts, and the latest end below each first block."""
        pinned, system_prompts, latest_ends = [], [], []
        for first in tree.children(chain.root.key):
            ends = []
            for record in tree.descendants(first) if first.is_anchor else [first]:
                pinned += [record] if record.key in self._pins else []
                system_prompts += [record] if _ends_a_system_prompt(record) else []
                ends += [record] if record.kind == Kind.CHECKPOINT else []
            latest_ends += self._latest(ends, 1)
        most = _MOST_SYSTEM_PROMPTS
        return pinned, self._latest(system_prompts, most), self._latest(latest_ends, most)

    def _latest(self, records: list[Record], count: int) -> list[Record]:
        return heapq.nlargest(count, records, key=lambda record: record.created)

    def _read(self, tree: Tree, ends: list[Record], is_conversation: bool) -> Iterator[pb.OutdatedResponse.Prompt]:
        for prompt in filter(None, (prompt_of(tree, end) for end in ends)):
            yield pb.OutdatedResponse.Prompt(tokens=_before_images(prompt.tokens), is_conversation=is_conversation)

    def _pinned_prompts(self, tree: Tree, pinned: list[Record]) -> Iterator[tuple[bytes, int]]:
        """Yields the tokens of each pinned checkpoint, or else of each last pinned block, with the seconds left."""
        parents = {record.parent for record in pinned if record.kind == Kind.BLOCK}
        ends = [record for record in pinned if record.kind == Kind.CHECKPOINT and record.size]
        ends = ends or [record for record in pinned if record.kind == Kind.BLOCK and record.key not in parents]
        for end in sorted(ends, key=lambda record: record.end):
            if prompt := prompt_of(tree, end):
                yield _before_images(prompt.tokens), int(self._pins.until(end.key) - time.time())

    def _move_pins(self, model: pb.Model, pinned: list[Record], seconds_left: dict[bytes, int]) -> None:
        self._pins.forget(record.key for record in pinned)  # First, since both may not fit.
        for tokens, seconds in seconds_left.items():
            if tokens and seconds > 0:
                with suppress(InvalidInput):
                    target = pb.Target(model=model, tokens=tokens)
                    self._pin(pb.PinRequest(target=target, seconds=min(seconds, MAX_SECONDS)))
        self._pins.save()
