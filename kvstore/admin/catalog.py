"""What the target of a request stands for."""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from kvstore.admin.conversations import Conversation, Conversations, Owner, Tip
from kvstore.admin.names import ModelNames
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.layout import check_model, check_tokens
from kvstore.format.records import Chain, label_of, model_id, scope_key, tenant_label, tenant_of
from kvstore.matching.conversations import tips_answering
from kvstore.matching.planner import chains_of
from kvstore.matching.prompt import Prompt, prompt_of
from kvstore.matching.tree import Tree
from kvstore.retention import pin_names
from kvstore.shared.tier import SharedTier
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, InvalidInput


def chains_at(tree: Tree, roots: Iterable[bytes]) -> Iterator[Chain]:
    """Yields the chains of those roots that can still be read: one at a time, since a layout can be large."""
    for key in roots:
        with suppress(Damage):
            if root := tree.find(key):
                yield Chain.of(root)


@dataclass(frozen=True)
class Selection:
    """Holds what a target stands for: a model's chains, and perhaps some tokens or one conversation in them."""

    tree: Tree
    model_id: str
    roots: list[bytes]
    scope: bytes | None = None
    """None: the model under every salt."""
    model: pb.Model | None = None
    """As its worker describes it, if the target did."""
    tokens: bytes = b""
    """For a conversation, those of its latest turn."""
    conversation: Conversation | None = None

    @property
    def pin_name(self) -> bytes:
        if self.conversation:
            return pin_names.for_conversation(self.conversation.id)
        return pin_names.for_tokens(self.model_id, self.scope, self.tokens)

    def chains(self) -> Iterator[Chain]:
        """Yields the target's chains that are still stored."""
        return chains_at(self.tree, self.roots)

    def prompts(self) -> Iterator[Prompt]:
        """Yields its tokens in each of its chains; nothing for a whole model."""
        return (Prompt(self.tree, chain, self.tokens) for chain in self.chains() if self.tokens)

    def latest_prompts(self) -> Iterator[Prompt]:
        """Yields what a next turn would go on from."""
        return _prompts_to(self.tree, self.conversation.latest_turn) if self.conversation else self.prompts()

    def all_prompts(self) -> Iterator[Prompt]:
        """Yields that, and the branches that a conversation has left behind."""
        return _prompts_to(self.tree, self.conversation.tips) if self.conversation else self.prompts()


def _prompts_to(tree: Tree, tips: Iterable[Tip]) -> Iterator[Prompt]:
    for tip in tips:
        with suppress(Damage):
            if (block := tree.find(tip.key)) and (prompt := prompt_of(tree, block)):
                yield prompt


class StoredScope(NamedTuple):
    """Lists the chains of one model under one salt."""

    model_id: str
    scope: bytes
    roots: list[bytes]


class Tenant(NamedTuple):
    """Lists what one tenant has stored, and the names of the models for which that may not be all."""

    scopes: list[StoredScope]
    unmatched: list[str]
    """Their full ids are unknown."""
    unlabelled: list[str]
    """They have salted chains from a release that gave them no tenant's label."""


