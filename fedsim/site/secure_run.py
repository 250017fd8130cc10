"""A secure run at a site, from which no sum leaves without a mask, and the keys of those masks."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict

from fedsim.aggregation import masks
from fedsim.aggregation.door import Stage, Step
from fedsim.aggregation.secure import column_sums, unmasked_outline
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, RunError, listed
from fedsim.metrics import scores
from fedsim.protocol.messages import (
    CHANGED,
    DESCRIPTION,
    GROUPED,
    ROWS,
    SCORE,
    Reply,
    Request,
    from_json_array,
    pack_reply,
    to_json_array,
)
from fedsim.protocol.state import Cohort
from fedsim.site.charter import FEWEST_SITES, Charter, Identity
from fedsim.site.gate import CLIENT
from fedsim.site.run import Holdings, SiteRun
from fedsim.site.settings import Site

OWN_OPTIONS = ("accepted", "first")  # they differ between the sites


Entry = dict[str, str]  # a site's name, its public key, and its signature of them


class KeyLost(Exception):
    """The request is for a key that went when the node was restarted."""


class KeyAgreement:
    """For one connection of an analyst, and all its runs over the same sites.

    Its X25519 key is never stored. A restarted node has another, and so can't use a mask twice.
    """

    def __init__(
        self, name: str, identity: Identity, charter: Charter, connection: str, sites: list[str]
    ) -> None:
        self._name, self._charter, self._connection = name, charter, connection
        self._identity, self.sites = identity, sorted(sites)
        self._private = X25519PrivateKey.generate()
        public = self._private.public_key().public_bytes_raw().hex()
        signature = identity.sign(self._signed(name, public)).hex()
        self.entry = {"site": name, "key": public, "signature": signature}
        self.secret = identity.secret("low bits")
        self.labels: set[bytes] = set()  # those that its masks have been used for
        self._agreed: str | None = None

    def agree(self, entries: str) -> None:
        """On all the sites' entries, as JSON. It sets the keys `earlier` and `later`."""
        if entries == self._agreed:
            return
        keys = self._verified(json.loads(entries))
        if keys[self._name] != self.entry["key"]:
            raise KeyLost
        shared = {site: self._shared(site, keys) for site in sorted(keys) if site != self._name}
        self.earlier = [key for site, key in shared.items() if site < self._name]
        self.later = [key for site, key in shared.items() if site > self._name]
        self._agreed = entries

    def _verified(self, entries: list[Entry]) -> dict[str, str]:
        sites = self._charter.sites
        if sorted(entry["site"] for entry in entries) != self.sites:
            raise InputError(
                f"A secure sum must be over all the run's sites: {listed(self.sites)}."
            )
        for entry in entries:
            site = entry["site"]
            try:
                sites[site].verify(
                    bytes.fromhex(entry["signature"]), self._signed(site, entry["key"])
                )
            except (InvalidSignature, ValueError):
                raise InputError(
                    f"The key that it is given for {site} was not signed by that site under this "
                    "charter. It was changed on the way, so tell the operators of both."
                ) from None
        return {entry["site"]: entry["key"] for entry in entries}

    def attest_no_rows(self, config: str) -> str:
        return self._identity.sign(self._signed(self._name, f"no rows for {config}")).hex()

    def has_no_rows(self, site: str, config: str, attestation: str) -> bool:
        try:
            signed = self._signed(site, f"no rows for {config}")
            self._charter.sites[site].verify(bytes.fromhex(attestation), signed)
        except (InvalidSignature, ValueError):
            return False
        return True

    def _signed(self, site: str, key: str) -> bytes:
        fingerprint = self._charter.fingerprint
        return masks.digest("fedsim secure sums", fingerprint, self._connection, site, key)

    def _shared(self, site: str, keys: dict[str, str]) -> bytes:
        theirs = X25519PublicKey.from_public_bytes(bytes.fromhex(keys[site]))
        return masks.derive(
            self._private.exchange(theirs), "pair", keys, sorted([site, self._name])
        )


