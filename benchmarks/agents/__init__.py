"""Real coding agents through a scripted day, on kvstore and on its peers. `make agents` runs it."""
