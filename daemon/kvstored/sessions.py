"""The side socket over which local clients receive the RAM tier's segments.

Every message is one `NOTICE`, and clients send only the release of a live cache.
A session ends when either side closes the socket.
"""

import logging
import os
import secrets
import selectors
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from kvstore.engine.live_rows import LiveRows, LocalWorker
from kvstore.ram.arena import Segment, Slot
from kvstore.ram.tier import RamTier
from kvstore.wire.limits import MAX_CONNECTIONS
from kvstore.wire.notices import NOTICE, PAGE_BYTES, Notice, pack_notice

log = logging.getLogger("kvstored")

_SEND_SECONDS = 2.0
_ACCEPT_PAUSE_SECONDS = 0.05
_NOTICES_PER_READ = 64


class Session:
    """Sends one local client its segments and files. `_lock` orders what is sent, and guards the abandoned slots."""

    def __init__(self, connection: socket.socket, ram: RamTier) -> None:
        self.id = secrets.token_bytes(16)
        self._connection, self._ram = connection, ram
        self._shared: set[int] = set()
        self._files = 0
        self._abandoned: list[Slot] | None = []
        self._lock = threading.Lock()
        self._received = b""
        self.worker = LocalWorker()

    def share(self, segment: Segment) -> None:
        """Sends a segment unless the client has it. Raises OSError if the session is over."""
        with self._lock:
            if segment.number not in self._shared:
                notice = pack_notice(Notice.MAP, segment.number, len(segment.bytes))
                socket.send_fds(self._connection, [notice], [segment.descriptor])
                self._shared.add(segment.number)

    def announce(self, slot: Slot) -> None:
        """Lets the client map those pages now, while it waits for nothing."""
        with suppress(OSError):
            for segment, address, size in slot:
                self.share(segment)
                pages = address // PAGE_BYTES << 32 | size // PAGE_BYTES
                with self._lock:
                    self._connection.sendall(pack_notice(Notice.TOUCH, segment.number, pages))

    def share_file(self, descriptor: int) -> int:
        """Sends a descriptor, and returns the number that the client knows it by.

        Raises OSError if the session is over.
        """
        with self._lock:
            self._files += 1
            socket.send_fds(self._connection, [pack_notice(Notice.FILE, self._files, 0)], [descriptor])
            return self._files

    def withdraw(self, number: int) -> None:
        """Tells the client to unmap a segment, if it was sent that one."""
        with self._lock, suppress(OSError):
            if number in self._shared:
                self._shared.remove(number)
                self._connection.sendall(pack_notice(Notice.UNMAP, number, 0))

    def abandon(self, slot: Slot) -> None:
        """Keeps a slot out of use for as long as the client could still write to it."""
        with self._lock:
            if self._abandoned is not None:
                self._abandoned.append(slot)
                return
        self._ram.free(slot)

    def receive(self) -> list[int] | None:
        """Returns the ids of the live caches that the client has released, or None if the session is over."""
        try:
            data = self._connection.recv(NOTICE.size * _NOTICES_PER_READ)
        except OSError:
            return None
        received = self._received + data
        whole = len(received) // NOTICE.size * NOTICE.size
        notices, self._received = list(NOTICE.iter_unpack(received[:whole])), received[whole:]
        if not data or any(kind != Notice.RELEASE for kind, _, _ in notices):
            return None
        return [live_id for _, live_id, _ in notices]

    def end(self) -> None:
        """Closes the socket, and frees the slots that the client had abandoned."""
        with self._lock:
            abandoned, self._abandoned = self._abandoned or [], None
            self._connection.close()
        for slot in abandoned:
            self._ram.free(slot)


class Sessions:
    """Accepts sessions and notices their end, on one thread."""

    def __init__(self, ram: RamTier, live_rows: LiveRows) -> None:
        self._ram, self.live_rows = ram, live_rows
        self._sessions: dict[bytes, Session] = {}
        self._selector = selectors.DefaultSelector()
        ram.on_retire(self._withdraw)

    def get(self, session_id: bytes) -> Session | None:
        """Returns the session of that id, or None if it is unknown or has ended."""
        return self._sessions.get(session_id)

    def listen(self, path: Path) -> None:
        """Binds a side socket, replacing a stale one. The caller holds the lock on the address."""
        with suppress(FileNotFoundError):
            os.unlink(path)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(path))
        listener.listen(MAX_CONNECTIONS)
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ, listener)

    def start(self) -> None:
        """Starts the thread, once `listen` has bound every socket."""
        threading.Thread(target=self._run, name="kvstored-sessions", daemon=True).start()

    def _withdraw(self, number: int) -> None:
        for session in list(self._sessions.values()):
            session.withdraw(number)

    def _run(self) -> None:
        while True:
            try:
                self._serve_ready()
            except Exception:
                log.exception("a shared-memory session failed")
                time.sleep(_ACCEPT_PAUSE_SECONDS)

    def _serve_ready(self) -> None:
        for key, _ in self._selector.select():
            if isinstance(session := key.data, Session):
                released = session.receive()
                for live_id in released or ():
                    self.live_rows.release(session.worker, live_id)
                if released is None:
                    self._selector.unregister(key.fileobj)
                    self._sessions.pop(session.id).end()
                    self.live_rows.release_all(session.worker)
            else:
                try:
                    self._accept(key.data)
                except OSError:
                    time.sleep(_ACCEPT_PAUSE_SECONDS)  # As when descriptors have run out, which may last.

    def _accept(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        if len(self._sessions) >= MAX_CONNECTIONS:
            connection.close()  # The client streams instead.
            return
        connection.settimeout(_SEND_SECONDS)
        session = Session(connection, self._ram)
        self._sessions[session.id] = session
        self._selector.register(connection, selectors.EVENT_READ, session)
        halves = (int.from_bytes(half, "little") for half in (session.id[:8], session.id[8:]))
        connection.sendall(pack_notice(Notice.HELLO, *halves))
