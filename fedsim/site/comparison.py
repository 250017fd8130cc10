"""A site compares itself with the others. The pooled statistics come in, and verdicts leave."""

import hashlib
import json
import secrets
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.data import disagreement
from fedsim.data.disagreement import Verdict, are_serial, scattered_codes, table_digest
from fedsim.data.rows import Rows
from fedsim.data.source import Source
from fedsim.data.statistics import Description
from fedsim.site.charter import MOST_SITES

# -- Whether two sites hold the same table, with nothing else told of either.
#
# Each site hashes its table to a point of Curve25519, and multiplies that by a secret of its own.
# It then multiplies the other sites' points too. Multiplications commute, so two sites' points
# agree once both have been applied, just if their tables do. No guess at a table can be tested
# without its site's secret.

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


# -- The verdicts.

COMPARE, MATCH = "site.compare", "site.match"
FINDINGS = {  # as its operator and its record have them
    Verdict.LARGER_SCALE: "on a larger scale than elsewhere",
    Verdict.SMALLER_SCALE: "on a smaller scale than elsewhere",
    Verdict.FAR_ABOVE: "far above the other sites' mean",
    Verdict.FAR_BELOW: "far below the other sites' mean",
    Verdict.BELOW: "below the other sites' mean",
    Verdict.OTHER_CODES: "coded by two other numbers than elsewhere",
    Verdict.OWN_LEVELS: "with levels that no other site has",
    Verdict.FAR_CODE: "with a value far from all its others",
}


class SiteComparison:
    def __init__(self, source: Source, train: Rows, least: int) -> None:
        """No verdict rests on fewer than `least` rows."""
        self._least, self._target = least, source.target
        self._blinder = Blinder(table_digest(source))
        self._asked: dict[str, str] = {}
        self.told: dict[str, str] = {}  # by column
        self._coded, self._serial = set[str](), set[str]()
        columns = {name: train.x[name].values for name in train.x} | {source.target: train.y}
        site = np.zeros(len(train.y), np.int64)
        for name, values in columns.items():
            if not isinstance(values, pd.Categorical):
                if scattered_codes(values, site, 1)[1][0] >= least:
                    self._coded.add(name)
                if are_serial(values, site, 1)[0]:
                    self._serial.add(name)

    def answer(self, phase: str, question: str, own: Description | None) -> Arrays:
        """`own` describes its training rows, unless the run has public values in their place."""
        # Verdicts on ever other statistics would narrow its own down.
        if self._asked.setdefault(phase, question) != question:
            raise InputError("It compares itself with the other sites only once in a run.")
        asked = json.loads(question)
        if phase == MATCH:
            if len(asked) > MOST_SITES:
                raise InputError("It is asked about more sites than a cluster can have.")
            return {"blinded": self._blinder.blinded(list(map(bytes.fromhex, asked)))}
        mine = {} if own is None else own["columns"] | {self._target: own["target"]}
        pooled = asked["columns"] | {self._target: asked["target"]}
        verdicts = {
            name: self._verdict(name, mine.get(name), whole, int(asked["sites"]))
            for name, whole in pooled.items()
        }
        self.told = {name: FINDINGS[verdict] for name, verdict in verdicts.items() if verdict}
        return {"verdicts": np.array([*verdicts.values()], np.int8), "blinded": self._blinder.own}

    def _verdict(self, name: str, own: Any, pooled: Any, sites: int) -> Verdict:
        if name in self._coded:
            return Verdict.FAR_CODE
        if own is None or pooled is None or name in self._serial:
            return Verdict.AGREES
        if "levels" in own:
            found = _has_own_levels(own["levels"], pooled["levels"], sites, self._least)
            return Verdict.OWN_LEVELS if found else Verdict.AGREES
        if own["count"] < self._least:
            return Verdict.AGREES
        moments = np.array([own["count"]]), np.array(own["mean"]), np.array(own["variance"])
        return Verdict(disagreement.of_numbers(*moments, pooled, sites)[0])


def _has_own_levels(own: dict[str, int], pooled: dict[str, int], sites: int, least: int) -> bool:
    counts = np.array([[own.get(level, 0) for level in pooled]])
    return bool(disagreement.own_levels(counts, np.array([*pooled.values()]), sites, least).any())
