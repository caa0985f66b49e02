"""How much two runs of tokens have in common, wherever in them it stands."""

import numpy as np
from numpy.typing import NDArray

PASSAGE_TOKENS = 16
"""Unrelated texts share shorter runs by chance."""
_MULTIPLIERS = {1: 0x9E3779B97F4A7C15, 2: 0xC2B2AE3D27D4EB4F, 4: 0xD6E8FEB86659FD93, 8: 0xFF51AFD7ED558CCD}


def _passage_hashes(tokens: bytes) -> NDArray[np.uint64]:
    """Returns a hash of the passage that begins at each position. Each round doubles the tokens that one covers."""
    hashes = np.frombuffer(tokens, "<u8")
    for span, multiplier in _MULTIPLIERS.items():
        hashes = hashes[:-span] * np.uint64(multiplier) + hashes[span:]
    return hashes


def _count_covered(ours: NDArray[np.uint64], theirs: NDArray[np.uint64]) -> int:
    starts = np.flatnonzero(np.isin(ours, theirs))
    return int(np.minimum(np.diff(starts), PASSAGE_TOKENS).sum()) + PASSAGE_TOKENS if len(starts) else 0


def count_shared(first: bytes, second: bytes) -> int:
    """Returns how many tokens lie in passages that both have. What only one of them repeats counts once."""
    one, other = _passage_hashes(first), _passage_hashes(second)
    return min(_count_covered(one, other), _count_covered(other, one))
