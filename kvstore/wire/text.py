"""Sizes, durations and names, as people type and read them."""

import re

from kvstore.wire.errors import InvalidInput

_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*([a-z]*)", re.ASCII)
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b", "i", "ib")
}
_TIME_UNITS = {
    spelling: seconds
    for seconds, spellings in (
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (604800, "w week weeks"),
    )
    for spelling in spellings.split()
}


def _parse(text: str, units: dict[str, int], least: str, wanted: str) -> int:
    match = _QUANTITY.fullmatch(" ".join(text.lower().split()))
    if not match or match[2] not in units:
        raise InvalidInput(f"{text[:80]!r} is not {wanted}")
    value = int(float(match[1]) * units[match[2]])
    if value >= 2**62:
        raise InvalidInput(f"{text[:80]!r} is too large")
    if not value and float(match[1]):  # 0 has a meaning of its own: it empties a tier, or lifts a cap.
        raise InvalidInput(f"{text[:80]!r} is less than one {least}, so it is not {wanted}")
    return value


def parse_size(text: str) -> int:
    """Parses a size such as 1.5G into bytes. Units are binary however they are spelled."""
    return _parse(text, _SIZE_UNITS, "byte", "a size; write it like 28G, 1.5G or 512M")


def parse_duration(text: str) -> int:
    """Parses a duration such as 30m into seconds. A bare number is refused: it could mean seconds or days."""
    return _parse(text, _TIME_UNITS, "second", "a duration; write it like 90s, 30m, 12h or 7d")


def format_size(num_bytes: float) -> str:
    """Returns a size for people, such as "1.5 GiB"."""
    if num_bytes < 1024:
        return f"{num_bytes:.0f} B"
    power = min((int(num_bytes).bit_length() - 1) // 10, 4)
    return f"{num_bytes / 1024**power:.1f} {'KMGT'[power - 1]}iB"


def printable(text: str) -> str:
    """Escapes text into one line that a terminal or a log shows and does not obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
