"""The salt of a request."""

from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import MAX_TEXT_CHARS


def check_salt(salt: object, field: str = "cache_salt") -> None:
    """Refuses a salt that is not text of a size that the daemon takes."""
    if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= MAX_TEXT_CHARS):
        raise InvalidInput(f"{field} must be text of 1 to {MAX_TEXT_CHARS} characters")
