"""Finds out whether a prefix is plain or encrypted, and sets up a new one."""

import logging
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvstore.shared import names
from kvstore.shared.bucket import NEEDS_THE_EXTRA, Bucket
from kvstore.shared.keys import KEY_BYTES, KeyFile
from kvstore.shared.objects import Objects
from kvstore.wire.errors import Damage, InvalidInput, Unavailable
from kvstore.wire.limits import KIB
from kvstore.wire.options import NO_KEY, KeyOption
from kvstore.wire.text import printable

if TYPE_CHECKING:
    from kvstore.shared.encryption import Encryption

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SharedConfig:
    """Says where the shared tier is, and where its key is."""

    url: str
    config_folder: Path
    key: KeyOption = None


class Prefix:
    """Opens a prefix in the format that it has. Once it is open, nothing in the bucket changes that.

    The bucket is not trusted with the choice: it can keep this daemon out, but cannot make one that expects encryption
    go without. `_opening` lets one thread try at a time.
    """

    def __init__(self, config: SharedConfig) -> None:
        self._bucket = Bucket(config.url)
        self.url = self._bucket.url
        self.key_file = None if config.key == NO_KEY else KeyFile(self.url, config.config_folder, config.key)
        self.objects: Objects | None = None
        """None until it has been opened."""
        self._new_key = os.urandom(KEY_BYTES)
        self._opening = threading.Lock()

    def open(self) -> Objects:
        """Returns the prefix's objects. Raises Unavailable if the bucket is away, or this daemon may not use it."""
        with self._opening:
            if self.objects is None:
                try:
                    self.objects = Objects(self._bucket, self._choose_encryption())
                except InvalidInput as error:
                    raise Unavailable(str(error)) from None
                except ImportError:
                    raise Unavailable(f"encryption {NEEDS_THE_EXTRA}") from None
                except OSError as error:
                    raise Unavailable(f"cannot keep or read the key to {self.url}: {error}") from None
            return self.objects

    def _has_objects(self, top: str) -> bool:
        return next(self._bucket.listing(top), None) is not None

    def _choose_encryption(self) -> "Encryption | None":
        # A lifecycle rule may have deleted the key's id, which is the oldest object.
        is_encrypted = self._accepted_key_id() is not None or self._has_objects(names.ENCRYPTED_TOP)
        if self.key_file is None:
            if is_encrypted:
                raise InvalidInput(f"{self.url} is encrypted, so `--shared-key {NO_KEY}` needs another prefix")
            return None
        if is_encrypted or not self._has_objects(names.TOP):
            return self._encryption(self.key_file, is_new=not is_encrypted)
        if self.key_file.expects_encryption():
            raise InvalidInput(
                f"{self.url} holds plain objects, and this machine expects it to be encrypted; "
                f"use a new prefix, or `--shared-key {NO_KEY}` if it is meant to be plain"
            )
        return None

    def _accepted_key_id(self) -> str | None:
        """Returns the id of the key that the first daemon chose, or None if the prefix has none."""
        if self._bucket.modified(names.KEY_ID) is None:
            return None
        try:
            with self._bucket.read(names.KEY_ID, KIB) as stored:
                return stored.reader.read(min(stored.size, KIB)).decode(errors="replace")
        except (FileNotFoundError, Damage):
            return None

    def _propose(self, key_id: str) -> None:
        """Makes a key the prefix's own, unless it has one. Of two daemons that do so at once, the bucket takes one."""
        self._bucket.create(names.KEY_ID, key_id.encode())

    def _encryption(self, key_file: KeyFile, is_new: bool) -> "Encryption":
        from kvstore.shared.encryption import Encryption  # Its library comes with the s3 extra.

        if key_file.read() is None:
            if is_new:
                key_id = Encryption(self._new_key).key_id
                key_file.write_draft(self._new_key, key_id)
                self._propose(key_id)
            self._keep_new_key_if_accepted(key_file)
        try:
            key_file.note_encryption()
        except OSError as error:  # A config folder may be read-only, with the key put there by its owner.
            log.debug("cannot note that the prefix is encrypted: %s", error)
        key = key_file.read()
        if key is None:
            raise InvalidInput(
                f"{self.url} is encrypted, and this machine lacks the key, so it works locally; "
                f"copy the key file that `kvstore-cli status` names on another machine to {key_file.path}"
            )
        encryption = Encryption(key)
        self._check_key(key_file, encryption.key_id)
        return encryption

    def _keep_new_key_if_accepted(self, key_file: KeyFile) -> None:
        if (accepted := self._accepted_key_id()) and key_file.settle_drafts(accepted):
            log.warning(
                "%s is new, and is encrypted with a new key; copy %s to the same place on each of the other machines, "
                "as with `scp -p`, and keep it private",
                printable(self.url),
                printable(str(key_file.path)),
            )

    def _check_key(self, key_file: KeyFile, key_id: str) -> None:
        """Raises InvalidInput if the prefix has another key. If it has none, it gets this one."""
        if (accepted := self._accepted_key_id()) is None:
            self._propose(key_id)
            accepted = self._accepted_key_id()
        if accepted != key_id:
            raise InvalidInput(
                f"{self.url} is encrypted with another key than the one in {key_file.path}, so this machine works "
                "locally; replace that file with the one that `kvstore-cli status` names on another machine"
            )
