"""A put that ends where an automatic checkpoint stands gives that one its role."""

from contextlib import suppress

from kvstore.engine.ssd_manager import SsdManager
from kvstore.engine.tiers import LocalTiers
from kvstore.retention import rules
from kvstore.retention.put_guards import PutGuard, PutGuards
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage


class RoleChanges:
    """Gives stored checkpoints the roles of later puts.

    A change is pending until the SSD has it, and the put's guard keeps pruning away for as long.
    """

    def __init__(self, tiers: LocalTiers, ssd_manager: SsdManager, guards: PutGuards) -> None:
        self._tiers, self._ssd_manager, self._guards = tiers, ssd_manager, guards
        self.pending: dict[PutGuard, tuple[bytes, pb.Checkpoint.Role]] = {}

    def end_put(self, guard: PutGuard, key: bytes, role: pb.Checkpoint.Role) -> None:
        """Takes over a put's guard, and releases it at once unless the checkpoint's role must change."""
        stored = self._tiers.tree().find(key)
        if stored and rules.role_after_put(stored.checkpoint().role, role) != stored.checkpoint().role:
            self.pending[guard] = key, role
        else:
            self._guards.release(guard)

    def write(self) -> bool:
        """Applies the pending changes, as a maintenance step of the disk thread. What fails stays pending."""
        tiers = self._tiers
        for guard, (key, role) in self.pending.copy().items():
            with suppress(Damage, OSError):
                stored = tiers.tree().find(key)
                if stored and not stored.lost:
                    role = rules.role_after_put(stored.checkpoint().role, role)
                    tiers.ram.update_record(stored.with_role(role))
                    if tiers.ssd:
                        tiers.ssd.set_role(key, role)
                if not self._ssd_manager.problem:
                    del self.pending[guard]
                    self._guards.release(guard)
        return False
