"""Tokenizers with a token for each byte, whose id is that byte. So an excerpt can end inside a character."""

from tokenizers import Tokenizer, decoders, models
from transformers.convert_slow_tokenizer import bytes_to_unicode


def save(folder, kind="byte-level"):
    """Returns the folder. The kinds are GPT-2's and SentencePiece's ways to spell a byte."""
    if kind == "byte-level":
        tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)
