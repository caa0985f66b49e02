"""Fixtures that need MLX."""

import pytest

from team import Team


@pytest.fixture
def team(request, weed, start_daemon, monkeypatch):
    """A new prefix. Its parameter is the daemons' `--shared-key`."""
    for name, value in weed.env.items():
        monkeypatch.setenv(name, value)
    team = Team(weed, start_daemon, getattr(request, "param", None))
    with team.cleanups:
        yield team
