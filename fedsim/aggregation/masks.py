"""Pairwise masks over a fixed set of sites. Site i uploads

    y_i = encode(x_i) + Σ_(j>i) m_ij − Σ_(j<i) m_ij

where m_ij is an AES-256-CTR stream under a key that only i and j have, for one label. The masks
cancel only in the total of all the sites, and only if all of them worked out the same label.
"""

import hashlib
import json
from typing import Any

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsim.aggregation import fixed_point
from fedsim.base.arrays import Arrays
from fedsim.base.errors import RunError

KEY, COLUMNS = "site.key", "site.columns"  # phases: a site's public key; its columns' sums
KEYS, BITS = "secure.keys", "secure.bits"  # options: all sites' signed keys; bits for a float32
# Two zeros, which show that the masks cancelled. Then, for each sum, 1 if it didn't fit.
CHECK = "secure.check"


def digest(*parts: Any) -> bytes:
    """Of plain values, written so that no two differ only in where one part ends."""
    text = json.dumps(parts, sort_keys=True, default=lambda data: {"bytes": data.hex()})
    return hashlib.sha256(text.encode()).digest()


def derive(secret: bytes, *purpose: Any) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, digest(*purpose)).derive(secret)


def stream(secret: bytes, *purpose: Any) -> fixed_point.Stream:
    cipher = Cipher(algorithms.AES256(derive(secret, *purpose)), modes.CTR(bytes(16))).encryptor()
    return lambda count: cipher.update(bytes(count))


def own_noise(secret: bytes, values: np.ndarray) -> fixed_point.Stream:
    """The same values get the same noise, so that asking again can't average it away."""
    exact = repr(values.tolist()).encode() if values.dtype == object else values.tobytes()
    return stream(secret, "noise", hashlib.sha256(exact).digest())


def encoded(sums: Arrays, bits: int, sites: int, secret: bytes) -> Arrays:
    codes, misfits = {}, []
    for name, values in sorted(sums.items()):
        codes[name], fits = fixed_point.encode(values, bits, sites, own_noise(secret, values))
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
            uploads[name] = fixed_point.combined([uploads[name], mask(key, name)])
        for key in earlier:
            uploads[name] = fixed_point.combined([uploads[name]], [mask(key, name)])
        if bits == 48 and uploads[name].dtype == np.uint64:
            uploads[name] = fixed_point.shortened(uploads[name])
    return uploads


def unmasked(uploads: list[Arrays]) -> tuple[Arrays, list[str]]:
    """The totals, and the names of those that didn't fit at some site, which mean nothing."""
    if any(layout(each) != layout(uploads[0]) for each in uploads):
        raise RunError(
            "The sites' sums differ in their names, shapes or types, so they can't be added under "
            "masks. Each site must send the same sums, whatever its data."
        )
    totals = {name: fixed_point.summed([each[name] for each in uploads]) for name in uploads[0]}
    check = totals.pop(CHECK)
    if check[:2].any():
        raise RunError(
            "The sites' masks did not cancel, so they were not all asked the same. Nothing was "
            "learnt from this sum. Continue with `fedsim resume`."
        )
    misfits = [name for name, count in zip(sorted(totals), check[2:], strict=True) if count]
    return {name: fixed_point.decode(code, len(uploads)) for name, code in totals.items()}, misfits
