"""The names by which a request can ask for the model of --model."""

import os
import re
from collections.abc import Collection

DEFAULT_MODEL = "default_model"

# Clients send these when nobody has told them otherwise. A repository's name has a slash.
_HOSTED = re.compile(r"((chat)?gpt-(?!oss)|claude-|gemini-|codex-|o\d\b)[^/]*")


def full_name(model: str) -> str:
    """Returns a folder's path or a repository's name, in the form that means the same from any directory."""
    return os.path.realpath(model) if os.path.exists(model) else model


def means_default_model(name: str, aliases: Collection[str]) -> bool:
    is_hosted = _HOSTED.fullmatch(name) is not None and not os.path.exists(name)
    return name == DEFAULT_MODEL or name in aliases or is_hosted
