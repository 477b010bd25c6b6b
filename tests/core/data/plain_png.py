"""A slow PNG decoder that follows the standard line by line, to check the real one against."""

import collections
import struct
import zlib

import numpy as np

# Each pass's first column and row, and its steps.
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]


def unfiltered(kind, line, above, step):
    row = bytearray(line)
    for i in range(len(row)):
        a = row[i - step] if i >= step else 0
        b = above[i]
        c = above[i - step] if i >= step else 0
        paeth = min((a, b, c), key=lambda x, guess=a + b - c: abs(guess - x))
        row[i] = (row[i] + (0, a, b, (a + b) // 2, paeth)[kind]) % 256
    return row


def over_white(content):
    """[H, W, 3] in 0 … 255."""
    chunks = collections.defaultdict(bytes)
    at = 8
    while at < len(content):
        size, name = struct.unpack_from(">I4s", content, at)
        chunks[name] += content[at + 8 : at + 8 + size]
        at += 12 + size
    width, height, depth, colour, _, _, interlaced = struct.unpack(">II5B", chunks[b"IHDR"])
    channels = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour]
    stream = zlib.decompress(chunks[b"IDAT"])
    samples = np.zeros((height, width, channels), int)
    for left, top, across, down in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        part = samples[top::down, left::across]
        length = -(-part.shape[1] * channels * depth // 8)
        above = bytes(length)
        for row in part if length else ():
            above = unfiltered(stream[0], stream[1 : 1 + length], above, -(-channels * depth // 8))
            stream = stream[1 + length :]
            bits = np.unpackbits(np.frombuffer(above, np.uint8))
            row[:] = bits[: row.size * depth].reshape(*row.shape, depth) @ 2 ** np.arange(depth)[::-1]

    shades = samples / (2**depth - 1)
    alpha = 1
    if colour == 3:
        shades = np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3)[samples[..., 0]] / 255
        alpha = np.frombuffer(chunks[b"tRNS"].ljust(256, b"\xff"), np.uint8)[samples] / 255
    elif colour in (4, 6):
        shades, alpha = shades[..., :-1], shades[..., -1:]
    elif chunks[b"tRNS"]:
        alpha = (samples != np.frombuffer(chunks[b"tRNS"], ">u2")).any(2, keepdims=True)
    return np.broadcast_to(255 * (shades * alpha + 1 - alpha), (height, width, 3))


def png(width, height, depth, colour, rows, *more):
    """A file with these filtered rows, and `more` chunks."""
    header = b"IHDR" + struct.pack(">II5B", width, height, depth, colour, 0, 0, 0)
    chunks = (header, *more, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