class Mask(Stage):
    step = Step.MASK

    def __init__(
        self,
        keys: KeyAgreement,
        steps: list[dict[str, Any]],
        check_clients: Callable[[Request, Cohort], None],
    ) -> None:
        """`steps` are the run's set-up, as it grows. `check_clients` may refuse a sum over them."""
        self.keys, self._steps, self._check_clients = keys, steps, check_clients
        self._latest: tuple[bytes, Arrays] = (b"", {})

    def seal(self, request: Request, reply: Reply, cohort: Cohort) -> Reply:
        named, rows = {"num-examples": len(cohort)} | reply.sums, reply.rows
        sums = {name: np.asarray(v, None if np.ndim(v) else float) for name, v in named.items()}
        if request.phase == SCORE:
            sums, rows = sums | scores.summed(rows), {}
        if sums.keys() == {"num-examples"}:
            return Reply(rows=rows)
        self._check_clients(request, cohort)
        return Reply(self.masked(sums, request), rows)

    def masked(self, sums: Arrays, request: Request) -> Arrays:
        bits = int(request.options[masks.BITS])
        codes = masks.encoded(sums, bits, len(self.keys.sites), self.keys.secret)
        label = self._label(request, codes)
        if label != self._latest[0]:
            # Two values under one mask would show their difference.
            if label in self.keys.labels:
                raise RunError("It has answered this request before, and has since moved on.")
            self.keys.labels.add(label)
            uploads = masks.masked(codes, bits, label, self.keys.later, self.keys.earlier)
            self._latest = label, uploads
        return self._latest[1]

    def _label(self, request: Request, codes: Arrays) -> bytes:
        """All that was asked. Sites that were asked different things have masks that stay."""
        asked = [*self._steps, request.options]
        options = [{k: v for k, v in each.items() if k not in OWN_OPTIONS} for each in asked]
        arrays = {
            name: [a.dtype.str, a.shape, hashlib.sha256(np.ascontiguousarray(a).data).digest()]
            for name, a in request.arrays.items()
        }
        return masks.digest(options, arrays, masks.layout(codes))


