"""An image stands among the tokens as a run of one negative id. No hit ends inside such a run."""

import numpy as np
from numpy.typing import NDArray

TOKENS_THAT_GO_WITH_AN_IMAGE = 32
"""Its marks, and a caption or the header of its message. They are dropped with it."""


def ends_inside_image(tokens: NDArray[np.int64], length: int) -> bool:
    """Returns True if a prefix of that length would cut an image's run of ids."""
    return bool(0 < length < len(tokens) and tokens[length] < 0 and tokens[length] == tokens[length - 1])


def before_image(tokens: NDArray[np.int64], length: int) -> int:
    """Returns the length, or the start of the image that it would end inside."""
    while ends_inside_image(tokens, length):
        length -= 1
    return length


def is_shortly_before_image(ids: NDArray[np.int64], length: int) -> bool:
    """Returns True if text follows that many tokens, but no more than goes with the image after it."""
    following = ids[length : length + TOKENS_THAT_GO_WITH_AN_IMAGE + 1]
    return bool((following < 0).any() and following[0] >= 0)
