"""Bodies, media and stored responses keep to their limits."""

import base64
import http.server
import io
import os
import threading
import time

import pytest
from PIL import Image

from kvstore_client.api import bodies, media
from kvstore_client.api.bodies import Fields, parse_body
from kvstore_client.api.media import MediaLoader
from kvstore_client.api.responses.items import Transcript
from kvstore_client.api.responses.store import ResponseStore, StoredResponse
from kvstore_client.chat.events import ErrorKind, RequestError
from kvstore_client.chat.request import Message


def png(width, height):
    file = io.BytesIO()
    Image.new("1", (width, height)).save(file, "PNG")
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def refusal(function, *arguments):
    with pytest.raises(RequestError) as caught:
        function(*arguments)
    return caught.value


def test_nesting_and_the_number_of_values():
    def nested(depth):
        return b'{"a":' * depth + b"1" + b"}" * depth

    assert parse_body(Fields, nested(bodies.MAX_DEPTH)).model_extra
    assert "nested" in str(refusal(parse_body, Fields, nested(bodies.MAX_DEPTH + 1)))
    assert refusal(parse_body, Fields, b'{"a":[' + b"1," * bodies.MAX_VALUES + b"1]}").kind is ErrorKind.TOO_LARGE


class _Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response(200)
        self.end_headers()
        try:
            self.wfile.write(png(2, 2))
            while self.path != "/image":
                self.wfile.write(b"x" * (1 if self.path == "/slow" else 65536))
                time.sleep(0.01)
        except OSError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Site) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_files_and_urls_are_opened_only_on_loopback(site, tmp_path):
    path = tmp_path / "an image.png"
    path.write_bytes(png(2, 2))
    for source in (str(path), path.as_uri(), f"{site.url}/image"):
        assert "data URL" in str(refusal(MediaLoader(False).load, "image", source))
        assert site.paths == []
        assert MediaLoader(True).load("image", source).data == png(2, 2)
    assert MediaLoader(False).load("image", data_url(png(2, 2))).data == png(2, 2)


def test_a_source_without_end_is_given_up(site, tmp_path, monkeypatch):
    monkeypatch.setattr(media, "MAX_BYTES", 100_000)
    assert refusal(MediaLoader(True).load, "video", f"{site.url}/endless").kind is ErrorKind.TOO_LARGE
    monkeypatch.setattr(media, "FETCH_SECONDS", 0.1)
    assert "timed out" in str(refusal(MediaLoader(True).load, "video", f"{site.url}/slow"))
    os.mkfifo(tmp_path / "pipe")
    assert refusal(MediaLoader(True).load, "video", str(tmp_path / "pipe")).kind is ErrorKind.INVALID


def test_images_are_checked_and_counted(monkeypatch):
    for source in ("data:image/png;base64,@@", data_url(b"no image")):
        assert refusal(MediaLoader().load, "image", source).kind is ErrorKind.INVALID
    assert "pixels" in str(refusal(MediaLoader().load, "image", data_url(png(8001, 8000))))
    for limit, most, words in (("MAX_FILES", 2, "2 images"), ("MAX_TOTAL_PIXELS", 8, "8 in all")):
        with monkeypatch.context() as patch:
            patch.setattr(media, limit, most)
            loader, source = MediaLoader(), data_url(png(2, 2))
            loader.load("image", source)
            loader.load("image", source)
            assert words in str(refusal(loader.load, "image", source))


def link(name, previous=None):
    return StoredResponse(name, None, previous, Transcript([Message("user", (name,))]), b"x" * 5000, b"")


def test_a_chain_is_linear_and_counts_until_its_last_link_goes():
    store, last = ResponseStore(max_responses=3), None
    for number in range(2000):
        store.add(last := link(str(number), last))
    assert store.held_bytes == 2000 * last.size
    assert [each.messages[0].content[0] for each in store.get("1999", None).chain()] == list(map(str, range(2000)))
    assert refusal(store.get, "1996", None).kind is ErrorKind.NOT_FOUND
    for name in ("1999", "1997", "1998"):
        store.delete(name, None)
    assert store.held_bytes == 0


def test_the_least_recently_used_response_makes_room():
    store = ResponseStore(max_responses=100, max_bytes=25_000)
    store.add(link("a"))
    store.add(link("b"))
    store.get("a", None)
    store.add(link("c"))
    assert refusal(store.get, "b", None).kind is ErrorKind.NOT_FOUND
    assert store.held_bytes == store.get("a", None).size + store.get("c", None).size <= 25_000


def test_a_chain_that_cannot_fit_evicts_nothing():
    store = ResponseStore(max_responses=100, max_bytes=25_000)
    store.add(first := link("a"))
    store.add(second := link("b", first))
    store.add(link("c", second))
    assert refusal(store.get, "c", None).kind is ErrorKind.NOT_FOUND
    assert (store.get("a", None), store.get("b", None)) == (first, second)