class Catalog:
    """Finds what the target or the tenant of a request stands for."""

    def __init__(
        self,
        tiers: LocalTiers,
        shared: SharedTier | None,
        usage_by_model: UsageByModel,
        names: ModelNames,
        conversations: Conversations,
    ) -> None:
        self._conversations = conversations
        self._tiers = tiers
        self._shared = shared
        self._usage_by_model = usage_by_model
        self._names = names

    def select(self, target: pb.Target) -> Selection:
        """Resolves a target. Raises InvalidInput if it is malformed, or names no stored model or conversation."""
        tree, model = self._tiers.tree(), target.model
        if target.HasField("model") and not (target.name or target.prompt):
            check_model(model)
            check_tokens(target.tokens)
            roots = [chain.root.key for chain in chains_of(tree, model)]
            return Selection(tree, model_id(model), roots, scope_key(model), model, target.tokens)
        if not target.name or target.HasField("model") or target.tokens:
            raise InvalidInput("a target is a model, with or without tokens; or a name, with or without a prompt")
        listed_id = self._names.model_named(target.name)
        if not target.prompt:
            return Selection(tree, listed_id, self._usage_by_model.roots(listed_id))
        conversation = self._conversations.named(listed_id, target.prompt)
        if (latest := next(_prompts_to(tree, conversation.tips), None)) is None:
            raise InvalidInput("that conversation has just been evicted")
        roots = list(dict.fromkeys(tip.root for tip in conversation.tips))
        return Selection(tree, listed_id, roots, conversation.owner.scope, None, latest.tokens, conversation)

    def conversations_of(self, selection: Selection) -> list[Conversation]:
        """Returns the conversation that a target names, or those whose latest request or reply its tokens are."""
        if selection.conversation:
            return [selection.conversation]
        tips = {tip.key for prompt in selection.prompts() for tip in tips_answering(prompt)}
        conversations = self._conversations.of(selection.model_id) if tips else []
        return [each for each in conversations if any(tip.key in tips for tip in each.latest_turn)]

    def unsalted(self, listed_id: str) -> Owner:
        """Returns how a model's chains without a salt are marked."""
        return Owner(scope_key(pb.Model(id=self._full_id(listed_id))), tenant_label(listed_id, ""))

    def scopes_of_salt(self, listed_id: str, salt: str) -> Container[bytes]:
        """Returns a model's scopes under a salt, and under those that have it as their first line."""
        return self._scopes_of_tenant(listed_id, self._full_id(listed_id), salt)[0]

    def _full_id(self, listed_id: str) -> str | None:
        name = next((each.name for each in self._usage_by_model.models() if each.id == listed_id), listed_id)
        return self._names.full_id(listed_id, name)

    def tenant(self, request: pb.EvictRequest) -> Tenant:
        """Finds what a tenant has stored: under its own salt, and under those that have it as their first line."""
        salt = request.tenant.salt
        if not salt:
            raise InvalidInput("the salt is empty")
        names = {stored.id: stored.name for stored in self._usage_by_model.models()}
        if request.tenant.name:
            wanted = [self._names.model_named(request.tenant.name)]
        else:
            in_bucket = self._shared.model_ids() if self._shared and request.shared else []
            wanted = list(dict.fromkeys([*names, *in_bucket]))
        tenant = Tenant([], [], [])
        for listed_id in wanted:
            name = names.get(listed_id, listed_id)
            full_id = self._names.full_id(listed_id, name)
            scopes, has_unlabelled = self._scopes_of_tenant(listed_id, full_id, salt)
            tenant.scopes.extend(StoredScope(listed_id, scope, roots) for scope, roots in scopes.items())
            if not full_id:
                tenant.unmatched.append(name)
            elif has_unlabelled:
                tenant.unlabelled.append(name)
        return tenant

    def _scopes_of_tenant(
        self, listed_id: str, full_id: str | None, salt: str
    ) -> tuple[dict[bytes, list[bytes]], bool]:
        """Returns the tenant's roots of one model by scope, and whether any others might be the tenant's too."""
        own, unsalted = (scope_key(pb.Model(id=full_id, salt=each)) for each in (salt, ""))
        scopes: dict[bytes, list[bytes]] = {own: []} if full_id else {}
        label, has_unlabelled = tenant_label(listed_id, salt), False
        for root in filter(None, map(self._tiers.tree().find, self._usage_by_model.roots(listed_id))):
            with suppress(Damage):
                if root.parent == own or (found := label_of(root)) == label:
                    scopes.setdefault(root.parent, []).append(root.key)
                elif not found and root.parent != unsalted and salt == tenant_of(salt):
                    has_unlabelled = True
        return scopes, has_unlabelled

    def model_named(self, name: str) -> str:
        """Returns the id of the one model that is meant. Raises InvalidInput if there are none or several."""
        return self._names.model_named(name)
