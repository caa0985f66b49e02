"""The usual reasons for which two prompts part, as their text shows them."""

import enum
import functools
import re
from dataclasses import dataclass

from kvstore_client.dates import DAY_AND_MONTH, MONTH, NUMERIC_DATE, YEAR_AFTER
from kvstore_client.insight.places import Place, has_reply, next_place, place_after


class Cause(enum.StrEnum):
    """Names a reason for which two prompts diverge."""

    BILLING_HEADER = enum.auto()
    CLOCK = enum.auto()
    NONCE = enum.auto()
    OTHER_FOLDER = enum.auto()
    TOOL_ADDED = enum.auto()
    TOOL_REMOVED = enum.auto()
    TOOL_CHANGED = enum.auto()
    REORDERED_TOOLS = enum.auto()
    REORDERED = enum.auto()
    REASONING_DROPPED = enum.auto()
    REPLY_REWRITTEN = enum.auto()
    RESULT_CHANGED = enum.auto()
    COMPACTION = enum.auto()
    NEW_CHAT = enum.auto()
    EDITED = enum.auto()
    NEW_TEXT = enum.auto()


_NEARBY_CHARS = 400
_LAST_WORDS_CHARS = 80

_WEEKDAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?"
_BILLING_HEADER = r"(?i)x-anthropic-billing-header:[^\n]*"
_CLOCK = (
    rf"(?<!\d){NUMERIC_DATE}"
    r"|(?<!\d)\d?\d:\d\d(?::\d\d(?:\.\d+)?| ?[AaPp][Mm]\b)|(?<!\d)\d\d:\d\d"
    # One digit for the hour also fits a verse or a score, unless it stands alone or after a word for time.
    r"|(?:(?i:\b(?:is|it's|at|time|now|today|currently|clock))\W+|[^\w ] *)\d:[0-5]\d\b"
    r"|\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b"
    rf"|\b{_WEEKDAY}{DAY_AND_MONTH}{YEAR_AFTER}?|\b{MONTH} \d{{4}}"
    r"|\b1[5-9]\d{8}(?:\d{3}|\.\d+)?\b"
)
_NONCE = (
    r"(?i)\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|(?<![0-9a-z])(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{6,}\b"
    r"|(?<![0-9a-z])(?=(?:[a-z]*\d){2})[0-9a-z]{12,}"
)
_PATH = r"(?<![\w:/<.])~?/[\w.@-]+(?:/(?:[\w.@-]| (?=[A-Z]))*)+"
_ABOUT_TOOLS = r'"(?:name|function|parameters|input_schema|description)"'
_TOOLS_BEGIN = r"\s*(?:# Tools|Calls to these tools|<\|tool>|<tools>|\[AVAILABLE_TOOLS\])"
_BETWEEN_TOOLS = (
    r'(?:"function": \{"name": "[\w.-]*|\}\}\n<?|declaration:[\w.-]*|<tool\|><?\|?t?|</function>\n<?'
    r"|<function>\n<name>[\w.-]*|(?:=> any;|functions \{)\s*(?://.{0,30})?)\Z"
)
_REASONING = r"<(?:seed:)?think>|<\|channel>thought|<\|channel\|>analysis|\[THINK\]"
_REASONING_END = r"\s*(?:</(?:seed:)?think>|<channel\|>|\[/THINK\])"
_SUMMARY = (
    r"(?is)\b(?:summar(?:y|i[sz]e)|compact(?:ion|ed))\b.{0,200}\b(?:conversation|session|context|so far)\b"
    r"|\b(?:conversation|session|context)\b.{0,200}\b(?:summary|compact(?:ion|ed))\b|What did we do so far"
    r"|produced a summary"
)