class SecureRun(SiteRun):
    secure = True

    def __init__(self, site: Site, holdings: Holdings, analyst: str, keys: KeyAgreement) -> None:
        super().__init__(site, holdings, analyst)
        self._mask = Mask(keys, self._steps, self._refuse_some_clients)

    def answer(self, message: Message, steps: list[dict[str, Any]]) -> RecordDict:
        if (entries := message.content["config"].get(masks.KEYS)) is not None:
            self._mask.keys.agree(str(entries))
        return super().answer(message, steps)

    def _stages(self) -> list[Stage]:
        return [*super()._stages(), self._mask]

    def _open(self, step: dict[str, Any]) -> dict[str, Any]:
        sites, keys = self.site.charter.sites, self._mask.keys
        empty = json.loads(step.get("empty", "{}"))
        # A site that has no rows for the run would add nothing to any sum.
        needed = [
            s for s in sorted(sites) if not keys.has_no_rows(s, step["config"], empty.get(s, ""))
        ]
        if keys.sites != needed or len(needed) < FEWEST_SITES:
            raise InputError(
                f"A secure run must have all the sites of its charter, and {FEWEST_SITES} or more: "
                f"{listed(sites)}. Leave runtime.sites out, or have everyone pin a new charter."
            )
        about = super()._open(step)
        if self.config.data.test_client is not None:
            raise InputError("Sums with and without a client would show its own. Split by rows.")
        return about

    def _attest_no_rows(self, opening: dict[str, Any]) -> str:
        return self._mask.keys.attest_no_rows(opening["config"])

    def _split(self, step: dict[str, Any]) -> dict[str, Any]:
        remarks = from_json_array(super()._split(step)["about"])
        # The analyst of a rehearsal has the data, and has been told of them already.
        counts = [
            0 if self.site.rehearsal else remarks.get(name, 0) for name in ("warnings", "lost")
        ]
        self._counts = np.array([*(sizes.sum() for sizes in self.sizes.values()), *counts], int)
        self._flow = np.array([*remarks.get("flow", {}).values()], int)
        # 2 for a cell with enough people, and 1 for one with half as many.
        least, cells = self.site.least_rows, [] if self._private else self._cells
        self._support = {
            c.name: min(2, 2 * c.people // least) for c in cells if CLIENT not in c.variables
        }
        told = {name: remarks.get(name, []) for name in ("withheld", "undescribed")}
        told["cells"] = list(self._support)
        # Rounded down to a power of two, as the number of rows follows from it.
        groups = {part: self._most_groups(part) for part in self.sizes if part != "train"}
        rounded = {part: 2 ** count.bit_length() // 2 for part, count in groups.items()}
        return {"about": to_json_array(told | {"groups": rounded})}

    def _describe(self, step: dict[str, Any]) -> dict[str, Any]:
        reply = super()._describe(step)
        if not self.config.shows_sizes:
            reply |= {ROWS + part: np.sign(sizes) for part, sizes in self.sizes.items()}
        if self.config.data.public:
            return reply
        return reply | {DESCRIPTION: to_json_array(unmasked_outline(self._description))}

    def _serve(self, message: Message, options: ConfigRecord) -> RecordDict:
        phase, mask = options["phase"], self._mask
        if phase == masks.KEY:
            return pack_reply({"key": to_json_array(mask.keys.entry)}, {})
        if masks.KEYS not in options:
            raise InputError("It sends only masked sums, and the request has no keys for them.")
        if phase == masks.COLUMNS and self._description and self.run is None:
            sums = self._column_sums(options)
            return pack_reply(mask.masked(sums, Request(masks.COLUMNS, options=dict(options))), {})
        if phase == SCORE and GROUPED in options:
            self._refuse_uneven_groups(options)
        content = super()._serve(message, options)
        # Flower's count of examples is among the masked sums, and no number stands beside those.
        content["metrics"] = MetricRecord({CHANGED: 1} if CHANGED in content["metrics"] else {})
        return content

    def _column_sums(self, options: ConfigRecord) -> Arrays:
        """What the set-up would have told of its rows, were there no masks."""
        sums, levels = {masks.COUNTS: self._counts}, json.loads(str(options["levels"]))
        if len(self._flow):
            sums[masks.FLOW] = self._flow
        if cells := json.loads(str(options["cells"])):
            sums[masks.SUPPORT] = np.array([self._support.get(cell, 0) for cell in cells])
        if not self.config.data.public:
            sums |= column_sums(self._description, levels, self._mask.keys.secret)
        return sums

    def _most_groups(self, part: str) -> int:
        return min(scores.RANDOM_GROUPS, int(self.sizes[part].sum()) // self._least_scored)

    def _refuse_uneven_groups(self, options: ConfigRecord) -> None:
        """A group that some site leaves empty would be a sum over fewer sites."""
        count = options[GROUPED]
        if type(count) is not int or not 1 <= count <= self._most_groups(str(options["part"])):
            raise InputError("Under secure sums, it must have enough rows in each group of scores.")

    def _refuse_some_clients(self, request: Request, cohort: Cohort) -> None:
        """Sums over changing sets give away those who come and go, unless they have noise."""
        if self._adds_noise and self.plan is not None and self.plan.bounds(request.phase):
            return
        part = request.options["part"] if request.phase == SCORE else "train"
        everyone = np.flatnonzero(self._node.client.site.parts[part].sizes)
        if not (len(cohort) and np.isin(everyone, cohort.index).all()):
            raise InputError(
                "A secure sum without noise must be over all clients, as two sums over different "
                "ones would show their difference. Use participation=all."
            )
