"""The verbs of people who look after the store: list, evict, pin, check and stats."""
