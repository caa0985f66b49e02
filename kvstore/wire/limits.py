"""Sizes that the format fixes, and the limits past which a request is refused."""

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

BLOCK_TOKENS = 256
TOKEN_BYTES = 8
# Payloads are allocated, compressed, checksummed and streamed in chunks of this size.
CHUNK_BYTES = MIB
# MLX's buffers begin at a page's start, or a few bytes past it. Some processors copy at under half their speed to an
# address a few bytes past the source's place in its page. So what is copied into those buffers begins in mid-page.
SKEW_BYTES = 2048

MAX_TOKENS = 4 * MIB
MAX_LAYERS = 8192
MAX_NESTING = 8
MAX_WINDOWS = 64
MAX_TENSORS = 65536
MAX_DIMENSIONS = 8
MAX_DIMENSION = 2**31 - 1
MAX_RECORD_BYTES = 2 * GIB
MAX_DESCRIPTION_BYTES = 4 * MIB
MAX_TEXT_CHARS = 4096
MAX_PIECE_BYTES = 4 * MIB
MAX_MESSAGE_BYTES = MAX_TOKENS * TOKEN_BYTES + 2 * MAX_DESCRIPTION_BYTES + MIB
MAX_CONNECTIONS = 256
MAX_CALLS = 128
MAX_STREAMS = 3
"""Each takes up to 20 MiB of the heap, which must fit in what the daemon may use beyond its budget."""
MAX_CLAIMS = 64
MAX_REPORTED_REQUESTS = 64

MIN_BUDGET_BYTES = MIB
MIN_DISK_BUDGET_BYTES = 4 * MIB
MAX_LISTED = 1000
"""The most conversations on one page of a listing."""
USUAL_OPENER_TOKENS = 4
"""How many of a prompt's last tokens a template is taken to drop from the history, unless more is known."""
