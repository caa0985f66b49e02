"""How the daemon names an eviction to its workers, without a salt or a token in it."""

import hashlib
from collections.abc import Callable

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.limits import TOKEN_BYTES

MAX_LOGGED = 256
EMPTY_LOG = b"empty"
"""The version of every log without evictions, so that a restart alone makes no put stale."""


def prefix_of(tokens: bytes) -> pb.Eviction.Prefix:
    """Returns what stands for all the prompts that begin with these tokens."""
    return pb.Eviction.Prefix(length=len(tokens) // TOKEN_BYTES, sha256=hashlib.sha256(tokens).digest())


def exactly(tokens: bytes) -> pb.Eviction.Prefix:
    """Returns what stands for this prompt alone. The digest of a longer one would take in one more token."""
    prefix = prefix_of(tokens)
    prefix.length += 1
    return prefix


def covers(eviction: pb.Eviction, model: pb.Model, get_tokens: Callable[[], bytes]) -> bool:
    """Returns True if an eviction names these tokens of this model and salt, whenever they were used."""
    # That module imports NumPy, which would slow the start of every command.
    from kvstore.format.records import model_id, scope_key, tenant_digest, tenant_of

    if eviction.model_id and eviction.model_id != model_id(model):
        return False
    if eviction.scope and eviction.scope != scope_key(model):
        return False
    if eviction.tenant and eviction.tenant not in map(tenant_digest, (model.salt, tenant_of(model.salt))):
        return False
    if not eviction.prefixes:
        return True
    tokens = memoryview(get_tokens())
    return any(
        prefix.sha256 == hashlib.sha256(tokens[: prefix.length * TOKEN_BYTES]).digest() for prefix in eviction.prefixes
    )
