"""How the daemon learns which of its rows this worker holds, so that it need not keep them in RAM too."""

import itertools
import weakref

from kvstore_client.transport.mappings import SharedMemorySession

_numbers = itertools.count(1)


class LiveId:
    """Names one cache in its gets and puts. The daemon is told that the cache is gone when this object is.

    So whatever drops a conversation lets go of its rows, and the end of the process lets go of all.
    """

    def __init__(self) -> None:
        self._number = next(_numbers)
        self._sessions: weakref.WeakSet[SharedMemorySession] = weakref.WeakSet()

    def use_in(self, session: SharedMemorySession | None) -> int:
        """Returns the `live_id` for a call in that session. Without one it is 0, and the daemon keeps the rows."""
        if session is None:
            return 0
        if session not in self._sessions:
            self._sessions.add(session)
            weakref.finalize(self, session.release_live_cache, self._number).atexit = False
        return self._number
