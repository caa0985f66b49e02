"""What the target of a request stands for."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

from kvstore.admin.names import full_id, model_named
from kvstore.engine.parts import Parts
from kvstore.format.layout import check_model, check_tokens
from kvstore.format.records import ID_BYTES, Chain, model_id, scope_key
from kvstore.matching.planner import chains_of
from kvstore.matching.prompt import prompt_of
from kvstore.matching.tree import Tree
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage, InvalidInput


def chains_at(tree: Tree, roots: Iterable[bytes]) -> Iterator[Chain]:
    """One at a time, since a layout can be large."""
    for key in roots:
        with suppress(Damage):
            if root := tree.find(key):
                yield Chain.of(root)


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
                self.roots = parts.usage_by_model.roots(self.model_id)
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


def models_of_tenant(parts: Parts, request: pb.EvictRequest) -> tuple[list[pb.Model], list[str]]:
    """Each model that the tenant may have used, under its salt; and the names of those whose full id is unknown."""
    tenant = request.tenant
    if not tenant.salt:
        raise InvalidInput("the salt is empty")
    names = {stored.id: stored.name for stored in parts.usage_by_model.models()}
    if tenant.name:
        wanted = [model_named(parts, tenant.name)]
    else:
        in_bucket = parts.shared.model_ids() if parts.shared and request.shared else []
        wanted = list(dict.fromkeys([*names, *in_bucket]))
    models, unmatched = [], []
    for listed_id in wanted:
        name = names.get(listed_id, listed_id)
        if found := full_id(parts, listed_id, name):
            models.append(pb.Model(id=found, salt=tenant.salt))
        else:
            unmatched.append(name)
    return models, unmatched
