"""What the checks of a request's JSON share."""

import re
from collections.abc import Iterator
from typing import Any

_LONE_SURROGATE = re.compile(rb"\\ud(?:[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f]..)", re.IGNORECASE)
_CONTAINERS = (dict, list)


def without_lone_surrogates(text: bytes | bytearray) -> bytes | bytearray:
    """Replaces the half of a character that a JavaScript client leaves where it cuts a text. No tokenizer takes it."""
    # Once escaped backslashes are out of the way, every backslash starts an escape.
    return _LONE_SURROGATE.sub(rb"\\ufffd", text.replace(rb"\\", rb"\u005c"))


def levels(value: Any) -> Iterator[list[Any]]:
    """Yields a value's objects and arrays level by level, from the outermost in, without recursion."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    while level:
        yield level
        contents = [each.values() if isinstance(each, dict) else each for each in level]
        level = [child for children in contents for child in children if isinstance(child, _CONTAINERS)]
