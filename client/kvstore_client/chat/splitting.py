"""Splits a model's output into reasoning, text and tool calls as it arrives."""

import re
from collections.abc import Callable

from kvstore_client.chat.calls import CallReader
from kvstore_client.chat.events import Event, Reasoning, Text
from kvstore_client.chat.formats import ReplyFormat, Section
from kvstore_client.chat.request import ChatRequest, ToolChoice
from kvstore_client.chat.scanning import Marks

_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")

Transitions = dict[Section, dict[str, Section]]


def _after_gap(gap: str, mark: str, target: Section) -> dict[str, Section]:
    """Makes a mark take with it as much as the model wrote of the template's whitespace."""
    return {gap[index:] + mark: target for index in range(len(gap) + 1)}


def _transitions(form: ReplyFormat, reads_calls: bool) -> Transitions:
    table: Transitions = {section: dict(form.transitions.get(section, {})) for section in Section}
    if form.is_harmony:
        return table
    if form.reasoning:
        table[Section.TEXT][form.reasoning[0]] = Section.REASONING
        table[Section.REASONING] |= _after_gap(form.gaps.after_reasoning, form.reasoning[1], Section.TEXT)
    if form.calls and reads_calls:
        if not any(Section.CALL in edges.values() for edges in table.values()):
            for section in (Section.TEXT, Section.REASONING):
                table[section] |= _after_gap(form.gaps.before_call, form.calls.start, Section.CALL)
        table[Section.CALL][form.calls.end] = Section.TEXT
    return table


class Splitter:
    """Sends the events that a reply's text amounts to. They are the same however the text is cut into pieces."""

    def __init__(self, form: ReplyFormat, request: ChatRequest, send: Callable[[Event], None]) -> None:
        self._form, self._send = form, send
        reads_calls = request.tool_choice is not ToolChoice.NONE
        self._calls = CallReader(form.calls, request, send) if form.calls and reads_calls else None
        self._transitions = _transitions(form, reads_calls)
        self._marks = {section: Marks(edges) for section, edges in self._transitions.items()}
        self.section = form.first
        self._edges, self._scanner = self._transitions[form.first], self._marks[form.first]
        self._held = ""
        """It may be the beginning of a mark."""
        self._gap = form.gaps.before_reasoning if form.first is Section.REASONING else ""
        """The template's whitespace that is still to be skipped."""
        self._blank: list[str] | None = None
        """The whitespace since a call, which counts only if text follows."""
        self._header: list[str] = []
        self._call_start = ""
        self._has_text = request.continues_last_message

    @property
    def has_calls(self) -> bool:
        """Says whether a whole call has been sent."""
        return self._calls is not None and self._calls.count > 0

    def feed(self, text: str) -> None:
        """Takes more of the reply."""
        self._held += text
        while self._held:
            while self._gap and self._held:
                is_skipped = self._held[0] == self._gap[0]
                self._gap, self._held = (self._gap[1:], self._held[1:]) if is_skipped else ("", self._held)
            before, mark, self._held = self._scanner.split(self._held)
            if before:
                self._write(before)
            if mark is None:
                return
            self._cross(mark)

    def finish(self, is_cut_short: bool) -> None:
        """Sends whatever was held back."""
        if self._held:
            self._write(self._held)
        if self.section is Section.CALL:
            self._end_call("", is_cut_short)
        elif self.section is Section.HEADER and not is_cut_short:
            header = "".join(self._header)
            if header and "<|" not in header:  # The model has answered with no header at all.
                self._send(Text(header))

    def _write(self, text: str) -> None:
        if self.section is Section.TEXT:
            self._write_text(text)
        elif self.section is Section.REASONING:
            self._send(Reasoning(text))
        elif self.section is Section.CALL and self._calls:
            self._calls.feed(text)
        else:
            self._header.append(text)

    def _write_text(self, text: str) -> None:
        if self._blank is not None:
            self._blank.append(text)
            if text.isspace():
                return
            text, self._blank = "".join(self._blank), None
        self._has_text = self._has_text or not text.isspace()
        self._send(Text(text))

    def _is_quoted(self, target: Section) -> bool:
        """Says whether a mark is one that the model is writing about."""
        if self.section is Section.CALL:
            return self._calls is not None and self._calls.is_in_string and not self._form.is_harmony
        return self.section is Section.TEXT and target is Section.REASONING and self._has_text

    def _cross(self, mark: str) -> None:
        source, target, name = self.section, self._edges[mark], None
        if self._is_quoted(target):
            self._write(mark)
            return
        if source is Section.CALL:
            self._end_call(mark if target is Section.TEXT else "")
        elif source is Section.HEADER:
            header, self._header = "".join(self._header), []
            if self._form.is_harmony and (recipient := _RECIPIENT.search(header)):
                target, name, mark = Section.CALL, recipient[1], ""
            elif self._form.is_harmony and "analysis" in header:
                target = Section.REASONING
        if target is Section.CALL and self._calls:
            self._calls.begin(name)
            self._call_start = mark
        elif target is Section.CALL:
            target = Section.TEXT
            self._held = mark + self._held
        elif (source, target) == (Section.TEXT, Section.REASONING):
            self._gap = self._form.gaps.before_reasoning
        elif (source, target) == (Section.REASONING, Section.TEXT):
            self._gap = self._form.gaps.before_text
        self.section, self._edges, self._scanner = target, self._transitions[target], self._marks[target]

    def _end_call(self, mark: str, is_cut_short: bool = False) -> None:
        assert self._calls
        if self._calls.end(is_cut_short):
            self._blank = []
        elif text := self._call_start + self._calls.text + mark:
            self._write_text(text)
