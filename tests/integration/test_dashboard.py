"""The dashboard: its guards over HTTP, and its page in headless Chromium."""

import http.client
import shutil
import subprocess
import threading
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

import tiny
from caches import plain
from harness import BIN
from kvstore_client.dashboard.server import Dashboard

HOSTILE = '<img src=x onerror="document.title=1">'
RULES = "Answer briefly, and cite the log. " * 20
# It is to reach nothing but the dashboard.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def test_only_its_own_page_with_the_token_gets_an_answer(daemon):
    daemon.store().put([1], plain([1]))
    with Dashboard(daemon.client(), 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        link = urlsplit(server.link)

        def status(method, path, body='{"model": "model"}', **headers):
            connection = http.client.HTTPConnection(link.netloc)
            connection.request(method, path, body if method == "POST" else None, headers)
            return connection.getresponse().status

        origin, evict = f"http://{link.netloc}", f"{link.path}evict"
        refused = [
            status("GET", "/"),
            status("GET", "/wrong/page.js"),
            status("GET", link.path, Host="elsewhere.test"),
            status("POST", "/evict", Origin=origin),
            status("POST", evict),
            status("POST", evict, Origin="http://127.0.0.1:1"),
            status("POST", evict, Origin="http://elsewhere.test", Host="elsewhere.test"),
        ]
        assert refused == [403] * 7
        assert [status("GET", link.path + name) for name in ("", "evict", "../server.py")] == [200, 404, 404]
        bodies = ("", "[]", "{}", '{"model": 1}', '{"model": "model", "prompt": ""}', '{"model": "\\ud800"}')
        assert [status("POST", evict, body, Origin=origin) for body in bodies] == [400] * 6
        once = urlsplit(server.one_time_link()).path
        assert [status("GET", once), status("GET", once)] == [303, 403]
        assert daemon.stats()["models"]
        assert (status("POST", evict, Origin=origin), daemon.stats()["models"]) == (200, [])
        server.shutdown()


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_from_an_empty_store_to_its_end(daemon, tmp_path):
    command = [BIN / "kvstore-cli", "dashboard", "--no-browser", "--address", daemon.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as dashboard, sync_playwright() as playwright:
        try:
            link = dashboard.stdout.readline().strip()
            assert {each.laddr.ip for each in psutil.Process(dashboard.pid).net_connections()} == {"127.0.0.1"}
            page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
            _use_the_page(page, link, daemon, tmp_path)
        finally:
            dashboard.terminate()
        expect(page.get_by_role("alert")).to_contain_text("This dashboard has ended")


def _use_the_page(page, link, daemon, folder):
    expect.set_options(timeout=30_000)
    requested, errors = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(link)
    expect(page.locator("#models")).to_contain_text("Nothing is stored yet")

    tiny.characters().save_pretrained(folder)
    store = daemon.store(HOSTILE)
    store.identity.tokenizer = str(folder)
    for minute in ("15", "16"):
        tokens = list(f"It is 09:{minute} {HOSTILE} {RULES}".encode())
        store.get(tokens)
        store.put(tokens, plain(tokens))
    store.get(tokens)
    page.reload()
    stats = daemon.stats()
    expect(page.locator("#tiles")).to_contain_text(f"{stats['tokens_reused'] / stats['tokens_asked']:.1%}")
    expect(page.locator("#history .asked").first).to_be_visible()
    expect(page.locator("#misses")).to_contain_text("A date or a time changes here")
    for part in ("#models", "#misses ins", "#prompts li li"):
        expect(page.locator(part)).to_contain_text(HOSTILE)
    assert (page.locator("img").count(), page.title()) == (0, "kvstore")

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2

    branch = page.locator("#prompts li li")
    branch.get_by_role("button", name="Pin", exact=True).click()
    expect(branch).to_contain_text("pinned")
    assert daemon.stats()["pinned_bytes"] > 0
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.locator("#models").get_by_role("button", name="Evict").click()
    page.once("dialog", lambda dialog: dialog.accept())
    branch.get_by_role("button", name="Evict").click()
    expect(page.locator("#prompts li")).to_have_count(1)
    assert [row.tokens for row in daemon.client().link.list(HOSTILE).prompts] == [len(tokens)]

    twin = daemon.store("twin")
    twin.identity.name, twin.identity.tokenizer = HOSTILE, str(folder)
    twin.put(tokens, plain(tokens))
    twins_id = daemon.stats()["models"][0]["id"]
    page.locator("#models tr", has_text=twins_id).locator("button.name").click()
    expect(page.locator("#models .selected")).to_contain_text(twins_id)
    page.once("dialog", lambda dialog: dialog.accept())
    page.locator("#prompts").get_by_role("button", name="Evict").click()
    expect(page.locator("#models button.name")).to_have_count(1)
    assert (store.lookup(tokens).longest, twin.lookup(tokens).longest) == (len(tokens), 0)

    daemon.stop()
    expect(page.get_by_role("alert")).to_contain_text("The daemon does not answer")
    daemon.start()
    expect(page.get_by_role("status")).to_have_text("Live")
    assert (errors, [url for url in requested if not url.startswith((link, "data:"))]) == ([], [])
