"""Copies between the parts on the wire and the arrays of a cache, once, on several threads."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import Damage
from kvstore.wire.limits import MIB
from kvstore_client.codecs.base import Run
from kvstore_client.tensors.arrays import Bytes

STATE = -1
"""The track of a checkpoint's arrays. Each counts as a tensor with one row, for position 0."""

_TASK_BYTES = 8 * MIB


@functools.cache
def threads() -> ThreadPoolExecutor:
    """Returns the process's thread pool for copying and hashing, which is made on first use."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "kvstore-copy")


os.register_at_fork(after_in_child=threads.cache_clear)


@dataclass
class Tensor:
    """Describes one array of a cache as a matrix of bytes, with where each token's row lies in it."""

    outer: int
    row_bytes: int
    runs: Sequence[Run]
    matrix: Callable[[], Bytes]
    """Its buffer, of shape (outer, rows * row_bytes). Called on the caller's thread, just before use."""


Tracks = dict[int, list[Tensor]]


@dataclass
class Stretch:
    """Holds some bytes of one part, or several whole parts of one size that follow each other."""

    track: int
    start: int
    rows: int
    use: tuple[int, int]
    offset: int
    data: Bytes
    """Of shape (parts, bytes)."""

    @classmethod
    def of(cls, part: pb.Part, offset: int, data: Bytes) -> "Stretch":
        """Returns the stretch for `data`, which starts `offset` bytes into the part."""
        if part.state:
            return cls(STATE, 0, 1, (0, 1), offset, data[None])
        return cls(part.track, part.start, part.end - part.start, (part.use_start, part.use_end), offset, data[None])


def check_parts(tracks: Tracks, parts: Sequence[pb.Part], complete: bool) -> None:
    """Raises Damage unless each part has the size of its rows; with `complete`, unless they fill every buffer."""
    token_bytes = {track: sum(t.outer * t.row_bytes for t in tensors) for track, tensors in tracks.items()}
    used: dict[int, list[tuple[int, int]]] = {track: [] for track in tracks}
    for part in parts:
        stretch = Stretch.of(part, 0, np.empty(0, np.uint8))
        within = stretch.start <= stretch.use[0] < stretch.use[1] <= stretch.start + stretch.rows
        if not within or part.size != stretch.rows * token_bytes.get(stretch.track, 0):
            raise Damage("a part's size disagrees with its rows")
        used[stretch.track].append(stretch.use)
    if not complete:
        return
    for track, tensors in tracks.items():
        for runs in {tuple(tensor.runs) for tensor in tensors if tensor.outer * tensor.row_bytes}:
            wanted = _joined([(run.position, run.position + run.length) for run in runs])
            if _joined(used[track]) != wanted:
                raise Damage("the parts do not add up to the cache's rows")


