"""Keeps web pages away from the server. `cached_tokens` would tell a page whether its guess at a prompt is stored."""

import ipaddress
from urllib.parse import urlsplit

from kvstore.wire.errors import InvalidInput

_ADVICE = "start `kvstore-cli serve` with --allowed-origins to allow it"


def _host_of(url: str) -> str:
    """Returns the host in lower case, or "" if there is none."""
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    """Returns whether a name or an address can only mean this machine."""
    address = _ip_address(host)
    return address.is_loopback if address else host == "localhost" or host.endswith(".localhost")


class AllowedOrigins:
    """Decides which pages and host names may reach the server: loopback's, and those of --allowed-origins.

    The flag lists origins such as `https://chat.example`, bare hosts, which match any scheme and port, or `*`.
    """

    def __init__(self, flag: str) -> None:
        self._entries = {entry.strip().lower().removesuffix("/") for entry in flag.split(",")} - {""}
        self._hosts = set()
        for entry in self._entries - {"*"}:
            address = entry.partition("://")[2] or entry
            host = _host_of(f"//{address}")
            if not host or "/" in address or "*" in address:
                raise InvalidInput(f"--allowed-origins takes origins such as https://chat.example, or *; not {entry}")
            self._hosts.add(host)

    def allows_origin(self, origin: str) -> bool:
        """Returns whether a page from this origin may send requests and read the answers."""
        origin, host = origin.lower(), _host_of(origin)
        return is_loopback(host) or bool(self._entries & {"*", origin, origin.partition("://")[2], host})

    def refusal(self, origin: str | None, host_header: str | None, local_address: str) -> str | None:
        """Returns why a request with these headers is refused, or None. `local_address` is where it arrived."""
        if origin is not None and not self.allows_origin(origin):
            return f"pages of the origin {origin[:200]} may not use this server; {_ADVICE}"
        if host_header is None or "*" in self._entries or not is_loopback(local_address):
            return None
        # A site can point its own name at 127.0.0.1, and its pages then count as ours. It cannot do so with an address.
        host = _host_of(f"//{host_header}")
        if is_loopback(host) or _ip_address(host) or host in self._hosts:
            return None
        return f"this server does not answer to the name {host_header[:200]}; {_ADVICE}"
