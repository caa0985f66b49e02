"""A put that ends where an automatic checkpoint stands gives that one its role."""

from contextlib import suppress

from kvstore.engine.disk import Disk
from kvstore.engine.tiers import LocalTiers
from kvstore.retention import rules
from kvstore.retention.holds import Hold, Holds
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage


class Roles:
    """A change is owed until the SSD has it, and the put's hold keeps thinning away for as long."""

    def __init__(self, tiers: LocalTiers, disk: Disk, holds: Holds) -> None:
        self._tiers, self._disk, self._holds = tiers, disk, holds
        self.owed: dict[Hold, tuple[bytes, pb.Checkpoint.Role]] = {}

    def end_put(self, hold: Hold, key: bytes, role: pb.Checkpoint.Role) -> None:
        """Takes the hold over."""
        stored = self._tiers.tree().find(key)
        if stored and rules.role_after_put(stored.checkpoint().role, role) != stored.checkpoint().role:
            self.owed[hold] = key, role
        else:
            self._holds.release(hold)

    def write(self) -> bool:
        """A chore of the worker's. What fails stays owed."""
        tiers = self._tiers
        for hold, (key, role) in self.owed.copy().items():
            with suppress(Damage, OSError):
                stored = tiers.tree().find(key)
                if stored and not stored.lost:
                    role = rules.role_after_put(stored.checkpoint().role, role)
                    tiers.ram.restate(stored.with_role(role))
                    if tiers.ssd:
                        tiers.ssd.set_role(key, role)
                if not self._disk.problem:
                    del self.owed[hold]
                    self._holds.release(hold)
        return False
