"""The shared tier's fixtures."""

import pytest

import seaweed
from team import Team


@pytest.fixture(scope="session")
def weed():
    """It takes 15 seconds to start, so its tests are marked `ONE_SEAWEED`."""
    if not seaweed.AVAILABLE:
        pytest.skip("it needs SeaweedFS (`weed`) on the PATH")
    with seaweed.Seaweed() as server:
        yield server


@pytest.fixture
def team(request, weed, start_daemon, monkeypatch):
    """A new prefix. Its parameter is the daemons' `--shared-key`."""
    for name, value in weed.env.items():
        monkeypatch.setenv(name, value)
    team = Team(weed, start_daemon, getattr(request, "param", None))
    with team.cleanups:
        yield team