@dataclass(frozen=True)
class Fork:
    """Holds the text around the point where a prompt parts from a stored one."""

    before: str
    asked: str
    stored: str
    """Both follow `before`, and they differ in their first character."""
    ending: str
    """How the prompt that was asked for ends."""
    rejoins: bool
    asked_recurs: bool
    """What the prompt has next, the stored one has later."""
    stored_recurs: bool

    @functools.cached_property
    def place(self) -> Place:
        return place_after(self.before)

    @property
    def nearby(self) -> str:
        return self.before[-_NEARBY_CHARS:]

    @property
    def ends_system_prompt(self) -> bool:
        """Returns True if the two differ only in the system prompt's last words."""
        following = {next_place(side[:_LAST_WORDS_CHARS]) for side in (self.asked, self.stored)}
        return following in ({Place.USER}, {Place.TOOLS}) and self.place in (Place.SYSTEM, Place.UNKNOWN)

    def sides_within(self, pattern: str, slack: int = 0) -> list[bool]:
        """Says for the asked and the stored side whether it parts within a match, or up to `slack` after one."""
        at = len(self.nearby)
        return [
            any(found.start() <= at < found.end() + slack for found in re.finditer(pattern, self.nearby + side))
            for side in (self.asked[:_NEARBY_CHARS], self.stored[:_NEARBY_CHARS])
        ]

    def is_within(self, pattern: str) -> bool:
        """Returns True if the two part within a match that both have, though one may end there."""
        return any(self.sides_within(pattern)) and all(self.sides_within(pattern, slack=1))


def _drops_reasoning(fork: Fork) -> bool:
    if fork.sides_within(_REASONING) == [False, True]:
        return True
    is_left_empty = [bool(re.match(_REASONING_END, side)) for side in (fork.asked, fork.stored)] == [True, False]
    return is_left_empty and bool(re.search(rf"(?:{_REASONING})\s*\Z", fork.nearby))


def _in_tools(fork: Fork) -> Cause:
    if fork.asked_recurs and fork.stored_recurs:
        return Cause.REORDERED_TOOLS
    if fork.asked_recurs == fork.stored_recurs or not re.search(_BETWEEN_TOOLS, fork.nearby):
        return Cause.TOOL_CHANGED
    return Cause.TOOL_ADDED if fork.stored_recurs else Cause.TOOL_REMOVED


def _value_that_varies(fork: Fork) -> Cause | None:
    if any(fork.sides_within(_BILLING_HEADER)):  # One that only one of the two has is to blame as well.
        return Cause.BILLING_HEADER
    patterns = {Cause.OTHER_FOLDER: _PATH, Cause.CLOCK: _CLOCK, Cause.NONCE: _NONCE}
    return next((cause for cause, pattern in patterns.items() if fork.is_within(pattern)), None)


def cause_of(fork: Fork) -> Cause:
    """Returns the likely reason for which two prompts diverge."""
    if _drops_reasoning(fork):
        return Cause.REASONING_DROPPED
    if fork.place in (Place.REPLY, Place.RESULT):
        if not fork.rejoins:
            return Cause.NEW_TEXT
        return Cause.REPLY_REWRITTEN if fork.place == Place.REPLY else Cause.RESULT_CHANGED
    if cause := _value_that_varies(fork):
        return cause
    if fork.place == Place.TOOLS:
        return _in_tools(fork)
    has_tools, had_tools = fork.sides_within(_TOOLS_BEGIN)
    if has_tools != had_tools and fork.rejoins:
        if had_tools and re.search(_SUMMARY, fork.ending):  # Some agents ask for the summary without their tools.
            return Cause.COMPACTION
        return Cause.TOOL_ADDED if has_tools else Cause.TOOL_REMOVED
    is_first_message = fork.place == Place.USER and not has_reply(fork.before)
    summary = fork.asked + fork.ending if is_first_message else fork.asked
    if fork.place != Place.SYSTEM and re.search(_SUMMARY, summary) and not re.search(_SUMMARY, fork.stored):
        return Cause.COMPACTION
    if fork.asked_recurs and fork.stored_recurs:
        is_of_tools = re.search(_ABOUT_TOOLS, fork.nearby + fork.asked[:_NEARBY_CHARS])
        return Cause.REORDERED_TOOLS if is_of_tools else Cause.REORDERED
    if is_first_message and fork.rejoins and next_place(fork.asked) in (Place.USER, Place.SYSTEM):
        return Cause.NEW_CHAT
    return Cause.EDITED if fork.rejoins or fork.ends_system_prompt else Cause.NEW_TEXT
