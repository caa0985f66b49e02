"""The usual reasons for which two prompts part, as their text shows them."""

import re
from typing import NamedTuple


class Cause(NamedTuple):
    """Names a reason for which two prompts diverge, with advice on avoiding it."""

    name: str
    advice: str


BILLING_HEADER = Cause(
    "billing_header",
    "A billing header changes with each request. For Claude Code, set CLAUDE_CODE_ATTRIBUTION_HEADER=0.",
)
CLOCK = Cause("clock", "A date or a time changes here. Leave it out, or move it to the end of the prompt.")
NONCE = Cause("nonce", "An id or a random value changes here. Leave it out, or move it to the end of the prompt.")
REORDERED_TOOLS = Cause("reordered_tools", "The tools come in another order. Sort them by name before sending them.")
REORDERED = Cause("reordered", "The same passages come in another order. Send them in a fixed one.")
EDITED = Cause("edited", "Something changed here, and the text after it did not. Move what changes to the end.")
NEW_TEXT = Cause("new_text", "The prompt goes on with other text, as a new question or chat does. Nothing to fix.")

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"
_WEEKDAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?"
_PATTERNS = {
    BILLING_HEADER: r"(?i)x-anthropic-billing-header:[^\n]*",
    CLOCK: (
        r"(?<!\d)\d{4}[-/]\d\d[-/]\d\d(?!\d)|\b\d\d?[./]\d\d?[./]\d{4}\b"
        r"|(?<!\d)\d?\d:\d\d(?::\d\d(?:\.\d+)?| ?[AaPp][Mm]\b)|(?<!\d)\d\d:\d\d"
        r"|\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b"
        rf"|\b{_WEEKDAY}(?:{_MONTH} +\d\d?,? \d{{4}}|\d\d? {_MONTH},? \d{{4}})|\b1[5-9]\d{{8}}(?:\d{{3}}|\.\d+)?\b"
    ),
    NONCE: (
        r"(?i)\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|(?<![0-9a-z])(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{6,}\b"
        r"|(?<![0-9a-z])(?=(?:[a-z]*\d){2})[0-9a-z]{12,}"
    ),
}
_ABOUT_TOOLS = re.compile(r'"(?:name|function|parameters|input_schema|description)"|<tools?>|declaration:|namespace ')


def _lies_across(pattern: str, text: str, position: int) -> bool:
    """The first character that differs is within a match."""
    return any(found.start() <= position < found.end() for found in re.finditer(pattern, text))


def cause_of(before: str, asked: str, stored: str, rejoins: bool, is_reordered: bool) -> Cause:
    """Returns the likely reason for which two prompts diverge.

    `asked` and `stored` each follow `before`, and differ in their first character.
    """
    for cause, pattern in _PATTERNS.items():
        # A header that only one of the two has is to blame as well.
        sides = any if cause == BILLING_HEADER else all
        if sides(_lies_across(pattern, before + side, len(before)) for side in (asked, stored)):
            return cause
    if is_reordered:
        return REORDERED_TOOLS if _ABOUT_TOOLS.search(before + asked) else REORDERED
    return EDITED if rejoins else NEW_TEXT
