"""List and ReadTokens: a model's conversations, a page at a time, and all their tokens for a search."""

import functools
from collections import Counter
from collections.abc import Callable, Generator

from kvstore.admin.catalog import Catalog, chains_at
from kvstore.admin.conversations import Conversation, Conversations, Owner, Tip
from kvstore.engine.model_registry import ModelRegistry
from kvstore.engine.tiers import LocalTiers
from kvstore.format.clock import Clock
from kvstore.format.records import Kind, Record, cell_of
from kvstore.matching.tree import MemoizedTier, Tree
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import MAX_LISTED, MIB, TOKEN_BYTES

_MOST_TENANTS = 200
_LABEL_CHARS = 6
_SHOWN_TOKENS = 96
_REMEMBERED_OPENINGS = 4096


def _tokens_before(tree: Tree, block: Record | None, end: int, count: int) -> bytes:
    """Returns up to `count` tokens before a position that lies in the block."""
    if block is None:
        return b""
    tokens = block.tokens[: (end - block.start) * TOKEN_BYTES]
    parent = tree.find(block.parent) if end - block.start < count else None
    return ((parent.tokens if parent else b"") + tokens)[-count * TOKEN_BYTES :]


class Lister:
    """Answers List and ReadTokens."""

    def __init__(
        self, catalog: Catalog, conversations: Conversations, tiers: LocalTiers, registry: ModelRegistry, clock: Clock
    ) -> None:
        self._catalog, self._conversations, self._tiers = catalog, conversations, tiers
        self._registry, self._clock = registry, clock
        self._openings: dict[tuple[bytes, int], bytes] = {}
        """By tip and cell, the key of the block there. The dashboard asks for the same ones again and again."""

    def list(self, request: pb.ListRequest) -> pb.ListResponse:
        """Lists a page of the conversations that pass the request's filters, the latest used first."""
        model_id, tree = self._catalog.model_named(request.name), Tree(*map(MemoizedTier, self._tiers.tree().tiers))
        conversations, label_of = self._conversations.of(model_id), self._labeller(model_id)
        matching = conversations
        if request.HasField("salt"):
            scopes = self._catalog.scopes_of_salt(model_id, request.salt)
            matching = [each for each in matching if each.owner.scope in scopes]
        if request.HasField("tenant"):
            matching = [each for each in matching if label_of(each.owner) == request.tenant]
        if request.pinned:
            matching = [each for each in matching if each.pins]
        if request.HasField("among"):
            ids = set(request.among.ids)
            matching = [each for each in matching if each.id.hex() in ids]
        response = pb.ListResponse(total=len(conversations), matching=len(matching))
        for label, count in [*Counter(label_of(each.owner) for each in conversations).items()][:_MOST_TENANTS]:
            response.tenants.add(label=label, count=count)
        for conversation in matching[request.offset :][: min(request.limit or MAX_LISTED, MAX_LISTED)]:
            row = response.prompts.add(id=conversation.id.hex(), tenant=label_of(conversation.owner))
            self._describe(tree, conversation, row)
            if request.with_endings:
                self._quote(tree, conversation.latest_turn[-1], row)
        if request.with_endings:
            response.tokenizers.extend(self._registry.known(model_id).tokenizers)
        return response

    def _labeller(self, model_id: str) -> Callable[[Owner], str]:
        unsalted = self._catalog.unsalted(model_id)

        @functools.cache
        def label_of(owner: Owner) -> str:
            has_no_salt = owner.scope == unsalted.scope or owner.label == unsalted.label
            return "" if has_no_salt else (owner.label or owner.scope).hex()[:_LABEL_CHARS]

        return label_of

    def _describe(self, tree: Tree, conversation: Conversation, row: pb.ListResponse.Prompt) -> None:
        tip = conversation.latest_turn[-1]
        row.tokens, row.last_used = tip.end, self._clock.unix_seconds(conversation.last_use)
        for chain in chains_at(tree, [tip.root]):
            row.bytes, row.settings = tip.end * chain.geometry.token_bytes[0], chain.settings
        if conversation.pins:
            pin = max(conversation.pins, key=lambda each: (each.until, each.tokens))
            row.pinned, row.pinned_until, row.pinned_tokens = True, pin.until, min(pin.tokens, tip.end)
            row.pin_scope = "model" if pin.is_of_model else "conversation"

    def _quote(self, tree: Tree, tip: Tip, row: pb.ListResponse.Prompt) -> None:
        row.ending = _tokens_before(tree, tree.find(tip.key), tip.end, _SHOWN_TOKENS)
        question_end = tip.tag.own_words_end or tip.tag.question_end
        row.opening_is_question = 0 < question_end <= tip.end
        if row.opening_is_question:
            end, count = question_end, _SHOWN_TOKENS
        else:
            start = tip.tag.start if tip.tag.start < tip.end else 0
            end = min(start + _SHOWN_TOKENS, tip.end)
            count = end - start
        row.opening = _tokens_before(tree, self._block_in(tree, tip, cell_of(end)), end, count)

    def _block_in(self, tree: Tree, tip: Tip, cell: int) -> Record | None:
        """Returns the block that a tip's prompt has in a cell."""
        block = tree.find(self._openings.get((tip.key, cell), tip.key))
        while block and cell_of(block.end) > cell:
            block = tree.find(block.parent)
        if len(self._openings) > _REMEMBERED_OPENINGS:
            self._openings = {}
        if block:
            self._openings[tip.key, cell] = block.key
        return block

    def read_tokens(self, request: pb.ReadTokensRequest) -> Generator[pb.ReadTokensResponse, None, None]:
        """Yields the blocks of the conversations whose versions the request does not have. Shared ones come once."""
        tree, known = self._tiers.tree(), set(request.known)
        numbers: dict[bytes, int] = {}
        response, num_bytes = pb.ReadTokensResponse(), 0
        for conversation in self._conversations.of(self._catalog.model_named(request.name)):
            if conversation.version in known:
                continue
            for tip in conversation.tips:
                unsent, key = [], tip.key
                while key not in numbers and (block := tree.find(key)) and block.kind == Kind.BLOCK:
                    unsent.append(block)
                    key = block.parent
                for block in reversed(unsent):
                    response.blocks.add(parent=numbers.get(block.parent, 0), tokens=block.tokens)
                    numbers[block.key] = len(numbers) + 1
                    if (num_bytes := num_bytes + len(block.tokens)) >= MIB:
                        yield response
                        response, num_bytes = pb.ReadTokensResponse(), 0
            tips = [numbers[tip.key] for tip in conversation.tips if tip.key in numbers]
            response.conversations.add(id=conversation.id.hex(), version=conversation.version, tips=tips)
            num_bytes += response.conversations[-1].ByteSize()
        yield response
