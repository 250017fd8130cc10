"""Pairwise masks over a fixed set of sites. Site i uploads

    y_i = encode(x_i) + Σ_(j>i) m_ij − Σ_(j<i) m_ij

where m_ij is an AES-256-CTR stream under a key that only i and j have, for one label. The masks
cancel only in the total of all the sites, and only if all of them worked out the same label.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsim.base.arrays import Arrays
from fedsim.base.errors import RunError

# -- Sums as whole numbers modulo a power of two, in which masks cancel exactly.
#
# A code's array says what it holds, so the server needs to be told nothing else:
#
#     int64                  counts
#     uint64                 float32 values, times 2³²
#     uint16, in rows of 3   the same, without the top 16 bits, as bytes are most of a round's cost
#     uint8, in rows of w    values times 2^(4w): float32 if w = 24, float64 if 32, fractions if 64
#
# The rows of bytes are added as one long number. Each holds its value plus an offset, which keeps
# it positive, and its top bits are free, so nothing carries from one into the next.

Stream = Callable[[int], bytes]  # so many secret random bytes

WIDTHS = {"float32": 24, "float64": 32, "object": 64}
SPARE_BITS = 9  # for the sign, and for 256 sites
NARROW_SCALE = 2.0**32
FLOAT32_BITS = (48, 64, 192)  # a run takes the next once a value hasn't fitted


def to_fixed_point(
    values: np.ndarray, bits: int, sites: int, random: Stream
) -> tuple[np.ndarray, bool]:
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
        if values.dtype == object:  # exact fractions
            whole = [round(value * 2 ** (4 * width)) for value in values.ravel()]
        else:
            whole = blurred(values.ravel(), width, random)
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


def add_codes(added: Sequence[np.ndarray], subtracted: Sequence[np.ndarray] = ()) -> np.ndarray:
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
        return add_codes(codes)
    shape = codes[0].shape[:-1]
    total, padded = np.zeros(shape, np.int64), np.zeros((*shape, 4), "<u2")
    for code in codes:
        padded[..., 1:] = code  # at the top, where it wraps around and has its sign
        total += padded.view("<i8")[..., 0]
    return np.asarray(total >> 16).view(np.uint64)


def from_fixed_point(total: np.ndarray, sites: int) -> np.ndarray:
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


# -- The masks, and the keys and labels that they come from.

KEY, COLUMNS = "site.key", "site.columns"  # phases: a site's public key; its columns' sums
KEYS, BITS = "secure.keys", "secure.bits"  # options: all sites' signed keys; bits for a float32
COUNTS = "site.counts"  # among its columns' sums: its rows by part, its warnings, and its lost rows
FLOW = "site.flow"  # likewise, its rows after each step of data.where
SUPPORT = "site.support"  # likewise, for each cell of a cross table; a total of 2 is enough
# Two zeros, which show that the masks cancelled. Then, for each sum, 1 if it didn't fit.
CHECK = "secure.check"


def digest(*parts: Any) -> bytes:
    """Of plain values, written so that no two differ only in where one part ends."""
    text = json.dumps(parts, sort_keys=True, default=lambda data: {"bytes": data.hex()})
    return hashlib.sha256(text.encode()).digest()


def derive(secret: bytes, *purpose: Any) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, digest(*purpose)).derive(secret)


def stream(secret: bytes, *purpose: Any) -> Stream:
    cipher = Cipher(algorithms.AES256(derive(secret, *purpose)), modes.CTR(bytes(16))).encryptor()
    return lambda count: cipher.update(bytes(count))


def own_noise(secret: bytes, values: np.ndarray) -> Stream:
    """The same values get the same noise, so that asking again can't average it away."""
    exact = repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
    return stream(secret, "noise", hashlib.sha256(exact).digest())


def encoded(sums: Arrays, bits: int, sites: int, secret: bytes) -> Arrays:
    codes, misfits = {}, []
    for name, values in sorted(sums.items()):
        codes[name], fits = to_fixed_point(values, bits, sites, own_noise(secret, values))
        misfits.append(not fits)
    return codes | {CHECK: np.array([0, 0, *misfits], np.int64)}


def layout(codes: Arrays) -> list[Any]:
    return [[name, code.dtype.name, code.shape] for name, code in sorted(codes.items())]


def masked(
    codes: Arrays, bits: int, label: bytes, later: list[bytes], earlier: list[bytes]
) -> Arrays:
    """`later` and `earlier` are the keys that this site shares with those after and before it."""

    def mask(key: bytes, name: str) -> np.ndarray:
        data = stream(key, "mask", label, name)(codes[name].nbytes)
        return np.frombuffer(data, codes[name].dtype).reshape(codes[name].shape)

    uploads = dict(codes)
    for name in codes:
        for key in later:
            uploads[name] = add_codes([uploads[name], mask(key, name)])
        for key in earlier:
            uploads[name] = add_codes([uploads[name]], [mask(key, name)])
        if bits == 48 and uploads[name].dtype == np.uint64:
            uploads[name] = shortened(uploads[name])
    return uploads


def unmasked(uploads: list[Arrays]) -> tuple[Arrays, list[str]]:
    """The totals, and the names of those that didn't fit at some site, which mean nothing."""
    if any(layout(each) != layout(uploads[0]) for each in uploads):
        raise RunError(
            "The sites' sums differ in their names, shapes or types, so they can't be added under "
            "masks. Each site must send the same sums, whatever its data."
        )
    totals = {name: summed([each[name] for each in uploads]) for name in uploads[0]}
    check = totals.pop(CHECK)
    if check[:2].any():
        raise RunError(
            "The sites' masks did not cancel, so they were not all asked the same. Nothing was "
            "learnt from this sum. Continue with `fedsim resume`."
        )
    misfits = [name for name, count in zip(sorted(totals), check[2:], strict=True) if count]
    return {name: from_fixed_point(code, len(uploads)) for name, code in totals.items()}, misfits
