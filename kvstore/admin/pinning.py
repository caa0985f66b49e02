"""Pin and unpin."""

import time
from collections.abc import Iterator

from kvstore.admin.catalog import Catalog, Selection
from kvstore.admin.conversations import Conversation, tips_among
from kvstore.engine.budgets import Budgets
from kvstore.engine.ssd_manager import SsdManager
from kvstore.engine.tiers import LocalTiers
from kvstore.format.clock import Clock
from kvstore.format.priority import LastUse
from kvstore.format.records import Kind, Record
from kvstore.matching.conversations import tag_of
from kvstore.matching.prompt import Prompt
from kvstore.matching.tree import Tree
from kvstore.ram.entries import Durability
from kvstore.retention.pins import Pins
from kvstore.v1 import kvstore_pb2 as pb


def _lengths_to_keep(prompt: Prompt) -> set[int]:
    """A get of these very tokens stops one short, which may be at an earlier checkpoint."""
    return {prompt.longest(1, prompt.length), prompt.longest(1, prompt.length - 1)} - {0}


def _records(tree: Tree, selection: Selection) -> Iterator[Record]:
    if not selection.tokens:
        yield from (record for chain in selection.chains() for record in tree.descendants(chain.root))
    for prompt in selection.latest_prompts():
        for length in _lengths_to_keep(prompt):
            yield from (use.record for use in prompt.uses(length)[0])


def _needed_by_others(tree: Tree, keys: list[bytes], conversation_id: bytes) -> Iterator[bytes]:
    """Yields those of a pin's keys that lie along the pinned tips of other conversations."""
    records = {record.key: record for record in filter(None, map(tree.find, keys))}
    paths = {key: record.path for key, record in records.items() if record.kind == Kind.BLOCK}
    cells: dict[bytes, set[bytes]] = {}  # By parent, the tokens that stay pinned there.
    for tip in tips_among(tree, paths, paths):
        block = records[tip] if tag_of(records[tip]).conversation != conversation_id else None
        while block and block.kind == Kind.BLOCK and block.tokens not in cells.setdefault(block.parent, set()):
            cells[block.parent].add(block.tokens)
            block = records.get(block.parent)
    for key, record in records.items():
        cell = cells.get(key if record.kind == Kind.ROOT else record.parent, set())
        if record.path_tokens in cell or any(tokens.startswith(record.path_tokens) for tokens in cell):
            yield key


def _release_conversation(tree: Tree, conversation: Conversation, pins: Pins) -> int:
    """Releases its own pins, and takes it out of its model's. Returns the bytes released."""
    before = pins.pinned_bytes
    for name, pin in pins.items():
        if any(held.name == name and held.is_of_model for held in conversation.pins):
            pins.narrow(name, set(_needed_by_others(tree, list(pin.sizes), conversation.id)))
    pins.release(held.name for held in conversation.pins if not held.is_of_model)
    return max(before - pins.pinned_bytes, 0)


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
    if not request.seconds:
        ssd_manager.check_present()
        if selection.conversation:
            return pb.PinResponse(bytes=_release_conversation(tree, selection.conversation, pins))
        return pb.PinResponse(bytes=pins.release([selection.pin_name, *([] if selection.tokens else selection.roots)]))
    if next(_records(tree, selection), None) is None:
        return pb.PinResponse()
    seconds = request.seconds
    if request.never_shortens and (earlier := dict(pins.items()).get(selection.pin_name)):
        seconds = max(seconds, int(earlier.until - time.time()))
    num_bytes = pins.pin(selection.pin_name, _records(tree, selection), seconds, budgets.pin_limit_bytes)
    if tiers.ssd:
        # A pin outlasts a restart, so what only RAM has is written. With an old stamp it could make no room.
        entries = filter(None, (ram.entry(record.key) for record in _records(tree, selection)))
        lacking = [entry.record.key for entry in entries if entry.durability != Durability.WRITTEN]
        ram.touch(dict.fromkeys(lacking, LastUse(clock.now())))
        ram.queue.requeue(lacking)
    response = pb.PinResponse(bytes=num_bytes, until=time.time() + seconds)
    if selection.conversation:
        reach = max((length for prompt in selection.latest_prompts() for length in _lengths_to_keep(prompt)), default=0)
        response.tokens = min(reach, selection.conversation.latest_turn[-1].end)
    return response
