"""What the eviction of one prompt or conversation removes, and what it does to the pins."""

from collections.abc import Container, Sequence

from kvstore.admin.catalog import Catalog, Selection
from kvstore.format.records import Kind, Record
from kvstore.matching.prompt import Prompt
from kvstore.retention import erasure, pin_names
from kvstore.retention.conversation_ends import Evicted
from kvstore.retention.erasure import Erasure
from kvstore.retention.pins import Pins


class PromptEviction:
    """Plans the eviction of a target that has tokens. If those are a conversation's latest, all of that goes."""

    def __init__(self, selection: Selection, catalog: Catalog, pins: Pins) -> None:
        self.selection, self._pins = selection, pins
        conversations = catalog.conversations_of(selection)
        tips = [tip.key for each in conversations for tip in each.tips]
        starts = {each.id: each.tips[0].tag.start for each in conversations}
        self._evicted = Evicted(starts, tips) if conversations else None
        self._own_pins = {pin_names.for_conversation(each.id) for each in conversations}

    def _others(self, prompt: Prompt) -> Container[bytes]:
        """Returns the keys that are pinned for other prompts."""
        end = prompt.checkpoint_at(prompt.length) or prompt.block_at(prompt.length - 1)
        end_key = end.key if end else prompt.chain.root.key
        others = (
            pin for name, pin in self._pins.items() if not (name in self._own_pins or self._is_of_whole_model(name))
        )
        return {key for pin in others if end_key not in pin.sizes for key in pin.sizes}

    def _is_of_whole_model(self, name: bytes) -> bool:
        return pin_names.is_of_whole_model(name, self.selection.model_id, self.selection.scope)

    def own_records(self, prompt: Prompt) -> list[Record]:
        """Returns the whole records that go from one chain, children first."""
        return erasure.own_records(prompt, self._evicted, self._others(prompt))

    def plan(self, spared: Sequence[Record] = ()) -> list[Erasure]:
        """Plans it down to the token, chain by chain. The `spared` records are left over from an earlier attempt."""
        return [Erasure(prompt, self._evicted, self._others(prompt), spared) for prompt in self.selection.prompts()]

    def release_pins(self, records: Sequence[Record]) -> None:
        """Releases the pins whose prompts go with these records. What is left of those would pin other chats' rows."""
        gone, ended = {record.key for record in records if record.kind == Kind.CHECKPOINT}, set(self._own_pins)
        for name, pin in self._pins.items():
            if not (gone.isdisjoint(pin.sizes) or self._is_of_whole_model(name)):
                held = filter(None, map(self.selection.tree.find, pin.sizes))
                last = max(held, key=lambda record: (record.kind, record.end), default=None)
                if last and last.key in gone:
                    ended.add(name)
        self._pins.drop(ended)
