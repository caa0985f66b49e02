"""Which part of a chat some text stands in, going by the marks that common templates write."""

import enum
import re


class Place(enum.Enum):
    """Names a part of a chat's prompt."""

    UNKNOWN = enum.auto()
    SYSTEM = enum.auto()
    TOOLS = enum.auto()
    USER = enum.auto()
    REPLY = enum.auto()
    RESULT = enum.auto()


def _header(roles: str) -> str:
    openers = r"<\|im_start\|>|<\|turn>|<start_of_turn>|<\|start\|>|<\|start_header_id\|>"
    return rf"(?:{openers})(?:{roles})|<[|\uff5c](?i:{roles})[|\uff5c]>|\[(?:{roles})\]"


_MARKS = {
    Place.SYSTEM: _header("system|developer") + r"|</tools>|\} // namespace|\[/AVAILABLE_TOOLS\]",
    Place.TOOLS: r'<tools>\n|\{"type": "function"|<function>|<\|tool>|namespace functions \{|=> any;',
    Place.USER: _header("user") + r"|\[INST\]",
    Place.REPLY: _header("assistant|model") + r"|\[/INST\]|<tool_response\|>",
    Place.RESULT: _header("tool|ipython|functions|observation") + r"|<\|?tool_response>|\[TOOL_RESULTS\]",
}
_ANY_MARK = re.compile("|".join(f"(?P<{place.name}>{marks})" for place, marks in _MARKS.items()))
_PREAMBLE = (Place.UNKNOWN, Place.SYSTEM, Place.TOOLS)


def place_after(text: str) -> Place:
    """Returns the part of a chat in which this text ends."""
    place = Place.UNKNOWN
    for mark in _ANY_MARK.finditer(text):
        found = Place[str(mark.lastgroup)]
        if found != Place.TOOLS or place in _PREAMBLE:  # A message may quote a tool.
            place = found
    return place


def has_reply(text: str) -> bool:
    """Returns True if a reply begins in this text."""
    return bool(re.search(_MARKS[Place.REPLY], text))


def next_place(text: str) -> Place:
    """Returns the part of a chat that the first mark in this text opens."""
    mark = _ANY_MARK.search(text)
    return Place[str(mark.lastgroup)] if mark else Place.UNKNOWN
