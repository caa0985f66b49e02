"""One codec for each cache class, in a registry that users can add to."""

import sys

from kvstore_client.codecs import builtin as builtin
from kvstore_client.codecs.base import AttributeCodec, Codec, Parts, Run, Stored
from kvstore_client.codecs.registry import register_codec

__all__ = ["AttributeCodec", "Codec", "Parts", "Run", "Stored", "load_engine_codecs", "register_codec"]


def load_engine_codecs() -> None:
    """Adds mlx-vlm's, if the process has imported it. That import takes seconds, so no other process pays for it."""
    if "mlx_vlm.models.cache" in sys.modules:
        from kvstore_client.codecs import vlm

        vlm.register_loaded_classes()
