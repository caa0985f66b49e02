"""What an engine's own code keeps between steps, such as the last prompt's positions or a table of results.

It follows from the inputs and from code that counts, so it does not count itself.
"""

import types
from collections.abc import Callable

from kvstore_client.identity import source
from kvstore_client.identity.packages import is_stock, package_of

_ANY_CLASS = ""
# mlx-vlm's loops set the positions. The others hold the lazy original of rows that are read from a file.
_KNOWN = ("_position_ids", "_rope_deltas", "no_chunked_prefill", "_source_weight", "_source_embedding")


class Scratch:
    """Collects the globals that stock code writes as it runs, and the private attributes that mlx-vlm's does.

    Until it has been shown the code, it takes all of mlx-vlm's private attributes for scratch.
    """

    def __init__(self, earlier: "Scratch | None" = None) -> None:
        self.globals: set[tuple[int, str]] = set(earlier.globals) if earlier else set()
        self._attributes: set[tuple[str, str]] = set(earlier._attributes) if earlier else set()
        """Each with the name of the class whose method writes it on `self`."""
        self._tests: dict[type, Callable[[str], bool] | None] = {}
        self._is_informed = earlier is not None

    def note(self, function: types.FunctionType) -> None:
        """Takes in what a function that the model can run writes."""
        module = function.__globals__.get("__name__")
        *scopes, name = function.__code__.co_qualname.split(".")
        if not is_stock(module) or name in ("__init__", "__post_init__"):
            return
        for write in source.read(function.__code__).writes:
            if write.owner is None:
                value = function.__globals__.get(write.name)
                if not (isinstance(value, types.ModuleType | type)):  # As in `np.append(...)`.
                    self.globals.add((id(function.__globals__), write.name))
            elif write.name.startswith("_") and package_of(module) == "mlx_vlm":
                self._attributes.add((scopes[0] if scopes and write.owner == "self" else _ANY_CLASS, write.name))

    def covers(self, other: "Scratch") -> bool:
        """Returns True if a survey that left out this scratch has left out just what the other holds."""
        has_guessed = not self._is_informed and any(self._tests.values())
        return not has_guessed and self.globals == other.globals and self._attributes == other._attributes

    def test_for(self, cls: type) -> Callable[[str], bool] | None:
        """Returns a function that tells which attributes of a class's instances are scratch, or None if none is."""
        try:
            return self._tests[cls]
        except KeyError:
            return self._tests.setdefault(cls, self._new_test(cls))

    def _new_test(self, cls: type) -> Callable[[str], bool] | None:
        if not any(package_of(base.__module__) == "mlx_vlm" for base in cls.__mro__):
            return None
        if not self._is_informed:
            return lambda name: str(name).startswith("_")
        owners = {_ANY_CLASS, *(base.__name__ for base in cls.__mro__)}
        return frozenset([*_KNOWN, *(name for owner, name in self._attributes if owner in owners)]).__contains__

    def is_computed_in_init(self, cls: type) -> bool:
        """Returns True if the class's `__init__` works out some scratch, so that its code has to count instead."""
        is_scratch, code = self.test_for(cls), getattr(vars(cls).get("__init__"), "__code__", None)
        if not (self._is_informed and is_scratch and code):
            return False
        return any(is_scratch(write.name) and not write.is_literal for write in source.read(code).writes)
