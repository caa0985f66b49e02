"""Tokens asked and reused, and the time that this saved."""

import datetime
from dataclasses import astuple, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Savings:
    """Counts tokens asked and reused, and the seconds that the reuse saved."""

    tokens_asked: int = 0
    tokens_reused: int = 0
    seconds_saved: float = 0.0

    def __add__(self, other: "Savings") -> "Savings":
        return Savings(
            self.tokens_asked + other.tokens_asked,
            self.tokens_reused + other.tokens_reused,
            self.seconds_saved + other.seconds_saved,
        )


def _local_day() -> int:
    return datetime.date.today().toordinal()


@dataclass(frozen=True)
class Tally:
    """Sums savings in all, and on the last day that had any."""

    in_all: Savings = field(default_factory=Savings)
    day: int = 0
    that_day: Savings = field(default_factory=Savings)

    def today(self) -> Savings:
        """Returns today's savings, which are none if the last were on an earlier day."""
        return self.that_day if self.day == _local_day() else Savings()

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.in_all + other.in_all, _local_day(), self.today() + other.today())

    @classmethod
    def of_now(cls, savings: Savings) -> "Tally":
        """Returns a tally of savings that were made today."""
        return cls(savings, _local_day(), savings)

    def dump(self) -> Any:
        """Returns it as nested tuples, for msgpack."""
        return astuple(self)

    @classmethod
    def load(cls, dumped: Any) -> "Tally":
        """Rebuilds one from what `dump` returned."""
        in_all, day, that_day = dumped
        return cls(Savings(*in_all), day, Savings(*that_day))
