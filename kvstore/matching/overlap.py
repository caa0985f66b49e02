"""How much of a prompt's rest had been computed in stored prompts that part from it, wherever in them it stands."""

import heapq
import itertools

import numpy as np
from numpy.typing import NDArray

from kvstore.format.records import Record
from kvstore.matching.prompt import Prompt
from kvstore.wire.limits import BLOCK_TOKENS, TOKEN_BYTES

_PASSAGE_TOKENS = 16  # Unrelated texts share shorter runs by chance,
_LEAST_SHARE = 0.05  # and unrelated code a few lines.
_MULTIPLIERS = {1: 0x9E3779B97F4A7C15, 2: 0xC2B2AE3D27D4EB4F, 4: 0xD6E8FEB86659FD93, 8: 0xFF51AFD7ED558CCD}
_READ_FOR_EACH_TOKEN = 4

_Hashes = NDArray[np.uint64]


def _passage_hashes(tokens: bytes) -> _Hashes:
    """Returns a hash of the passage that begins at each position. Each round doubles the tokens that one covers."""
    hashes = np.frombuffer(tokens, "<u8")
    for span, multiplier in _MULTIPLIERS.items():
        hashes = hashes[:-span] * np.uint64(multiplier) + hashes[span:]
    return hashes


def _count_covered(is_shared: NDArray[np.bool_]) -> int:
    starts = np.flatnonzero(is_shared)
    return int(np.minimum(np.diff(starts), _PASSAGE_TOKENS).sum()) + _PASSAGE_TOKENS if len(starts) else 0


def _stored_passages(prompt: Prompt, wanted: _Hashes) -> tuple[_Hashes, NDArray[np.bool_]]:
    """Returns the passages of the blocks past the fork, and which of them are among the sorted `wanted`.

    Many chats may lie there. It reads on where it last found something, and no more than a few times what is wanted.
    """
    order, hashes, found = itertools.count(), [], []
    waiting: list[tuple[int, int, Record, bytes]] = []
    for block in prompt.blocks_at_fork():
        waiting.append((0, next(order), block, block.tokens[prompt.matched % BLOCK_TOKENS * TOKEN_BYTES :]))
    for _ in range(_READ_FOR_EACH_TOKEN * len(wanted) // BLOCK_TOKENS + 4):
        if not waiting:
            break
        blocks_in_vain, _, block, tokens = heapq.heappop(waiting)
        hashes.append(_passage_hashes(tokens))
        found.append(wanted.take(np.searchsorted(wanted, hashes[-1]), mode="clip") == hashes[-1])
        blocks_in_vain = 0 if found[-1].any() else blocks_in_vain + 1
        lead_in = tokens[-(_PASSAGE_TOKENS - 1) * TOKEN_BYTES :]
        for child in prompt.blocks_after(block.key) if block.is_anchor else ():
            heapq.heappush(waiting, (blocks_in_vain, -next(order), child, lead_in + child.tokens))
    return np.concatenate([wanted[:0], *hashes]), np.concatenate([np.zeros(0, bool), *found])


def count_repeated(prompt: Prompt) -> int:
    """Returns how many of the tokens after `matched` lie in passages that stored prompts have after it too."""
    asked = _passage_hashes(prompt.tokens[prompt.matched * TOKEN_BYTES :])
    if not len(asked):
        return 0
    stored, is_wanted = _stored_passages(prompt, np.sort(asked))
    # What the prompt repeats within itself was computed only as often as it is stored.
    shared = min(_count_covered(np.isin(asked, stored[is_wanted])), _count_covered(is_wanted))
    return shared if shared >= _LEAST_SHARE * min(len(asked), len(stored)) else 0
