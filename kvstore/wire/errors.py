"""The errors that cross module boundaries."""


class KVStoreError(Exception):
    """Its message is written for the user, and is shown without a traceback."""


class InvalidInput(KVStoreError, ValueError):
    """The caller's mistake. Nothing was changed."""


class Damage(KVStoreError):
    """Stored bytes are not what was written."""


class Unavailable(KVStoreError):
    """A daemon or a bucket did not answer."""


class Exhausted(KVStoreError):
    """Too many at once."""
