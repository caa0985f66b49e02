"""Caps on what single models store."""

from contextlib import suppress
from typing import NamedTuple

from kvstore.format.interfaces import Notes


class Quota(NamedTuple):
    name: str
    """Kept with it, since the model may have nothing stored."""
    bytes: int


class Quotas:
    """By model id. Only the worker's thread changes them, and it replaces the whole table."""

    def __init__(self) -> None:
        self.by_id: dict[str, Quota] = {}
        self._notes: Notes | None = None

    def attach(self, notes: Notes | None) -> None:
        """Takes in those of a store that has been opened. None, when it is closed."""
        stored = {model_id: Quota(*quota) for model_id, *quota in (notes and notes.read_note("quotas")) or ()}
        self._notes, self.by_id = notes, stored | self.by_id
        if self.by_id != stored:
            with suppress(OSError):
                self._save(self.by_id)

    def _save(self, quotas: dict[str, Quota]) -> None:
        if self._notes:
            self._notes.write_note("quotas", [[model_id, *quota] for model_id, quota in quotas.items()])

    def set(self, model_id: str, quota: Quota) -> None:
        """A quota of 0 bytes is lifted. Raises OSError, and has then changed nothing."""
        quotas = {other: each for other, each in (self.by_id | {model_id: quota}).items() if each.bytes}
        self._save(quotas)
        self.by_id = quotas
