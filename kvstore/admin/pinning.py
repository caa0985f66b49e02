"""Pin and unpin."""

from collections.abc import Iterator

from kvstore.admin.catalog import Selection
from kvstore.engine.store import Store
from kvstore.format.priority import LastUse
from kvstore.format.records import Record
from kvstore.matching.prompt import Prompt
from kvstore.ram.entries import Durability
from kvstore.v1 import kvstore_pb2 as pb


def pin(store: Store, request: pb.PinRequest) -> pb.PinResponse:
    pins, tree = store.parts.pins, store.parts.tiers.tree()
    selection = Selection(store.parts, request.target)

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
        store.parts.ssd_manager.check_present()
        return pb.PinResponse(bytes=pins.release([selection.pin_name, *([] if selection.tokens else selection.roots)]))
    if next(records(), None) is None:
        return pb.PinResponse()
    num_bytes = pins.pin(selection.pin_name, records(), request.seconds, store.pin_limit_bytes)
    if store.parts.tiers.ssd:
        # A pin outlasts a restart, so what only RAM has is written. With an old stamp it could make no room.
        lacking = [
            each.key
            for each in records()
            if (entry := store.ram.entry(each.key)) and entry.durability != Durability.WRITTEN
        ]
        store.ram.touch(dict.fromkeys(lacking, LastUse(store.parts.clock.now())))
        store.ram.requeue(lacking)
    return pb.PinResponse(bytes=num_bytes)