def _joined(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def leased_stretches(
    tracks: Tracks, parts: Sequence[pb.Part], lease: pb.Lease, segment: Callable[[int], Any]
) -> list[Stretch]:
    """Returns views of a lease's spans in shared memory, as stretches.

    Blocks at even distances in a segment become one stretch, which NumPy copies in one call per tensor.
    """
    seams = {track: {run.position for t in tensors for run in t.runs} for track, tensors in tracks.items()}
    series: list[list[pb.Span]] = []
    open_series: dict[int, list[pb.Span]] = {}
    for span in lease.spans:
        part = parts[span.part]
        whole = span.size == part.size and (part.use_start, part.use_end) == (part.start, part.end)
        if part.state or not whole or any(part.start < seam < part.end for seam in seams[part.track]):
            series.append([span])
            continue
        run = open_series.get(part.track)
        if (
            run
            and (span.segment, span.size, part.start) == (run[-1].segment, run[-1].size, parts[run[-1].part].end)
            and part.start not in seams[part.track]
            and span.address > run[-1].address
            and (len(run) == 1 or span.address - run[-1].address == run[1].address - run[0].address)
        ):
            run.append(span)
        else:
            open_series[part.track] = [span]
            series.append(open_series[part.track])
    stretches = []
    for run in series:
        first = run[0]
        step = run[1].address - first.address if len(run) > 1 else first.size
        data: Bytes = np.ndarray((len(run), first.size), np.uint8, segment(first.segment), first.address, (step, 1))
        stretches.append(Stretch.of(parts[first.part], first.offset, data[0]))
        stretches[-1].data = data
    return stretches


def _rectangles(low: int, high: int, width: int) -> Iterator[tuple[int, int, int, int]]:
    """A flat range of a matrix as (top, bottom, left, right): a broken line, whole lines, a broken line."""
    while low < high:
        top, left = divmod(low, width)
        if left or high - low < width:
            bottom, right = top + 1, min(width, left + high - low)
        else:
            bottom, right = top + (high - low) // width, width
        yield top, bottom, left, right
        low += (bottom - top) * (right - left)


def _pairs(tensor: Tensor, before: int, matrix: Bytes, stretch: Stretch) -> Iterator[tuple[Bytes, Bytes]]:
    """Views of one shape on the tensor and on the wire. `before` is the bytes a token has in earlier tensors."""
    row, (count, size) = tensor.row_bytes, stretch.data.shape
    width, base = stretch.rows * row, stretch.rows * before - stretch.offset
    if count > 1:
        run = next(run for run in tensor.runs if run.position <= stretch.start < run.position + run.length)
        left = (run.row + stretch.start - run.position) * row
        wire: Bytes = stretch.data[:, base : base + tensor.outer * width].reshape(count, tensor.outer, width)
        yield matrix[:, left : left + count * width].reshape(tensor.outer, count, width), wire.swapaxes(0, 1)
        return
    for top, bottom, left, right in _rectangles(max(-base, 0), min(size - base, tensor.outer * width), width):
        begin = base + top * width + left
        wire = stretch.data[0, begin : begin + (bottom - top) * (right - left)].reshape(bottom - top, -1)
        for position, first_row, length in tensor.runs:
            low = max(left, (max(position, stretch.use[0]) - stretch.start) * row)
            high = min(right, (min(position + length, stretch.use[1]) - stretch.start) * row)
            if low < high:
                shift = (first_row - position + stretch.start) * row
                yield matrix[top:bottom, low + shift : high + shift], wire[:, low - left : high - left]


def _run(pairs: list[tuple[Bytes, Bytes]], into_cache: bool) -> None:
    for cache, wire in pairs:
        if into_cache:
            cache[...] = wire
        else:
            wire[...] = cache


def copy(tracks: Tracks, stretches: Sequence[Stretch], into_cache: bool) -> None:
    """Copies the stretches into the cache's tensors, or the other way without `into_cache`.

    It goes array by array, in tasks of a few MiB.
    """
    running: list[Future[None]] = []
    task: list[tuple[Bytes, Bytes]] = []
    task_bytes = 0
    try:
        for track, tensors in tracks.items():
            on_track = [stretch for stretch in stretches if stretch.track == track]
            # In bytes per token, so that a small piece skips the tensors that it does not reach.
            low = min((stretch.offset / stretch.rows for stretch in on_track), default=0)
            high = max(((s.offset + s.data.shape[1]) / s.rows for s in on_track), default=0)
            after = 0
            for tensor in tensors:
                before, after = after, after + tensor.outer * tensor.row_bytes
                if before == after or after <= low or before >= high:
                    continue
                matrix = tensor.matrix()
                for stretch in on_track:
                    for pair in _pairs(tensor, before, matrix, stretch):
                        task.append(pair)
                        task_bytes += pair[0].size
                    if task_bytes >= _TASK_BYTES:
                        running.append(threads().submit(_run, task, into_cache))
                        task, task_bytes = [], 0
        _run(task, into_cache)
    finally:
        wait(running)  # No lease is given back while a thread still copies.
    for future in running:
        future.result()
