"""A pin's name says what it is for, so that pinning that again replaces it."""

import hashlib

from kvstore.format.records import ID_BYTES

_CONVERSATION = b"conversation "


def for_conversation(conversation_id: bytes) -> bytes:
    """Returns the name of a conversation's pin."""
    return _CONVERSATION + conversation_id


def for_tokens(model_id: str, scope: bytes | None, tokens: bytes) -> bytes:
    """Returns the name of the pin of some tokens. Without any it is a model's, and without a scope under every salt."""
    return hashlib.sha256((scope or model_id.encode()) + tokens).digest()


def conversation_of(name: bytes) -> bytes | None:
    """Returns the id of the conversation that a pin is for, or None if it is for tokens or a model."""
    return name.removeprefix(_CONVERSATION) if len(name) == len(_CONVERSATION) + ID_BYTES else None


def is_of_whole_model(name: bytes, model_id: str, scope: bytes | None) -> bool:
    """Returns True for the pin of that model, under every salt or under the scope's."""
    return name in (for_tokens(model_id, None, b""), for_tokens(model_id, scope, b""))
