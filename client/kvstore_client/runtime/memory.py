"""What a prompt will take of memory, and how much there is."""

import resource
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import psutil
from mlx.utils import tree_flatten

from kvstore.ram import memory
from kvstore.wire.limits import MIB
from kvstore_client.caching.cold_run import ColdRun
from kvstore_client.caching.settings import Settings
from kvstore_client.tensors.layers import Cache, is_ring, keeps_all_rows, leaves, size_of
from kvstore_client.tensors.room import capacity_for

# While a step runs there is the state before it, the state after it, and a checkpoint.
_COPIES_OF_STATE = 3
_COPIES_OF_A_WINDOW = 2
LEAST_BYTES_TO_CHECK = 64 * MIB
"""Less is not worth the check, and runs even beside a model that is over the GPU's limit by itself."""
SLACK_BYTES = 256 * MIB
"""For a step's activations, the slices that are being saved, and the stacks of new threads."""


class Supply(NamedTuple):
    """Says how many more bytes one limit allows."""

    name: str
    free_bytes: int
    most_bytes: int
    """If all else that counts against it, but for this process's own arrays, were freed."""
    is_shared_with_daemon: bool = False


def supplies() -> list[Supply]:
    """Returns what the machine, the GPU and the process's own limit have left. MLX's pool counts as free."""
    active, pool = mx.get_active_memory(), mx.get_cache_memory()
    found = [Supply("this machine", memory.available_bytes() + pool, memory.total_bytes() - active, True)]
    if working_set := mx.device_info().get("max_recommended_working_set_size"):
        found.append(Supply("the GPU", int(working_set) - active, int(working_set) - active))
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    if sys.platform == "linux" and limit != resource.RLIM_INFINITY:  # macOS does not hold mappings to it.
        left = limit - psutil.Process().memory_info().data + pool
        found.append(Supply("this process's limit", left, left))
    return found


def has_room(num_bytes: int) -> bool:
    """Returns whether that much more can be allocated now."""
    return num_bytes < LEAST_BYTES_TO_CHECK or all(each.free_bytes >= num_bytes + SLACK_BYTES for each in supplies())


def _row_bytes(layer: Any) -> int:
    named: Any = tree_flatten(layer.keys)  # Quantized keys are several arrays.
    return size_of([layer]) // int(named[0][1].shape[2])


@dataclass(frozen=True)
class Footprint:
    """Says how a model's cache grows with its tokens."""

    token_bytes: int
    """Of the layers that keep every row, before any quantizing."""
    windows: tuple[tuple[int, int], ...]
    """Each ring's size, and its bytes for one token."""
    state_bytes: int
    num_heads: int

    @classmethod
    def of(cls, cache: Cache, num_heads: int) -> "Footprint":
        """Reads the shapes of a cache that has taken a token. Nothing needs to have been computed."""
        token_bytes, state_bytes, windows = 0, 0, []
        for layer in leaves(cache):
            if is_ring(layer):
                windows.append((layer.max_size, _row_bytes(layer)))
            elif not keeps_all_rows(layer):
                state_bytes += size_of([layer])
            elif layer.keys is not None:
                token_bytes += _row_bytes(layer)
        return cls(token_bytes, tuple(windows), state_bytes, num_heads)

    def cache_bytes(self, length: int, cold: ColdRun, settings: Settings) -> int:
        """Returns the most that the cache of a prompt takes during its prefill."""
        rows = self.token_bytes * capacity_for(length)
        if settings.kv_bits and cold.float_end and cold.float_end < length:
            bits = settings.kv_bits + 32 / settings.kv_group_size  # A group has a scale and a bias of 16 bits.
            rows = max(int(rows * bits / 16), self.token_bytes * capacity_for(cold.float_end))
        windows = sum(min(size, length) * row_bytes for size, row_bytes in self.windows)
        return rows + _COPIES_OF_A_WINDOW * windows + _COPIES_OF_STATE * self.state_bytes

    def step_bytes(self, num_tokens: int, length: int, settings: Settings) -> int:
        """Returns the size of one layer's attention scores. Metal's fused kernel for float rows never holds them."""
        holds_scores = self.token_bytes and (settings.kv_bits or mx.default_device() == mx.cpu)
        return self.num_heads * num_tokens * length * 4 if holds_scores else 0
