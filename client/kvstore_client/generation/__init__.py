"""One prompt on its way through a model, and the conversations that stay in the worker between turns."""
