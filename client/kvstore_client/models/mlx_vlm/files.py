"""Hands a request's videos and audio to mlx-vlm's decoders, which take paths, and bounds what they decode."""

import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cv2
from mlx_audio import audio_io
from mlx_vlm.utils import DEFAULT_VIDEO_SAMPLING

from kvstore.wire.errors import InvalidInput
from kvstore_client.models.loaded import first_line
from kvstore_client.models.options import MAX_TOTAL_PIXELS, Media

MAX_SCALED_PIXELS = 256_000_000
MAX_AUDIO_SECONDS = 3600
MAX_AUDIO_SAMPLES = 256_000_000
"""Of all channels: 44 minutes of stereo at 48 kHz."""

# FFmpeg goes by a file's content, and also knows playlists, which make it open other files.
_MP4, _MATROSKA = rb"....(ftyp|moov|mdat|wide|free)", rb"\x1aE\xdf\xa3"
_CONTAINERS = {
    "video": {
        "MP4": _MP4,
        "WebM": _MATROSKA,
        "AVI": rb"RIFF....AVI ",
        "GIF": b"GIF8",
        "MPEG": rb"\0\0\x01\xba|G.{187}G",
        "Ogg": b"OggS",
        "FLV": b"FLV",
        "WMV": rb"0&\xb2u",
    },
    "audio": {
        "WAV": rb"RIFF....WAVE",
        "MP3": rb"ID3|\xff[\xe0-\xff]",
        "M4A": _MP4,
        "FLAC": b"fLaC",
        "Ogg": b"OggS",
        "WebM": _MATROSKA,
    },
}

os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # Its complaints quote the file.


def as_file(media: Media, stack: ExitStack) -> str:
    """Writes media to a private folder in which there is nothing else, and returns the path."""
    known = _CONTAINERS[media.kind]
    if not any(re.match(start, media.data, re.DOTALL) for start in known.values()):
        raise InvalidInput(f"cannot read the {media.kind}: it is none of {', '.join(known)}")
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), media.kind)
    path.write_bytes(media.data)
    return str(path)


def _sampled_frames(video: str, fps: float) -> tuple[float, float]:
    """Returns about how many frames mlx-vlm takes of a video, and the pixels of each. It reads only the header."""
    capture, usual = cv2.VideoCapture(video), DEFAULT_VIDEO_SAMPLING
    frames = capture.get(cv2.CAP_PROP_FRAME_COUNT)
    seconds = frames / (capture.get(cv2.CAP_PROP_FPS) or 1)
    pixels = capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
    capture.release()
    return min(max(seconds * fps, usual.min_frames), usual.max_frames, frames), pixels


def _read_audio(file: str, seconds: float, num_channels: int | None = None) -> tuple[int, int, int]:
    """Decodes no more than a file's first seconds, and returns their frames, its channels and its sample rate."""
    try:
        samples, rate = audio_io.read(file, always_2d=True, dtype="int16", nchannels=num_channels, duration=seconds)
    except Exception as error:  # Each decoder has its own errors.
        raise InvalidInput(f"cannot read the audio: {first_line(error).replace(file, 'the file')}") from None
    return len(samples), samples.shape[1], rate


def check_audio(files: Sequence[str]) -> None:
    """Refuses small files that would become huge as samples, before they are resampled and made into features.

    A header can lie about the length, so the frames are counted, in one channel and only as far as the limits.
    """
    seconds_left, samples_left = float(MAX_AUDIO_SECONDS), MAX_AUDIO_SAMPLES
    for file in files:
        _, num_channels, rate = _read_audio(file, 0.001)
        most_frames = int(min(seconds_left * rate, samples_left / num_channels))
        num_frames, _, _ = _read_audio(file, (most_frames + 1) / rate, num_channels=1)
        if num_frames > most_frames:
            raise InvalidInput(
                f"a request can have at most {MAX_AUDIO_SECONDS // 60} minutes of audio, "
                f"and {MAX_AUDIO_SAMPLES:,} samples in all its channels"
            )
        seconds_left -= num_frames / rate
        samples_left -= num_frames * num_channels


def check_pixels(num_images: int, videos: Sequence[str], options: dict[str, Any]) -> None:
    """Refuses small files that would become huge, as decoded frames or by the request's scaling."""
    sampled = [_sampled_frames(video, options.get("fps", DEFAULT_VIDEO_SAMPLING.fps)) for video in videos]
    if sum(frames * pixels for frames, pixels in sampled) > MAX_TOTAL_PIXELS:
        raise InvalidInput(f"the videos' frames have more than {MAX_TOTAL_PIXELS:,} pixels; lower fps, or their size")
    height, width = options.get("resize_shape", (0, 0))
    num_pictures = num_images + sum(frames for frames, _ in sampled)
    if num_pictures * max(options.get("min_pixels", 0), height * width) > MAX_SCALED_PIXELS:
        raise InvalidInput(
            f"the images would be scaled to more than {MAX_SCALED_PIXELS:,} pixels; lower min_pixels or resize_shape"
        )
