"""What a request's media can make mlx-vlm's decoders and processors do."""

import base64
import os
import tempfile

import openai
import pytest

import tiny_vlm
from servers import VlmServer, user

pytestmark = pytest.mark.xdist_group("vlm-media")


@pytest.fixture(scope="module")
def server(common_daemon, tmp_path_factory):
    folder = tiny_vlm.save("qwen3_5", tmp_path_factory.mktemp("media") / "model")
    with VlmServer(folder, address=common_daemon.address) as server:
        yield server


def video(url):
    return [user([{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "What happens?"}])]


def test_a_playlist_opens_no_file_and_reaches_no_log(server, tmp_path):
    tiny_vlm.video_url(0, tmp_path)
    private = os.path.relpath(tmp_path / "0.avi", tempfile.gettempdir())
    for lines in (f"file {private}\nduration 2", "periwinkle"):
        playlist = base64.b64encode(f"ffconcat version 1.0\n{lines}\n".encode()).decode()
        with pytest.raises(openai.BadRequestError, match="cannot read the video"):
            server.answer(video(f"data:video/mp4;base64,{playlist}"))
    assert "periwinkle" not in server.log


def test_small_media_cannot_be_scaled_up_without_limit(server, tmp_path):
    url = tiny_vlm.video_url(0, tmp_path)
    assert server.answer(video(url), min_pixels=64 * 64).tokens
    many = [user(video(url)[0]["content"] * 2)]
    for fields in ({"min_pixels": 64_000_000, "max_pixels": 64_000_000}, {"resize_shape": [8000, 8000]}):
        with pytest.raises(openai.BadRequestError, match="scaled to more than"):
            server.answer(many, **fields)
