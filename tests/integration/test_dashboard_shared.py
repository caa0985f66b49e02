"""The dashboard's page, for a daemon that has a shared tier."""

from browsers import NEEDS_BROWSER, Browser
from caches import prompt
from team import ONE_SEAWEED

pytestmark = [NEEDS_BROWSER, ONE_SEAWEED]


def test_the_shared_tier_has_a_row_and_the_dialog_says_that_it_keeps_its_copy(team, tmp_path):
    tokens = prompt(600)
    team.upload(tokens)
    daemon, objects = team.join(), team.paths()
    assert daemon.store().get(tokens).tier == "shared"
    with Browser(tmp_path) as browser, browser.showing(daemon) as page:
        page.await_text("#tiers", "599 from the shared tier")
        assert "0 B up, " in page.text("#tiers") and " 0 B down" not in page.text("#tiers")
        page.await_count("#conversations .id", 1)
        model, conversation = page.text("#models .id"), page.text("#conversations .id")
        page.button("Evict", "#conversations li").click()
        page.await_text("dialog[open]", "The shared tier keeps its copy")
        assert page.text("dialog .command") == f"kvstore-cli evict {model} --prompt {conversation} --shared"
        page.button("Evict", "dialog").click()
        page.await_text("#notices", "The shared tier keeps its copy")
        page.await_count("#conversations .id", 0)
    assert team.paths() == objects
