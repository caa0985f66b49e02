"""The one rule that gives a request its salt."""

from collections.abc import Mapping

from kvstore.wire.limits import MAX_TEXT_CHARS
from kvstore_client.api.errors import invalid


def tenant_of(headers: Mapping[str, str], default: str | None) -> str | None:
    """Returns the tenant that a request's headers name, or else the default."""
    named = {value for name, value in headers.items() if value and name in ("x-apc-tenant", "x-tenant-id")}
    if len(named) > 1:  # A proxy may have set one of them, and its client the other.
        raise invalid("the request's headers name two tenants")
    return next(iter(named), default or None)


def request_salt(tenant: str | None, cache_salt: str | None) -> str | None:
    """Returns the tenant, the `cache_salt`, or both joined by a newline.

    No header can hold a newline, and `cache_salt` may not, so neither can pass for a joined salt.
    """
    if cache_salt is not None and (not cache_salt or "\n" in cache_salt):
        raise invalid("cache_salt cannot be empty or hold a line break")
    if cache_salt and "\ufffd" in cache_salt:  # Different broken texts would become one salt.
        raise invalid("cache_salt is not valid Unicode")
    salt = "\n".join(filter(None, (tenant, cache_salt)))
    if len(salt) > MAX_TEXT_CHARS:
        raise invalid(f"the tenant and cache_salt must together be at most {MAX_TEXT_CHARS} characters")
    return salt or None
