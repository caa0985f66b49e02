"""One codec for each cache class, in a registry that users can add to."""

from kvstore_client.codecs import builtin as builtin
from kvstore_client.codecs.base import AttributeCodec, Codec, Parts, Run, Stored
from kvstore_client.codecs.registry import register_codec

__all__ = ["AttributeCodec", "Codec", "Parts", "Run", "Stored", "register_codec"]
