"""Sums as whole numbers modulo a power of two, in which masks cancel exactly.

A code's array says what it holds, so the server needs to be told nothing else:

    int64                  counts
    uint64                 float32 values, times 2³²
    uint16, in rows of 3   the same, without the top 16 bits, as bytes are most of a round's cost
    uint8, in rows of w    values times 2^(4w): float32 if w = 24, float64 if 32, fractions if 64

The rows of bytes are added as one long number. Each holds its value plus an offset, which keeps
it positive, and its top bits are free, so nothing carries from one into the next.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

Stream = Callable[[int], bytes]  # so many secret random bytes

WIDTHS = {"float32": 24, "float64": 32, "object": 64}
SPARE_BITS = 9  # for the sign, and for 256 sites
NARROW_SCALE = 2.0**32
FLOAT32_BITS = (48, 64, 192)  # a run takes the next once a value hasn't fitted


def encode(values: np.ndarray, bits: int, sites: int, random: Stream) -> tuple[np.ndarray, bool]:
    """With whether the values fit. If they don't, the code is random, and so hides the whole sum.

    `bits` are those for float32 values.
    """
    if values.dtype.kind in "iub":
        return values.astype(np.int64), True
    if values.dtype == np.float32 and bits <= 64:
        return _narrow(values, 2**15 // sites - 1 if bits == 48 else 2**21, random)
    width = WIDTHS.get(values.dtype.name, WIDTHS["float64"])
    offset = 1 << (8 * width - SPARE_BITS)
    with np.errstate(invalid="ignore"):
        fits = bool(np.all(np.abs(values) < 2.0 ** (4 * width - SPARE_BITS - 1)))
    if not fits:
        data = random(values.size * width)
    else:
        flat = values.ravel()
        exact = values.dtype == object
        whole = (
            [round(v * 2 ** (4 * width)) for v in flat] if exact else blurred(flat, width, random)
        )
        data = b"".join((number + offset).to_bytes(width, "little") for number in whole)
    return np.frombuffer(data, np.uint8).reshape(*values.shape, width), fits


def blurred(values: np.ndarray, width: int, random: Stream) -> list[int]:
    """Values times 2^(4·width), with random bits in place of the zeros below their last digit."""
    scale, noise = 2.0 ** (4 * width), random(values.size * width)
    centres = np.rint(values.astype(float) * scale).tolist()
    spans = np.maximum(_blur(values).astype(float) * scale, 1).tolist()
    draws = (int.from_bytes(noise[at : at + width]) for at in range(0, len(noise), width))
    return [
        int(centre) + draw % int(span) - int(span) // 2
        for centre, span, draw in zip(centres, spans, draws, strict=True)
    ]


def combined(added: Sequence[np.ndarray], subtracted: Sequence[np.ndarray] = ()) -> np.ndarray:
    first = added[0]
    if first.dtype != np.uint8:
        total = first.copy()
        for code in added[1:]:
            total += code
        for code in subtracted:
            total -= code
        return total
    number = sum(map(_long, added)) - sum(map(_long, subtracted))
    data = (number & ((1 << 8 * first.size) - 1)).to_bytes(first.size, "little")
    return np.frombuffer(data, np.uint8).reshape(first.shape)


def shortened(code: np.ndarray) -> np.ndarray:
    """Its low 48 bits."""
    return code.astype("<u8", copy=False).reshape(-1).view("<u2").reshape(*code.shape, 4)[..., :3]


def summed(codes: Sequence[np.ndarray]) -> np.ndarray:
    """The sites' uploads, which may have been shortened."""
    if codes[0].dtype != np.uint16:
        return combined(codes)
    shape = codes[0].shape[:-1]
    total, padded = np.zeros(shape, np.int64), np.zeros((*shape, 4), "<u2")
    for code in codes:
        padded[..., 1:] = code  # at the top, where it wraps around and has its sign
        total += padded.view("<i8")[..., 0]
    return np.asarray(total >> 16).view(np.uint64)


def decode(total: np.ndarray, sites: int) -> np.ndarray:
    """The sum of so many sites' codes."""
    if total.dtype == np.int64:
        return total
    if total.dtype == np.uint64:
        return (total.view(np.int64) / NARROW_SCALE).astype(np.float32)
    data, width = total.tobytes(), total.shape[-1]
    offset, scale = sites << (8 * width - SPARE_BITS), 1 << 4 * width
    whole = (
        int.from_bytes(data[at : at + width], "little") - offset
        for at in range(0, len(data), width)
    )
    kind = next(name for name in WIDTHS if WIDTHS[name] == width)
    values = [Fraction(number, scale) if kind == "object" else number / scale for number in whole]
    return np.array(values, kind).reshape(total.shape[:-1])


def _narrow(values: np.ndarray, limit: int, random: Stream) -> tuple[np.ndarray, bool]:
    if not np.abs(values).max(initial=0) < limit:
        return np.frombuffer(random(8 * values.size), np.uint64).reshape(values.shape), False
    draws = np.frombuffer(random(4 * values.size), np.int32).reshape(values.shape)
    scaled = np.multiply(draws, _blur(values), dtype=float)  # a draw is up to ±½ · 2³²
    scaled += np.multiply(values, NARROW_SCALE, dtype=float)
    return np.rint(scaled, out=scaled).astype(np.int64).view(np.uint64), True


def _blur(values: np.ndarray) -> np.ndarray:
    """How wide each value's noise is. Without it, a total's low bits would show a small site's.

    It is the gap to the next number towards zero. Whole numbers get a quarter of that, so that
    counts still add up exactly.
    """
    sizes = np.abs(values)
    below = np.maximum(sizes.view(f"i{sizes.itemsize}") - 1, 0)  # np.nextafter, but much faster
    gaps = sizes - below.view(sizes.dtype)
    return np.where(sizes == np.rint(sizes), gaps / 4, gaps)


def _long(code: np.ndarray) -> int:
    return int.from_bytes(code.tobytes(), "little")
