"""The dashboard's page in a browser, on real daemons."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

import byte_tokenizers
import gated
from browsers import IS_WEBKIT, NEEDS_BROWSER, Browser
from caches import plain
from harness import BIN, Daemon, until
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.text import format_size
from kvstore_client.insight.conversations import find_conversations
from servers import assistant, system, user

pytestmark = [NEEDS_BROWSER, pytest.mark.xdist_group("browser")]

HOSTILE = '<img src=x onerror="document.title=1">'
RULES = " ".join(f"Rule {number} says {number * 7919 % 1000} times no." for number in range(12))
LONG_NAME = "some-publisher/A-Model-With-A-Long-Name-235B-A22B-Instruct-2507-4bit-DWQ"
ROWS = "#conversations li[data-key]"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture(scope="module")
def open_store(tmp_path_factory):
    tokenizer = byte_tokenizers.save(tmp_path_factory.mktemp("tokenizer"))

    def open_store(site, name, salt=None):
        store = site.client().for_id(name, salt=salt)
        store.identity.tokenizer = tokenizer
        return store

    return open_store


def ask(store, *texts):
    for text in texts:
        tokens = list(text.encode())
        store.get(tokens)
        store.put(tokens, plain(tokens, layers=1, width=2))


def note(number):
    """No two begin alike, so asking for one is no use of another."""
    return f"{chr(ord('0') + number)} is note {number:02}."


@pytest.fixture(scope="module")
def full(open_store):
    """15 groups of misses of one model; and 75 conversations of another, of which the oldest is pinned."""
    with Daemon() as daemon:
        for number in range(15):
            ask(
                open_store(daemon, "clocks", f"salt {number}"),
                *(f"{RULES} At 9:0{n} in {number}. {RULES}" for n in "56"),
            )
        store = open_store(daemon, LONG_NAME)
        ask(store, note(0))
        store.pin(list(note(0).encode()), expires="1h")
        ask(store, *map(note, range(1, 75)))
        yield daemon


def all_pages(page, nav, selector, step):
    """Presses Next until the end, and returns the texts that it passed."""
    page.await_text(nav, "1\N{EN DASH}")
    texts = page.texts(selector)
    for first in range(step + 1, int(page.text(f"{nav} .note").split()[-1]) + 1, step):
        page.button("Next", nav).click()
        page.await_text(f"{nav} .note", f"{first}\N{EN DASH}")
        texts += page.texts(selector)
    return texts


def test_every_conversation_and_every_miss_can_be_reached(browser, full):
    with browser.showing(full) as page:
        page.await_text("#conversation-pages", "of 75")
        assert all_pages(page, "#conversation-pages", ".ending bdi", 10) == [note(n) for n in reversed(range(75))]
        assert len(set(all_pages(page, "#miss-pages", "#misses ins", 5))) == 15

        page.find("#search").send_keys("NOTE 3")
        page.await_text("#conversation-pages", "1\N{EN DASH}10 of 10")
        assert page.texts(".ending bdi") == [note(n) for n in reversed(range(30, 40))]
        page.find("#pinned").click()
        page.await_text("#conversations", "None of the 75 matches.")
        page.find("#search").send_keys(Keys.BACKSPACE * 6)
        page.await_text("#conversations", note(0))
        assert (len(page.texts(ROWS)), "Pinned until" in page.text(ROWS)) == (1, True)


@pytest.mark.parametrize("width", [390, 900])
def test_a_narrow_window_cuts_nothing_off(browser, full, width):
    with browser.showing(full, width) as page:
        page.await_count(ROWS, 10)
        page.button("Evict", "#models li", LONG_NAME).click()
        page.await_text("dialog[open]", "75 conversations")
        boxes = page.boxes("button, input, select, ins, del, .id, .opening, .pin, dialog")
        assert [box for box in boxes if not 0 <= box[0] < box[2] <= width] == []
        overflowing = """
        return [...document.querySelectorAll("html, body :not(input, select)")]
          .filter((each) => each.clientWidth && each.scrollWidth > each.clientWidth + 1).map((each) => each.outerHTML);
        """
        assert page.run(overflowing) == []
        assert page.text("#misses ins").startswith("6 in ")


def tab_to(page, name):
    for _ in range(40):
        page.press(Keys.TAB)
        if page.focus == name:
            return
    raise AssertionError(f"Tab never reached {name}")


def test_the_keyboard_alone_keeps_its_place_through_updates(browser, in_process, open_store):
    site = in_process()
    store = open_store(site, "model")
    ask(store, *map(note, range(25)))
    with browser.showing(site, 900) as page:
        page.await_count(ROWS, 10)
        assert page.run("return document.querySelectorAll('[title]').length") == 0
        tab_to(page, "Search the conversations' text")
        page.press("no")
        ask(store, note(25))
        page.await_text("#conversation-pages", "of 26")
        page.press("te")
        tab_to(page, "Next")
        page.press(Keys.ENTER)
        page.await_text("#conversation-pages", "11\N{EN DASH}20")
        its_id = page.texts("#conversations .id")[5]
        tab_to(page, f"Pin {its_id}")
        place = page.boxes(":focus")
        assert page.run("return scrollY") > 0

        ask(store, note(26), note(27))
        ask(open_store(site, "another model"), "It adds a row above.")
        page.update()
        page.await_text("#conversation-pages", "11\N{EN DASH}20 of 28")
        page.await_count("#models li", 2)
        assert (page.focus, page.find("#search").get_property("value")) == (f"Pin {its_id}", "note")
        assert page.boxes(":focus")[0] == pytest.approx(place[0], abs=1)

        page.press(Keys.TAB, Keys.TAB, Keys.ENTER)
        page.await_text("dialog[open]", its_id)
        assert page.focus == "Cancel"
        page.press(Keys.ESCAPE)
        until(lambda: page.focus == f"Evict {its_id}")
        page.press(Keys.ENTER)
        page.await_text("dialog[open]", its_id)
        page.press(Keys.TAB, Keys.ENTER)
        page.await_text("#conversation-pages", "of 27")
        assert page.focus.startswith("Conversations")

        tab_to(page, "Show the figures")
        page.press(Keys.ENTER)
        page.await_text("details[open] tbody", "%")


def test_what_the_terminal_evicts_is_gone_at_the_next_update(browser, daemon, open_store):
    store = open_store(daemon, "model")
    ask(store, f"My code is 1234. {RULES} Goodbye.", f"My code is 1299. {RULES} Farewell.", "Another matter.")
    with browser.showing(daemon) as page:
        page.await_text("#misses", "My code is 12")
        page.button("Evict", ROWS, "Farewell").click()
        page.await_text("dialog[open]", "Farewell")
        assert daemon.cli("evict", "model", "--prompt", page.text("dialog .id")).returncode == 0
        page.update()
        page.await_count("dialog[open]", 0)
        page.await_no_text("#misses", "My code")
        assert [text in page.driver.page_source for text in ("Farewell", "1299", "Goodbye")] == [False, False, True]

        daemon.cli("evict", "model")
        page.update()
        page.await_text("#conversations", "None is stored.")
        assert "Nothing is stored." in page.text("#models")
        assert page.text("#misses").startswith("None to show. 1 miss went with an eviction")


def test_emoji_and_hebrew_stay_whole_and_nothing_moves(browser, in_process, open_store):
    site, hebrew, family = in_process(), "שלום עולם, מה שלומך היום? ", "👨‍👩‍👧‍👦"
    name = f"{hebrew}{family} \N{RIGHT-TO-LEFT OVERRIDE}{HOSTILE}"
    store = open_store(site, name, "a tenant")
    ask(store, *(f"{family * 31}👍{shade}{family * 9} {RULES}{hebrew * 9}!" for shade in "🏻🏿"))
    ask(store, "Plain.", f"{HOSTILE} {hebrew}")
    with browser.showing(site, 900) as page:
        page.await_count(ROWS, 4)
        assert "\N{REPLACEMENT CHARACTER}" not in page.text("body")
        assert (page.text("del")[:2], page.text("ins")[:2]) == ("👍🏻", "👍🏿")
        assert all(HOSTILE in page.text(part) for part in ("#models", "#conversations", "#misses"))
        assert (page.texts("img"), page.driver.title, "\\u{202e}" in page.text("#models")) == ([], "kvstore", True)
        assert len({left for left, *_ in page.boxes("main [data-action=evict]")}) == 1
        assert len({left for left, *_ in page.boxes("#conversations .facts > :first-child")}) == 1

        pin = page.button("Pin", "#models li")
        page.run("scrollTo(0, 0)")
        places = page.boxes("#models button")
        pin.click()
        page.await_text("#notices", "Pinned model")
        page.await_count(".pin", 4)
        assert page.boxes("#models button") == places
        page.resize(390)
        assert page.run("return [...document.querySelectorAll('.id')].every((id) => id.getClientRects().length === 1)")


def test_the_chats_of_a_real_server(browser, daemon, launch, tmp_path):
    model, client = gated.Model(tmp_path / "model", "!"), daemon.client()
    server = launch(model.folder, "--trust-remote-code", "--no-work-ahead", address=daemon.address)
    chats = {name: [system(RULES), user(f"What does {name} owe for the boat?")] for name in ("Ada", "Ben", "Cy")}

    def go_on(name, *messages):
        chats[name] += messages
        reply, num_tokens, _ = server.chat(chats[name], cache_salt=name)
        chats[name].append(assistant(reply))
        until(lambda: any(row["tokens"] > num_tokens for row in listed(salt=name)))

    def listed(**filters):
        return find_conversations(client, "model", **filters)["prompts"] if client.stats()["models"] else []

    for name in chats:
        go_on(name)
    ada, ben, _ = rows = [listed(salt=name)[0] for name in chats]
    with browser.showing(daemon) as page:
        page.await_count(ROWS, 3)
        assert len({row["tenant"] for row in rows}) == 3
        for text, name, row in zip(page.texts(ROWS)[::-1], chats, rows, strict=True):
            assert all(part in text for part in (f"does {name} owe", row["id"], f"tenant {row['tenant']}")), text

        page.double_click(page.button("Pin", ROWS, ada["id"]))
        page.await_text("#notices", f"its {ada['tokens']} tokens so far")
        with ThreadPoolExecutor() as pool:
            turn = pool.submit(go_on, "Ada", user("And for the oars! Count those."))
            try:
                page.await_text("#now", "Prefilling")
                page.await_text("#now", "reused, computing the next")
                assert "oars" not in page.text("#now")
            finally:
                model.open("!")
            turn.result()
        page.await_text("#now", "No server is working on a request.")
        page.await_text(ROWS, f"as far as token {ada['tokens']}")
        assert sorted(page.texts("#conversations .facts > :first-child")) == sorted(row["id"] for row in rows)
        (pinned,) = listed(pinned=True)
        assert (pinned["id"], pinned["pinned_until"]) == (ada["id"], pytest.approx(time.time() + 86400, abs=600))

        page.button("Pin", "#models li").click()
        page.await_count(".pin", 3)
        page.button("Unpin", ROWS, ben["id"]).click()
        page.await_text("#notices", f"Unpinned conversation {ben['id']}")
        page.await_count(".pin", 2)
        assert "Pinned with its model until" in page.text(".pin")

        Select(page.find("#tenant")).select_by_value(ben["tenant"])
        page.await_count(ROWS, 1)
        request = pb.EvictRequest(target=pb.Target(name="model", prompt=ben["id"]))
        page.button("Evict", ROWS).click()
        page.await_text("dialog[open]", f"This removes {format_size(client.link.preview_evict(request).bytes)}")
        assert all(part in page.text("dialog") for part in ("does Ben owe", ben["id"], ben["tenant"]))
        assert "shared tier" not in page.text("dialog")
        page.button("Evict", "dialog").click()
        page.await_text("#conversations", "None of the 2 matches.")
        assert {row["id"] for row in listed()} == {row["id"] for row in rows} - {ben["id"]}


def test_the_page_from_an_empty_store_to_its_end(browser, daemon, open_store):
    command = [BIN / "kvstore-cli", "dashboard", "--no-browser", "--address", daemon.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as dashboard:
        try:
            link = dashboard.stdout.readline().strip()
            assert {each.laddr.ip for each in psutil.Process(dashboard.pid).net_connections()} == {"127.0.0.1"}
            browser.open(link)
            browser.await_text("#models", "Nothing is stored.")
            assert browser.text("#misses") == "No costly misses since the daemon started."
            ask(open_store(daemon, "model"), RULES, RULES)
            browser.await_text("#tiles", f"{(len(RULES) - 1) / (2 * len(RULES)):.1%}")
            assert browser.boxes("#history .asked")

            daemon.stop()
            browser.update()
            browser.await_text("#notices", "The daemon does not answer")
            daemon.start()
            browser.update()
            browser.await_text("#state", "Live")
            assert browser.text("#notices") == ""
        finally:
            dashboard.terminate()
    browser.update()
    browser.await_text("#notices", "This dashboard has ended")


@pytest.mark.skipif(IS_WEBKIT, reason="WebKit's driver cannot change the colour scheme")
def test_it_follows_the_colour_scheme(browser, full):
    with browser.showing(full) as page:
        backgrounds = set()
        for scheme in ("dark", "light"):
            features = [{"name": "prefers-color-scheme", "value": scheme}]
            page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
            backgrounds.add(page.run("return getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
