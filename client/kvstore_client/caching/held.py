"""Lets a server tell whether text that it keeps of a request has since been evicted."""

from dataclasses import dataclass, field

import numpy as np

from kvstore_client.caching.scope import Scope
from kvstore_client.tokens import Tokens


@dataclass(eq=False)
class HeldTokens:
    """Holds a request's tokens as the store knows them. The model's thread adds those of the reply."""

    scope: Scope
    prompt: Tokens
    reply: list[int] = field(default_factory=list)

    def ids(self) -> Tokens:
        """Returns the prompt and the reply so far."""
        return np.concatenate([self.prompt, np.array(self.reply, self.prompt.dtype)])
