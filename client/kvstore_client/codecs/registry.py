"""Which codec serves which class. No class is ever looked up from stored text in any other way."""

from typing import Any

from kvstore.wire.errors import InvalidInput
from kvstore_client.codecs.base import Codec

_by_class: dict[type, Codec] = {}
BY_KIND: dict[str, Codec] = {}


def register_codec(cls: type, codec: Codec) -> None:
    """Makes `codec` serve exactly this class, not its subclasses.

    Raises InvalidInput if its kind already stands for another class and codec.
    """
    rival = next((c for c, known in _by_class.items() if known.kind == codec.kind and c is not cls), None)
    if rival and _by_class[rival] is not codec:
        raise InvalidInput(f"the kind {codec.kind!r} already stands for {rival.__module__}.{rival.__qualname__}")
    _by_class[cls] = BY_KIND[codec.kind] = codec


def has_codec(cls: type) -> bool:
    """Returns True if a codec is registered for exactly this class."""
    return cls in _by_class


def is_served_by(cache: Any, *codecs: type[Codec]) -> bool:
    """Returns True if the object has the shape of one of these codecs, whichever engine its class is from."""
    return type(_by_class.get(type(cache))) in codecs


def codec_for(cache: Any) -> Codec:
    """Returns the object's codec, or raises InvalidInput if it has none or one that would lose a field."""
    cls = type(cache)
    codec = _by_class.get(cls)
    if codec is None and cls.__name__.startswith("Batch"):
        raise InvalidInput(f"{cls.__name__} holds a batch; put each prompt's own cache, from its extract(index)")
    if codec is None:
        raise InvalidInput(
            f"there is no codec for {cls.__module__}.{cls.__qualname__}; add one with kvstore_client.register_codec"
        )
    if unknown := sorted(codec.unknown_fields(cache)):
        raise InvalidInput(
            f"this {cls.__name__} has the field {unknown[0]!r}, which its codec would lose; "
            "add a codec that stores it, with kvstore_client.register_codec"
        )
    return codec
