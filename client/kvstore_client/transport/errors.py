"""Two ways in which a daemon that is there can fail a call."""

from kvstore.wire.errors import Unavailable


class TimedOut(Unavailable):
    """The daemon took the call and did not answer."""


class Refused(Unavailable):
    """The daemon answered with an error that is not the caller's fault."""
