"""Stored models and prompts as people see and name them."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import suppress

from kvstore.engine.tiers import LocalTiers
from kvstore.format.layout import check_model, check_tokens
from kvstore.format.records import Chain, Kind, Record, scope_key
from kvstore.matching.planner import chains_of
from kvstore.matching.tree import Tree
from kvstore.ram.tier import State
from kvstore.retention.pruning import prompt_of
from kvstore.ssd.index import Index, Totals
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, InvalidInput

_MAX_LISTED_PROMPTS = 1000
_PROMPT_ID_CHARS = 12


def chain_totals(tiers: LocalTiers) -> list[tuple[Chain, Totals]]:
    tree = tiers.tree()
    totals = (tiers.ssd.ask(Index.chains) if tiers.ssd else None) or {}
    for entry in tiers.ram.entries():
        record, chain = entry.record, totals.setdefault(entry.record.root, Totals())
        chain.used_at = max(chain.used_at, entry.used_at)
        if entry.state != State.WRITTEN:
            chain.records += 1
            chain.bytes += record.size
            chain.tokens += (record.end - record.start) * (record.kind == Kind.BLOCK)
    found = []
    for key, chain in totals.items():
        with suppress(Damage):
            if root := tree.find(key):
                found.append((Chain.of(root), chain))
    return found


def models(tiers: LocalTiers, unsaved_hits: Counter[bytes]) -> list[pb.StatsResponse.StoredModel]:
    rows: dict[str, pb.StatsResponse.StoredModel] = {}
    for chain, totals in sorted(chain_totals(tiers), key=lambda item: -item[1].used_at):
        first = pb.StatsResponse.StoredModel(id=chain.model_id, name=chain.name, last_used=totals.used_at / 1e9)
        row = rows.setdefault(chain.model_id, first)
        row.bytes += totals.bytes
        row.tokens += totals.tokens
        row.hits += totals.hits + unsaved_hits[chain.root.key]
    return list(rows.values())


def chains_named(tiers: LocalTiers, name: str) -> list[Chain]:
    """Every chain of the one model that has this name or id."""
    chains = [chain for chain, _ in chain_totals(tiers)]
    ids = {c.model_id for c in chains if c.model_id == name} or {c.model_id for c in chains if c.name == name}
    if not ids:
        raise InvalidInput(f"no stored model is called {name[:200]!r}; `kvstore-cli ls` lists them")
    if len(ids) > 1:
        raise InvalidInput(f"several models are called {name[:200]!r}; give an id: {', '.join(sorted(ids))}")
    return [chain for chain in chains if chain.model_id in ids]


def _tips(tree: Tree, chain: Chain) -> Iterator[Record]:
    """The last block of each prompt that no other continues."""
    parents: set[bytes] = set()
    for record in tree.descendants(chain.root):
        if record.kind == Kind.BLOCK:
            if record.key not in parents:
                yield record
            parents.discard(record.key)
            parents.add(record.parent)


def prompts(tiers: LocalTiers, name: str, pinned: Container[bytes]) -> pb.ListResponse:
    tree, response = tiers.tree(), pb.ListResponse()

    def rows() -> Iterator[pb.ListResponse.Prompt]:
        for chain in chains_named(tiers, name):
            for tip in _tips(tree, chain):
                response.total += 1
                entry = tiers.ram.entry(tip.key)
                stamp = tiers.ssd.ask(lambda index, key=tip.key: index.stamp(key)) if tiers.ssd else 0  # type: ignore[misc]
                yield pb.ListResponse.Prompt(
                    id=tip.key.hex()[:_PROMPT_ID_CHARS],
                    tokens=tip.end,
                    bytes=tip.end * chain.geometry.token_bytes[0],
                    last_used=max(entry.used_at if entry else 0, stamp or 0) / 1e9,
                    pinned=tip.key in pinned,
                    settings=chain.settings,
                )

    response.prompts.extend(heapq.nlargest(_MAX_LISTED_PROMPTS, rows(), key=lambda row: row.last_used))
    return response


class Selection:
    """What a target stands for: chains, and the tokens of one prompt in them or else all of them."""

    def __init__(self, tiers: LocalTiers, target: pb.Target) -> None:
        tree = tiers.tree()
        self.tokens = target.tokens
        self.model = target.model if target.HasField("model") else None
        if self.model is not None and not (target.name or target.prompt):
            check_model(self.model)
            check_tokens(self.tokens)
            self.chains = list(chains_of(tree, self.model))
            named = scope_key(self.model)
        elif target.name and self.model is None and not self.tokens:
            self.chains = chains_named(tiers, target.name)
            named = self.chains[0].model_id.encode()
            if target.prompt:
                self._narrow(tree, target.prompt)
                named = self.chains[0].root.parent
        else:
            raise InvalidInput("a target is a model, with or without tokens; or a name, with or without a prompt")
        self.pin_name = hashlib.sha256(named + self.tokens).digest()

    def _narrow(self, tree: Tree, prompt_id: str) -> None:
        for chain in self.chains:
            for tip in _tips(tree, chain):
                if tip.key.hex()[:_PROMPT_ID_CHARS] == prompt_id.lower() and (prompt := prompt_of(tree, tip)):
                    self.chains, self.tokens = [chain], prompt.tokens
                    return
        raise InvalidInput(f"that model has no prompt {prompt_id[:80]!r}; `kvstore-cli ls MODEL` lists them")
