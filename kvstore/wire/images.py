"""An image stands among the tokens as a run of one negative id. No hit ends inside such a run."""

import numpy as np
from numpy.typing import NDArray


def ends_inside_image(tokens: NDArray[np.int64], length: int) -> bool:
    """Returns True if a prefix of that length would cut an image's run of ids."""
    return bool(0 < length < len(tokens) and tokens[length] < 0 and tokens[length] == tokens[length - 1])


def before_image(tokens: NDArray[np.int64], length: int) -> int:
    """Returns the length, or the start of the image that it would end inside."""
    while ends_inside_image(tokens, length):
        length -= 1
    return length
