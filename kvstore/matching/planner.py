"""Answers a query: the longest prefix that can be restored, and why it is no longer."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvstore.format.layout import Geometry, check_model, check_tokens
from kvstore.format.records import CELL_BYTES, Chain, Kind, cell_of, scope_key
from kvstore.matching.ghosts import Ghosts
from kvstore.matching.prompt import Prompt, Use
from kvstore.matching.tree import Tree
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage
from kvstore.wire.limits import BLOCK_TOKENS


def chains_of(tree: Tree, model: pb.Model) -> Iterator[Chain]:
    """Yields every chain of a model under its salt, whatever the settings."""
    for root in tree.children(scope_key(model), Kind.ROOT):
        with suppress(Damage):
            yield Chain.of(root)


class ValidatedQuery:
    """Checks a query, and works out the lengths and layouts that may answer it."""

    def __init__(self, query: pb.Query) -> None:
        check_model(query.model)
        self.model, self.tokens = query.model, query.tokens
        self.num_tokens = check_tokens(self.tokens)
        self.min_length = max(1, query.min_length)
        self.max_length = self.num_tokens
        if query.HasField("max_length"):
            self.max_length = min(self.num_tokens, query.max_length)
        self._client_lengths = range(query.held.start, query.held.end)
        self.wants_lasting, self._can_append = query.lasting, query.can_append
        self._kinds = set(query.kinds)
        self._layout = Geometry(query.layout).canonical if query.HasField("layout") else None

    def rows_client_has(self, length: int) -> int:
        """Returns how many leading rows of a hit need not be sent: all, or some whole blocks."""
        if length in self._client_lengths:
            return length
        return (
            self._client_lengths[-1] // BLOCK_TOKENS * BLOCK_TOKENS
            if self._can_append and self._client_lengths and length > self._client_lengths[-1]
            else 0
        )

    def admits(self, chain: Chain) -> bool:
        """Returns True if the chain has the query's settings, and a layout that the client can build."""
        return (
            chain.settings == self.model.settings
            and (not self._kinds or chain.geometry.kinds <= self._kinds)
            and self._layout in (None, chain.geometry.canonical)
        )


@dataclass
class Plan:
    """Lists the records that make up a hit, in dependency order."""

    length: int
    matched: int
    reason: pb.Reason
    chain: Chain | None
    uses: list[Use]
    checkpoint: pb.Checkpoint | None
    first_row: int = 0
    is_loading: bool = False

    @property
    def to_send(self) -> list[Use]:
        """Returns its records, less the blocks that the client has already."""
        return [use for use in self.uses if use.record.kind != Kind.BLOCK or use.end > self.first_row]

    def message(self) -> pb.Plan:
        """Returns the plan as the client gets it, with a part for each payload to be sent."""
        return pb.Plan(
            length=self.length,
            matched=self.matched,
            reason=self.reason,
            layout=self.chain.geometry.layout if self.chain else None,
            checkpoint=self.checkpoint,
            parts=[use.part() for use in self.to_send if use.record.size],
            first_row=self.first_row,
            loading=self.is_loading,
        )


