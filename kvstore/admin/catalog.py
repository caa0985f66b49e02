"""What the target of a request stands for."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

from kvstore.admin.names import ModelNames
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.layout import check_model, check_tokens
from kvstore.format.records import ID_BYTES, Chain, model_id, scope_key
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

    def models_of_tenant(self, request: pb.EvictRequest) -> tuple[list[pb.Model], list[str]]:
        """Returns each model that the tenant may have used, under its salt, and the names of those with no known id."""
        tenant = request.tenant
        if not tenant.salt:
            raise InvalidInput("the salt is empty")
        names = {stored.id: stored.name for stored in self._usage_by_model.models()}
        if tenant.name:
            wanted = [self._names.model_named(tenant.name)]
        else:
            in_bucket = self._shared.model_ids() if self._shared and request.shared else []
            wanted = list(dict.fromkeys([*names, *in_bucket]))
        models, unmatched = [], []
        for listed_id in wanted:
            name = names.get(listed_id, listed_id)
            if found := self._names.full_id(listed_id, name):
                models.append(pb.Model(id=found, salt=tenant.salt))
            else:
                unmatched.append(name)
        return models, unmatched
