"""The parts of a message on OpenAI's APIs, with the spellings that mlx-lm and mlx-vlm add."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

from kvstore_client.api.bodies import Fields, Many, text_means
from kvstore_client.api.errors import invalid
from kvstore_client.api.media import Kind, MediaLoader
from kvstore_client.chat.request import MarkedText, Part
from kvstore_client.models.options import Media

# A short text of these characters is more likely a path, such as /tmp/clip.
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]{32,}=*\s*")


class _Url(Fields):
    url: str


class _Audio(Fields):
    data: str


_Source = Annotated[_Url, text_means("url")]


class ContentPart(Fields):
    """Holds a text, an image, a video or audio."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _Source | None = None
    image: _Source | None = None
    video_url: _Source | None = None
    video: _Source | None = None
    audio_url: _Source | None = None
    input_audio: _Audio | None = None
    cache_control: Any = None


Content = Many[Annotated[ContentPart, text_means("text", type="text")]]


def _audio_source(part: ContentPart) -> _Url | None:
    if not part.input_audio:
        return part.audio_url
    data = part.input_audio.data
    return _Url(url=f"data:;base64,{data}" if _BASE64.fullmatch(data) else data)


def _to_part(part: ContentPart, media: MediaLoader) -> Part:
    kind: Kind
    match part.type:
        case "text" | "input_text" | "output_text" | "summary_text" | "reasoning_text" | "refusal":
            text = part.refusal if part.type == "refusal" else part.text
            if text is None:
                raise invalid(f"a part of the type {part.type} needs its text")
            return MarkedText(text) if part.cache_control else text
        case "image_url" | "input_image" | "image":
            kind, source = "image", part.image_url or part.image
        case "video_url" | "input_video" | "video":
            kind, source = "video", part.video or part.video_url
        case "audio_url" | "input_audio":
            kind, source = "audio", _audio_source(part)
        case _:
            raise invalid(f"content of the type {part.type} is not supported")
    if source is None:
        raise invalid(f"a part of the type {part.type} needs a URL or data; file_id is not supported")
    return media.load(kind, source.url)


def to_parts(content: list[ContentPart], media: MediaLoader) -> tuple[Part, ...]:
    """Returns a message's parts, in order."""
    return tuple(_to_part(part, media) for part in content)


def on_separate_lines(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Returns the parts with a line break between neighbouring texts, which agents send as blocks of their own."""
    separated: list[Part] = []
    for part in filter(None, parts):
        if separated and isinstance(separated[-1], str) and not isinstance(part, Media):
            separated.append("\n")
        separated.append(part)
    return tuple(separated)
