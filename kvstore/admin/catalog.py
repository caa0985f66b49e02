"""What the target of a request stands for."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from kvstore.admin.names import ModelNames
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.layout import check_model, check_tokens
from kvstore.format.records import ID_BYTES, Chain, label_of, model_id, scope_key, tenant_label, tenant_of
from kvstore.matching.planner import chains_of
from kvstore.matching.prompt import prompt_of
from kvstore.matching.tree import Tree
from kvstore.shared.tier import SharedTier
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, InvalidInput


def chains_at(tree: Tree, roots: Iterable[bytes]) -> Iterator[Chain]:
    """Yields the chains of those roots that can still be read: one at a time, since a layout can be large."""
    for key in roots:
        with suppress(Damage):
            if root := tree.find(key):
                yield Chain.of(root)


class Selection:
    """Resolves a target to its chains, and to the tokens of one prompt in them if it names one."""

    roots: list[bytes]
    scope: bytes | None
    """None: the model under every salt."""

    def __init__(self, target: pb.Target, tiers: LocalTiers, usage_by_model: UsageByModel, names: ModelNames) -> None:
        self._tiers, self.tokens = tiers, target.tokens
        self.model = target.model if target.HasField("model") else None
        if self.model is not None and not (target.name or target.prompt):
            check_model(self.model)
            check_tokens(self.tokens)
            self.model_id, self.scope = model_id(self.model), scope_key(self.model)
            self.roots = [chain.root.key for chain in chains_of(tiers.tree(), self.model)]
        elif target.name and self.model is None and not self.tokens:
            self.model_id, self.scope = names.model_named(target.name), None
            if target.prompt:
                self._narrow(target.prompt)
            else:
                self.roots = usage_by_model.roots(self.model_id)
        else:
            raise InvalidInput("a target is a model, with or without tokens; or a name, with or without a prompt")
        self.pin_name = hashlib.sha256((self.scope or self.model_id.encode()) + self.tokens).digest()

    def chains(self) -> Iterator[Chain]:
        """Yields the target's chains that are still stored."""
        return chains_at(self._tiers.tree(), self.roots)

    def _narrow(self, prompt_id: str) -> None:
        tiers, prompt = self._tiers, None
        with suppress(ValueError, Damage):
            listed_id = bytes.fromhex(prompt_id)
            for tier in (tiers.ram, tiers.ssd):
                if prompt is None and tier and len(listed_id) == ID_BYTES and (tip := tier.block_with_id(listed_id)):
                    prompt = prompt_of(tiers.tree(), tip)
        if prompt is None or prompt.chain.model_id != self.model_id:
            raise InvalidInput(f"that model has no prompt {prompt_id[:80]!r}; `kvstore-cli ls MODEL` lists them")
        self.roots, self.scope, self.tokens = [prompt.chain.root.key], prompt.chain.root.parent, prompt.tokens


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
        self, tiers: LocalTiers, shared: SharedTier | None, usage_by_model: UsageByModel, names: ModelNames
    ) -> None:
        self._tiers = tiers
        self._shared = shared
        self._usage_by_model = usage_by_model
        self._names = names

    def select(self, target: pb.Target) -> Selection:
        """Resolves a target. Raises InvalidInput if it is malformed, or names no stored model or prompt."""
        return Selection(target, self._tiers, self._usage_by_model, self._names)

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
