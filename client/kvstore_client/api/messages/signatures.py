"""A thinking block's signature, which clients return untouched. It carries reasoning that they asked not to see."""

import base64

from kvstore_client.api.errors import invalid

PLAIN = "kvstore"
_HIDING = "kvstore:"


def hide(reasoning: str) -> str:
    """Returns a signature that holds the reasoning."""
    return _HIDING + base64.b64encode(reasoning.encode()).decode()


def reveal(signature: str) -> str:
    """Returns the reasoning that a signature holds, or "" if it is not one from `hide`."""
    if not signature.startswith(_HIDING):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_HIDING), validate=True).decode()
    except ValueError:
        raise invalid("a thinking block's signature was changed") from None
