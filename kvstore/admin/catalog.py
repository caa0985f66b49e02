"""Stored models and prompts as people see and name them."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator
from contextlib import suppress

from kvstore.engine.parts import Parts
from kvstore.format.layout import check_model, check_tokens
from kvstore.format.records import ID_BYTES, Chain, Kind, Record, model_id, scope_key
from kvstore.matching.planner import chains_of
from kvstore.matching.prompt import prompt_of
from kvstore.matching.tree import Tree
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, InvalidInput

_MAX_LISTED_PROMPTS = 1000


def chains_at(tree: Tree, roots: Iterable[bytes]) -> Iterator[Chain]:
    """One at a time, since a layout can be large."""
    for key in roots:
        with suppress(Damage):
            if root := tree.find(key):
                yield Chain.of(root)


def model_named(parts: Parts, name: str) -> str:
    """The id of the one model that has this name or id."""
    ids = [name] if parts.ledger.roots(name) else parts.ledger.ids_named(name)
    if not ids:
        raise InvalidInput(f"no stored model is called {name[:200]!r}; `kvstore-cli ls` lists them")
    if len(ids) > 1:
        raise InvalidInput(f"several models are called {name[:200]!r}; give an id: {', '.join(ids)}")
    return ids[0]


def _tips(tree: Tree, chain: Chain) -> Iterator[Record]:
    """The last block of each prompt that no other continues."""
    parents: set[bytes] = set()
    for record in tree.descendants(chain.root):
        if record.kind == Kind.BLOCK:
            if record.key not in parents:
                yield record
            parents.discard(record.key)
            parents.add(record.parent)


def prompts(parts: Parts, name: str) -> pb.ListResponse:
    tiers, tree, response = parts.tiers, parts.tiers.tree(), pb.ListResponse()

    def rows() -> Iterator[pb.ListResponse.Prompt]:
        for chain in chains_at(tree, parts.ledger.roots(model_named(parts, name))):
            for tip in _tips(tree, chain):
                response.total += 1
                entry, ssd = tiers.ram.entry(tip.key), tiers.ssd
                stamp = max(entry.used_at if entry else 0, ssd.last_use(tip.key).stamp if ssd else 0)
                yield pb.ListResponse.Prompt(
                    id=tip.key[:ID_BYTES].hex(),
                    tokens=tip.end,
                    bytes=tip.end * chain.geometry.token_bytes[0],
                    last_used=parts.clock.unix_seconds(stamp),
                    pinned=tip.key in parts.pins,
                    settings=chain.settings,
                )

    response.prompts.extend(heapq.nlargest(_MAX_LISTED_PROMPTS, rows(), key=lambda row: row.last_used))
    return response


class Selection:
    """What a target stands for: chains, and the tokens of one prompt in them or else all of them."""

    roots: list[bytes]
    scope: bytes | None
    """None: the model under every salt."""

    def __init__(self, parts: Parts, target: pb.Target) -> None:
        self._parts, self.tokens = parts, target.tokens
        self.model = target.model if target.HasField("model") else None
        if self.model is not None and not (target.name or target.prompt):
            check_model(self.model)
            check_tokens(self.tokens)
            self.model_id, self.scope = model_id(self.model), scope_key(self.model)
            self.roots = [chain.root.key for chain in chains_of(parts.tiers.tree(), self.model)]
        elif target.name and self.model is None and not self.tokens:
            self.model_id, self.scope = model_named(parts, target.name), None
            if target.prompt:
                self._narrow(target.prompt)
            else:
                self.roots = parts.ledger.roots(self.model_id)
        else:
            raise InvalidInput("a target is a model, with or without tokens; or a name, with or without a prompt")
        self.pin_name = hashlib.sha256((self.scope or self.model_id.encode()) + self.tokens).digest()

    def chains(self) -> Iterator[Chain]:
        return chains_at(self._parts.tiers.tree(), self.roots)

    def _narrow(self, prompt_id: str) -> None:
        tiers, prompt = self._parts.tiers, None
        with suppress(ValueError, Damage):
            listed_id = bytes.fromhex(prompt_id)
            for tier in (tiers.ram, tiers.ssd):
                if prompt is None and tier and len(listed_id) == ID_BYTES and (tip := tier.block_with_id(listed_id)):
                    prompt = prompt_of(tiers.tree(), tip)
        if prompt is None or prompt.chain.model_id != self.model_id:
            raise InvalidInput(f"that model has no prompt {prompt_id[:80]!r}; `kvstore-cli ls MODEL` lists them")
        self.roots, self.scope, self.tokens = [prompt.chain.root.key], prompt.chain.root.parent, prompt.tokens
