"""This machine's key to one prefix, in a private file."""

import glob
import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from kvstore.wire.errors import InvalidInput

KEY_BYTES = 32
_KEY = re.compile(f"[0-9a-fA-F]{{{2 * KEY_BYTES}}}")
_MAX_FILE_BYTES = 4096


class KeyFile:
    """Reads and makes the key of one prefix, and remembers that it is encrypted. Its methods raise OSError.

    A new key waits in a draft until the bucket has accepted it. So a daemon that loses the race to be first is left
    with no key, and one that is killed while it wins finds its key again.
    """

    def __init__(self, url: str, config_folder: Path, named: Path | None) -> None:
        stem = f"shared-{hashlib.sha256(url.encode()).hexdigest()[:12]}"
        self.path = named or config_folder / f"{stem}.key"
        self._is_named = named is not None
        self._note = config_folder / f"{stem}.encrypted"

    def expects_encryption(self) -> bool:
        """Returns True if this machine has been given a key to the prefix, or has ever found it encrypted."""
        return self._is_named or os.path.lexists(self.path) or self._note.exists()

    def note_encryption(self) -> None:
        """Remembers that the prefix is encrypted, for a later start that lacks the key or its option."""
        if not self._note.exists():
            self._note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._note.touch(0o600)

    def read(self) -> bytes | None:
        """Returns the key, or None if there is no file. Raises InvalidInput, which never quotes the file."""
        try:
            with self.path.open("rb") as file:
                mode, content = os.fstat(file.fileno()).st_mode, file.read(_MAX_FILE_BYTES)
        except FileNotFoundError:
            return None
        if mode & 0o077:
            raise InvalidInput(f"others can open the key in {self.path}; run `chmod 600` on it")
        text = content.decode("utf-8-sig", errors="replace").strip()
        if not _KEY.fullmatch(text):
            raise InvalidInput(f"{self.path} is not a key, which is one line of {2 * KEY_BYTES} hexadecimal digits")
        return bytes.fromhex(text)

    def _draft(self, key_id: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{key_id}.draft")

    def write_draft(self, key: bytes, key_id: str) -> None:
        """Saves a new key durably, beside the file."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(self._draft(key_id), os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            file.write(f"{key.hex()}\n")
            file.flush()
            os.fsync(file.fileno())
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)  # Or a power cut could take the file's name, and with it the only copy of the key.
        finally:
            os.close(folder)

    def settle_drafts(self, accepted_id: str) -> bool:
        """Makes the draft with that id the key, and deletes the others. Returns True if there was such a draft."""
        has_won = False
        for draft in self.path.parent.glob(f"{glob.escape(self.path.name)}.*.draft"):
            with suppress(FileNotFoundError):  # Another daemon of this user may be doing the same.
                if draft.name == f"{self.path.name}.{accepted_id}.draft":
                    draft.rename(self.path)
                    has_won = True
                else:
                    draft.unlink()
        return has_won
