"""What a request's media can make mlx-vlm's decoders and processors do."""

import base64
import io
import os
import tempfile
import wave

import openai
import pytest
from mlx_vlm import load
from mlx_vlm.vision_cache import VisionFeatureCache

import tiny_vlm
from kvstore.wire.errors import InvalidInput
from kvstore_client.models.mlx_vlm import files
from kvstore_client.models.mlx_vlm.chat import VlmChatModel
from kvstore_client.models.mlx_vlm.model import VlmModel
from kvstore_client.models.options import Media
from kvstore_client.tokenizing import Owner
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


def silence(seconds, rate, channels=1):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((channels, 2, rate, 0, "NONE", ""))
        sound.writeframes(bytes(2 * channels * rate * seconds))
    return Media("audio", file.getvalue())


def test_an_images_features_are_kept_only_with_cache_write_and_until_an_eviction(tmp_path):
    folder = tiny_vlm.save("qwen3_5", tmp_path / "model")
    module, processor = load(str(folder))
    chat, model = VlmChatModel(module, processor, folder, False), VlmModel(module, VisionFeatureCache())
    text = chat.apply_template([user([{"type": "image"}])], add_generation_prompt=True)

    def num_kept(may_write):
        image = Media("image", base64.b64decode(tiny_vlm.png(0)))
        model.feed(*chat.encode(text, [image], {}, True, Owner(None, may_write)))
        return len(model._vision_cache)

    assert (num_kept(False), num_kept(True)) == (0, 1)
    model.forget_features()
    assert num_kept(False) == 0


def test_small_audio_cannot_be_decoded_without_limit(tmp_path, monkeypatch):
    folder = tiny_vlm.save("qwen3_5", tmp_path / "model")
    model, decoded = VlmChatModel(*load(str(folder)), folder, False), []

    def decode(_, audio, **options):
        decoded.append(len(audio))
        return {"input_ids": [1]}

    monkeypatch.setattr("mlx_vlm.utils.prepare_inputs", decode)  # No tiny model hears.
    monkeypatch.setattr(files, "MAX_AUDIO_SAMPLES", 100_000)
    # At 10 Hz, an hour is 72 KB, and becomes 230 MB when it is resampled.
    for media in ([silence(3601, 10)], [silence(1801, 10)] * 2, [silence(2, 16000, 2)] * 2):
        with pytest.raises(InvalidInput, match="at most 60 minutes"):
            model.encode("Listen.", media, {}, True)
    with pytest.raises(InvalidInput, match="cannot read the audio"):
        model.encode("Listen.", [Media("audio", b"RIFF0000WAVE")], {}, True)
    for media in ([silence(3600, 10)], [silence(1, 16000, 2)] * 3):
        model.encode("Listen.", media, {}, True)
    assert decoded == [1, 3]
