"""Turns a tool call into JSON while it is still being written. The libraries' parsers take only whole calls."""

import json
import re
from collections.abc import Callable
from typing import Any

from kvstore_client.chat.scanning import Marks

GEMMA_QUOTE = '<|"|>'

_LONGEST_HEADER_CHARS = 512


def to_json(value: Any) -> str:
    """Returns a value's JSON, as chat templates write it."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _escaped(text: str) -> str:
    return to_json(text)[1:-1]


class ArgumentStream:
    """Reads a call that has no known way to stream, and so gives nothing before its end."""

    name: str | None = None
    is_in_string = False
    """A mark that would end the call is then a part of an argument."""
    _held = ""
    _has_given_up = False

    def feed(self, text: str) -> str:
        """Takes more of the call, and returns more of its arguments' JSON."""
        if self._has_given_up:
            return ""
        self._held += text
        pieces = []
        while not self._has_given_up and (piece := self._step()) is not None:
            pieces.append(piece)
        return "".join(pieces)

    def _step(self) -> str | None:
        """Takes something from the held text and returns its JSON, or returns None to wait for more."""
        self._has_given_up = True
        return None

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._held):
            self._held = self._held[found.end() :]
        elif len(self._held) > _LONGEST_HEADER_CHARS:
            self._has_given_up = True
        return found


class JsonArguments(ArgumentStream):
    """Reads `{"name": ..., "arguments": {...}}`, or the arguments alone if the name is known already."""

    _HEADER = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*(?=\{)')
    _SYNTAX = re.compile(r'\\.?|["{}]', re.DOTALL)

    def __init__(self, name: str | None = None) -> None:
        self.name, self._depth = name, 0

    def _step(self) -> str | None:
        if self.name is None:
            if not (header := self._take(self._HEADER)):
                return None
            self.name = header[1]
        if not self._depth:
            self._held = self._held.lstrip()
            if not self._held.startswith("{"):
                self._has_given_up = bool(self._held)
                return None
        end = len(self._held)
        for found in self._SYNTAX.finditer(self._held):
            if found[0] == "\\":
                end = found.start()
            elif found[0] == '"':
                self.is_in_string = not self.is_in_string
            elif found[0] in "{}" and not self.is_in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    end, self._has_given_up = found.end(), True
                    break
        piece, self._held = self._held[:end], self._held[end:]
        return piece or None


class GemmaArguments(ArgumentStream):
    """Reads Gemma 4's `call:name{key:<|"|>text<|"|>}`."""

    _HEADER = re.compile(r"\s*call:([^\s{]+)(?=\{)")
    _SYNTAX = re.compile(r'\s*(?:(<\|"\|>)|([][{},:])|([^][{},:<\s][^][{},:<]*)(?=([]},:])))')
    _QUOTE = Marks([GEMMA_QUOTE])

    def _step(self) -> str | None:
        if self.name is None:
            if not (header := self._take(self._HEADER)):
                return None
            self.name = header[1]
        if self.is_in_string:
            text, quote, self._held = self._QUOTE.split(self._held)
            self.is_in_string = quote is None
            return _escaped(text) + ('"' if quote else "") or None
        if not (found := self._take(self._SYNTAX)):
            return None
        quote, punctuation, word, after = found.groups()
        if quote:
            self.is_in_string = True
            return '"'
        if punctuation:
            return punctuation + (" " if punctuation in ",:" else "")
        return to_json(word.strip()) if after == ":" else word.strip()


class XmlArguments(ArgumentStream):
    """Reads Qwen's `<function=name><parameter=key>value</parameter></function>`. Only strings stream."""

    _HEADER = re.compile(r"\s*<function=([^\s<>]+)>")
    _NEXT = re.compile(r"\s*(?:<parameter=([^\s<>]+)>(?:\n|(?=[^\n]))|</function>)")
    _END = Marks(["\n</parameter>", "</parameter>"])

    def __init__(self, parse: Callable[[str], Any], is_string: Callable[[str, str], bool]) -> None:
        self._parse, self._is_string = parse, is_string
        self._key: str | None = None
        self._value: list[str] = []
        self._has_arguments = self._is_streaming = self._may_stream = False

    def _step(self) -> str | None:
        if self.name is None:
            if not (header := self._take(self._HEADER)):
                return None
            self.name = header[1]
            return "{"
        if self._key is not None:
            return self._more_of_value()
        if not (found := self._take(self._NEXT)):
            return None
        if found[1] is None:
            self._has_given_up = True
            return "}"
        separator = ", " if self._has_arguments else ""
        self._key, self._value, self._may_stream = found[1], [], self._is_string(self.name, found[1])
        self._has_arguments = self.is_in_string = True
        return f"{separator}{to_json(self._key)}: "

    def _more_of_value(self) -> str | None:
        text, end, self._held = self._END.split(self._held)
        piece = ""
        if self._is_streaming:
            piece = _escaped(text)
        elif text:
            self._value.append(text)
            # The parser reads the word null as JSON's, whatever the type.
            if self._may_stream and len(value := "".join(self._value)) > len("null"):
                self._is_streaming, piece = True, '"' + _escaped(value)
        if end is None:
            return piece or None
        piece += '"' if self._is_streaming else self._whole_value()
        self._key, self._is_streaming, self.is_in_string = None, False, False
        return piece

    def _whole_value(self) -> str:
        value = "".join(self._value)
        call = f"<function={self.name}>\n<parameter={self._key}>\n{value}\n</parameter>\n</function>"
        try:
            ((_, arguments),) = self._parse(call)
            return to_json(arguments[self._key])
        except (ValueError, KeyError):
            return to_json(value)  # It is not of its type. The client can tell the model so.
