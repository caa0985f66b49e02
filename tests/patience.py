"""Lengthens the product's limits on waiting, so that a busy machine changes no test's outcome.

Past such a limit the product rightly goes on without what it was waiting for, and a test would see a miss. A test of
a limit sets that limit itself. Processes that are not forks keep the product's own.
"""

import sys

_SECONDS = {
    "kvstore.engine.claims._GRACE_SECONDS": 60,
    "kvstore.engine.claims._LAST_SAVES_SECONDS": 10,
    "kvstore.engine.steps.PATIENCE_SECONDS": 20,
    "kvstore.engine.budgets._SHRINK_WAIT_SECONDS": 30,
    "kvstore.shared.tier._LOOKUP_SECONDS": 15,
    "kvstored.streams.LEASE_SECONDS": 60,
    **{f"kvstore_client.transport.{name}.BRIEF_SECONDS": 10 for name in ("connection", "evictions", "link")},
    "kvstore_client.transport.saver._PATIENCE_SECONDS": 30,
}
_CLIENT_TIMEOUT_SECONDS = 30


def lengthen_limits():
    """Changes the modules that this process has imported."""
    for path, seconds in _SECONDS.items():
        module, _, name = path.rpartition(".")
        if module in sys.modules:
            assert getattr(sys.modules[module], name) < seconds
            setattr(sys.modules[module], name, seconds)
    if client := sys.modules.get("kvstore_client.client"):
        client.Client.__init__.__kwdefaults__["timeout"] = _CLIENT_TIMEOUT_SECONDS
