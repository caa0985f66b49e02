"""The one rule that gives a request its salt."""

from collections.abc import Mapping

from kvstore.wire.limits import MAX_TEXT_CHARS
from kvstore_client.api.errors import invalid


def tenant_of(headers: Mapping[str, str], default: str | None) -> str | None:
    """Returns the tenant that a request's headers name, or else the default."""
    return headers.get("x-apc-tenant") or headers.get("x-tenant-id") or default or None


def request_salt(tenant: str | None, cache_salt: str | None) -> str | None:
    """Returns the tenant, the `cache_salt`, or both joined by a newline.

    No header can hold a newline, and `cache_salt` may not, so neither can pass for a joined salt.
    """
    if cache_salt is not None and (not cache_salt or "\n" in cache_salt):
        raise invalid("cache_salt cannot be empty or hold a line break")
    salt = "\n".join(filter(None, (tenant, cache_salt)))
    if len(salt) > MAX_TEXT_CHARS:
        raise invalid(f"the tenant and cache_salt must together be at most {MAX_TEXT_CHARS} characters")
    return salt or None
