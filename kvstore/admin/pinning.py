"""Pin and unpin."""

from collections.abc import Iterator

from kvstore.admin.catalog import Catalog
from kvstore.engine.budgets import Budgets
from kvstore.engine.ssd_manager import SsdManager
from kvstore.engine.tiers import LocalTiers
from kvstore.format.clock import Clock
from kvstore.format.priority import LastUse
from kvstore.format.records import Record
from kvstore.matching.prompt import Prompt
from kvstore.ram.entries import Durability
from kvstore.retention.pins import Pins
from kvstore.v1 import kvstore_pb2 as pb


def pin(
    request: pb.PinRequest,
    *,
    catalog: Catalog,
    tiers: LocalTiers,
    pins: Pins,
    budgets: Budgets,
    ssd_manager: SsdManager,
    clock: Clock,
) -> pb.PinResponse:
    """Pins a target for some seconds and queues what only RAM has of it, or with 0 seconds releases it."""
    ram, tree = tiers.ram, tiers.tree()
    selection = catalog.select(request.target)

    def records() -> Iterator[Record]:
        for chain in selection.chains():
            if not selection.tokens:
                yield from tree.descendants(chain.root)
                continue
            prompt = Prompt(tree, chain, selection.tokens)
            # A get of these very tokens stops one short, which may be at an earlier checkpoint.
            for length in {prompt.longest(1, prompt.length), prompt.longest(1, prompt.length - 1)} - {0}:
                yield from (use.record for use in prompt.uses(length)[0])

    if not request.seconds:
        ssd_manager.check_present()
        return pb.PinResponse(bytes=pins.release([selection.pin_name, *([] if selection.tokens else selection.roots)]))
    if next(records(), None) is None:
        return pb.PinResponse()
    num_bytes = pins.pin(selection.pin_name, records(), request.seconds, budgets.pin_limit_bytes)
    if tiers.ssd:
        # A pin outlasts a restart, so what only RAM has is written. With an old stamp it could make no room.
        lacking = [
            each.key for each in records() if (entry := ram.entry(each.key)) and entry.durability != Durability.WRITTEN
        ]
        ram.touch(dict.fromkeys(lacking, LastUse(clock.now())))
        ram.queue.requeue(lacking)
    return pb.PinResponse(bytes=num_bytes)
