"""The errors that cross module boundaries."""


class KVStoreError(Exception):
    """Reports a failure in a message that is written for the user, and is shown without a traceback."""


class InvalidInput(KVStoreError, ValueError):
    """Reports the caller's mistake. Nothing was changed."""


class Damage(KVStoreError):
    """Reports that stored bytes are not what was written."""


class Unavailable(KVStoreError):
    """Reports that a daemon, a drive or a bucket did not answer."""


class Exhausted(KVStoreError):
    """Reports that too many calls, streams or claims are open at once."""