class Search:
    """Finds the longest hit for one query among all the chains of its model."""

    def __init__(self, tree: Tree, query: ValidatedQuery, ghosts: Ghosts | None = None) -> None:
        self._tree, self._query, self._ghosts = tree, query, ghosts or Ghosts()
        chains = list(chains_of(tree, query.model))
        self._others = [chain for chain in chains if not query.admits(chain)]
        self._prompts = [Prompt(tree, chain, query.tokens) for chain in chains if query.admits(chain)]
        self._best: Prompt | None = None
        self.length = 0
        # On a tie the older chain wins: the first writer is kept.
        for prompt in sorted(self._prompts, key=lambda prompt: prompt.chain.root.created):
            if length := prompt.longest(max(query.min_length, self.length + 1), query.max_length):
                self._best, self.length = prompt, length
        self.matched = max((prompt.matched for prompt in self._prompts), default=0)

    @property
    def furthest(self) -> Prompt | None:
        """Returns the prompt in the chain where it matches furthest."""
        return max(self._prompts, key=lambda prompt: prompt.matched, default=None)

    def plan(self) -> Plan:
        """Returns the records of the longest hit, or a plan of length 0, with the reason why it is no longer."""
        if self._best is None:
            return Plan(0, self.matched, self._reason(), None, [], None)
        uses, checkpoint = self._best.uses(self.length)
        return Plan(self.length, self.matched, self._reason(), self._best.chain, uses, checkpoint)

    def once_stored(self) -> int:
        """Returns how many leading tokens are or were stored: also evicted, damaged, or under other settings."""
        tokens, ghosts = self._query.tokens, self._ghosts
        reaches = [Prompt(self._tree, chain, tokens).matched for chain in self._others]
        reaches += [ghosts.reach_from(root, 0, tokens) for root in ghosts.roots(scope_key(self._query.model))]
        for prompt in self._prompts:
            cell = len(prompt.blocks)
            reaches += [prompt.damaged_at or 0, ghosts.reach_from(prompt.anchor(cell), cell * BLOCK_TOKENS, tokens)]
        return max([self.matched, *reaches])

    def _restorable(self, prompt: Prompt, start: int, end: int) -> NDArray[np.bool_]:
        restorable = prompt.restorable(start, end)
        if self._query.wants_lasting and prompt.chain.geometry.has_state:
            roles = (pb.Checkpoint.PUT, pb.Checkpoint.BRANCH)
            lasting = [each.end for each in prompt.checkpoints(0, end) if each.checkpoint().role in roles]
            restorable &= np.isin(np.arange(start, end + 1), lasting)
        return restorable

    def lookup(self) -> pb.LookupResponse:
        """Returns every length that can be restored, as ranges."""
        start, end = self._query.min_length, self.length
        lengths = []
        if end:
            restorable = np.logical_or.reduce([self._restorable(prompt, start, end) for prompt in self._prompts])
            edges = np.flatnonzero(np.diff(restorable, prepend=False, append=False)) + start
            lengths = [pb.Lengths(start=a, end=b) for a, b in edges.reshape(-1, 2).tolist()]
        return pb.LookupResponse(matched=self.matched, lengths=lengths, reason=self._reason())

    def _reason(self) -> pb.Reason:
        kind, text = self._explain()
        return pb.Reason(kind=kind, text=text)

    def _explain(self) -> "tuple[pb.Reason.Kind, str]":
        length, matched, query = self.length, self.matched, self._query
        if length == query.max_length > 0:
            return pb.Reason.HIT, f"restored all {length} tokens that were asked for"
        if any((prompt.damaged_at or 0) > length for prompt in self._prompts):
            return pb.Reason.DAMAGED, f"what was stored past token {length} is damaged"
        if self._was_evicted():
            return pb.Reason.EVICTED, f"what was stored past token {length} was evicted to make room"
        if not self._prompts and not self._others:
            return pb.Reason.NOTHING_STORED, "nothing is stored for this model"
        for chain in self._others:
            if not length and (not self._prompts or Prompt(self._tree, chain, query.tokens).matched > matched):
                if chain.settings == query.model.settings:
                    other = "another layout of " + ", ".join(sorted(chain.geometry.kinds))[:200]
                else:
                    other = chain.settings[:200] or "the defaults"
                return pb.Reason.OTHER_SETTINGS, f"stored under other cache settings ({other})"
        furthest = self.furthest
        assert furthest
        reach = min(matched, query.max_length)
        if length < reach:
            return self._explain_shortfall(furthest, reach)
        if furthest.diverges:
            return pb.Reason.DIVERGED, f"diverged at token {matched} from what is stored"
        return pb.Reason.NEW_TOKENS, f"the stored prompt ends at token {matched}; the rest is new"

    def _was_evicted(self) -> bool:
        """Returns True if the hit would have been longer, but for an eviction."""
        ghosts, query = self._ghosts, self._query
        rows = (Kind.BLOCK, Kind.CHECKPOINT)
        if not self._prompts:
            roots = ghosts.roots(scope_key(query.model))
            return any(ghosts.reach(root, 0, query.tokens[:CELL_BYTES], rows) for root in roots)
        for prompt in self._prompts:
            cell, reach = len(prompt.blocks), min(prompt.matched, query.max_length)
            evicted_to = ghosts.reach(prompt.anchor(cell), cell * BLOCK_TOKENS, prompt.cell_tokens(cell), rows)
            if min(evicted_to, query.max_length) > self.matched:
                return True
            for cell in range(self.length // BLOCK_TOKENS, cell_of(reach) + 1):
                tokens = prompt.cell_tokens(cell, min(reach, (cell + 1) * BLOCK_TOKENS))
                if ghosts.reach(prompt.anchor(cell), cell * BLOCK_TOKENS, tokens, [Kind.CHECKPOINT]) > self.length:
                    return True
        return False

    def _explain_shortfall(self, furthest: Prompt, reach: int) -> "tuple[pb.Reason.Kind, str]":
        length, matched, geometry = self.length, self.matched, furthest.chain.geometry
        if reach < (start := geometry.layout.min_length):
            return (
                pb.Reason.OTHER_SETTINGS,
                f"matched to token {matched}, but quantized rows serve only from quantized_kv_start={start}",
            )
        if self._query.min_length > 1:
            detail = "the length that was asked for cannot be restored"
        elif not geometry.has_state:
            detail = f"a hit cannot end inside the image that starts at {length}"
        elif length:
            detail = f"the last checkpoint is at {length}"
        else:
            detail = "there is no checkpoint there or before"
        return pb.Reason.NO_CHECKPOINT, f"matched to token {matched}, but {detail}"
