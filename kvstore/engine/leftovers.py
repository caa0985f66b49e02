"""Superseded state leaves RAM at once. Each turn makes more, and it would fill any budget."""

from kvstore.engine.tiers import LocalTiers
from kvstore.format.interfaces import Pinned
from kvstore.retention.put_guards import PutGuards


def clear_leftovers(tiers: LocalTiers, pinned: Pinned, guards: PutGuards) -> bool:
    """Takes the windows and state that conversations have left behind out of RAM. What the SSD has stays there.

    For the disk thread. It returns False, since what a running put counts on can wait for the next round.
    """
    with guards.watching() as puts:
        # Without an SSD, the earlier checkpoints that a conversation keeps have no other place.
        superseded = tiers.ram.superseded(only_stale=tiers.ssd is None)
        if records := [record for record in superseded if record.key not in pinned]:
            with guards.removing(records, puts) as unguarded:
                tiers.ram.remove_superseded(record.key for record in unguarded)
    return False
