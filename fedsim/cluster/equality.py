"""Whether two sites hold the same table, with nothing else told of either.

Each site hashes its table to a point of Curve25519, and multiplies that by a secret of its own.
It then multiplies the other sites' points too. Multiplications commute, so two sites' points agree
once both have been applied, just if their tables do. No guess at a table can be tested without
its site's secret.
"""

import hashlib
import secrets
from itertools import count

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

PRIME, A = 2**255 - 19, 486662  # the curve is y² = x³ + A x² + x


class Blinder:
    def __init__(self, digest: bytes | None) -> None:
        """Without a digest, its point equals no other."""
        self._secret = X25519PrivateKey.generate()
        self.own = self.blinded([_point(digest or secrets.token_bytes(32))])[0]

    def blinded(self, points: list[bytes]) -> np.ndarray:
        products = [self._secret.exchange(X25519PublicKey.from_public_bytes(p)) for p in points]
        return np.frombuffer(b"".join(products), np.uint8).reshape(len(points), 32)


def _point(digest: bytes) -> bytes:
    """Half of all hashes lie on the curve's twist, and a product would show which half."""
    hashes = (hashlib.sha256(b"fedsim table %d " % n + digest).digest() for n in count())
    candidates = (int.from_bytes(each) % PRIME for each in hashes)
    x = next(x for x in candidates if pow(x**3 + A * x * x + x, PRIME // 2, PRIME) == 1)
    return x.to_bytes(32, "little")
