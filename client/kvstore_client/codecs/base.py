"""What a codec does: it takes one cache object apart, and builds it again."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from kvstore.wire.errors import InvalidInput

_BUFFER_STEP = 256


class Run(NamedTuple):
    """Maps `length` tokens from `position` on to the buffers' rows from `row` on."""

    position: int
    row: int
    length: int


@dataclass
class Parts:
    """Holds the arrays and settings of one cache object that a codec has taken apart. Nothing is copied."""

    offset: int | None = None
    """How many tokens it has seen, if it knows."""
    params: dict[str, int] = field(default_factory=dict)
    """What never changes for this layer. Caches whose params differ never share rows."""
    rows: dict[str, mx.array] = field(default_factory=dict)
    """Buffers with one row per token along `axis`."""
    axis: int = 2
    runs: list[Run] | None = None
    """Where the rows are. Default: token N in row N."""
    window: tuple[int, int] | None = None
    """(size, keep), if it needs only its first `keep` rows and its last `size - keep`."""
    scalars: dict[str, int] = field(default_factory=dict)
    arrays: dict[str, mx.array] = field(default_factory=dict)
    """State that cannot be cut by token."""
    stateful: bool = False
    """It can be restored only at a length where it was put. Set this with `arrays`."""
    extras: dict[str, mx.array] = field(default_factory=dict)
    """Arrays that come back only at this length, and that the layer can do without at others."""
    children: Sequence[Any] = ()


@dataclass(frozen=True)
class Stored:
    """Describes a layer that is being restored, for a codec's `place` and `build`."""

    length: int
    params: Mapping[str, int]
    scalars: Mapping[str, int]
    """Empty if no put ended at this length."""
    first_row: int
    """A window holds its kept rows and those from here on. 0 if it holds all."""
    room: int
    """Tokens that the caller is about to add."""
    like: Any = None


class Codec(ABC):
    """Converts the cache objects of one class to storable parts and back."""

    kind: str
    """Names the class in the store and on the wire."""
    fields: frozenset[str]
    """Every attribute that an object may have. One with others is refused."""

    def unknown_fields(self, cache: Any) -> set[str]:
        """Returns the attributes of `cache` that a round trip would lose."""
        return set(getattr(cache, "__dict__", ())) - self.fields

    @abstractmethod
    def take_apart(self, cache: Any, length: int) -> Parts:
        """Returns the parts of a cache of `length` tokens.

        Must not change `cache`. Raises InvalidInput for one that cannot be stored.
        """

    def place(self, stored: Stored) -> tuple[int, list[Run]]:
        """Returns how many rows the buffers get, and where each token's row goes. Raises ValueError on bad scalars."""
        capacity = -(-(stored.length + max(stored.room, 1)) // _BUFFER_STEP) * _BUFFER_STEP
        return capacity, [Run(0, 0, stored.length)]

    @abstractmethod
    def build(self, stored: Stored, arrays: Mapping[str, mx.array], children: list[Any]) -> Any:
        """Returns a cache object made from `arrays`, which holds the row buffers and the state by name."""


def check_single(cache: Any, arrays: Sequence[mx.array]) -> None:
    """Raises InvalidInput if the arrays hold a batch of more than one prompt."""
    if batch := max((array.shape[0] for array in arrays if array.ndim > 1 and array.shape[0] != 1), default=0):
        raise InvalidInput(
            f"this {type(cache).__name__} holds a batch of {batch} prompts; put each prompt's own cache instead"
        )


class AttributeCodec(Codec):
    """Stores the named attributes whole, at each length that is put. It suits any simple class."""

    def __init__(
        self, cls: type, *, arrays: Sequence[str], integers: Sequence[str] = (), kind: str | None = None
    ) -> None:
        """`arrays` may be None. An integer called "offset" is checked against the number of tokens."""
        self._cls, self._arrays, self._integers = cls, tuple(arrays), tuple(integers)
        self.kind, self.fields = kind or cls.__name__, frozenset((*arrays, *integers))

    def take_apart(self, cache: Any, length: int) -> Parts:
        arrays = {name: value for name in self._arrays if (value := getattr(cache, name)) is not None}
        scalars = {name: getattr(cache, name) for name in self._integers}
        return Parts(scalars.get("offset"), scalars=scalars, arrays=arrays, stateful=True)

    def build(self, stored: Stored, arrays: Mapping[str, mx.array], children: list[Any]) -> Any:
        if stored.scalars.get("offset", stored.length) != stored.length:
            raise ValueError("its offset is not its length")
        cache: Any = object.__new__(self._cls)
        for name in self._arrays:
            setattr(cache, name, arrays.get(name))
        for name in self._integers:
            setattr(cache, name, stored.scalars[name])
        return cache
