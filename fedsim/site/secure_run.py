"""A run at a site that has pinned a roster. No sum leaves it without a mask."""

import hashlib
import json
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

from fedsim.aggregation import masks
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
    from_json_array,
    from_record,
    join_rows,
    pack_reply,
    split_rows,
    to_json_array,
)
from fedsim.site import keys
from fedsim.site.budget import Ledger
from fedsim.site.keys import KeyAgreement
from fedsim.site.rules import least_scored
from fedsim.site.run import SiteRun
from fedsim.site.settings import Site

OWN_OPTIONS = ("accepted", "first")  # they differ between the sites


class SecureRun(SiteRun):
    secure = True

    def __init__(self, site: Site, ledger: Ledger) -> None:
        super().__init__(site, ledger)
        self._identity = keys.identity(site.folder)
        self._secret = masks.derive(self._identity.private_bytes_raw(), "low bits")
        self._keys: KeyAgreement | None = None
        self._labels: set[bytes] = set()
        self._latest: tuple[bytes, Arrays] = (b"", {})

    def answer(self, message: Message, steps: list[dict[str, Any]]) -> RecordDict:
        if self._keys is None:
            session = str(message.content["setup"]["session"])
            self._keys = KeyAgreement(self._site.name, self._identity, self._site.roster, session)
        if (entries := message.content["config"].get(masks.KEYS)) is not None:
            self._keys.agree(str(entries))
        return super().answer(message, steps)

    def _open(self, step: dict[str, Any]) -> dict[str, Any]:
        members = self._site.roster.members
        if step.get("secure") and sorted(json.loads(step["sites"])) != sorted(members):
            raise InputError(
                f"A secure run must have just the sites of its roster: {listed(members)}. Change "
                "runtime.sites, or have every operator pin a new roster."
            )
        about = super()._open(step)
        if self.config.data.test_client is not None:
            raise InputError("Sums with and without a client would show its own. Split by rows.")
        outline = from_json_array(about["about"]) | {"least_scored": least_scored(self._site)}
        return {"about": to_json_array(outline)}

    def _split(self, step: dict[str, Any]) -> dict[str, Any]:
        remarks = from_json_array(super()._split(step)["about"])
        told = {key: remarks[key] for key in ("warnings", "withheld", "kept") if key in remarks}
        told |= {"lost": None} if "lost" in remarks else {}  # the number is a statistic of its own
        return {"about": to_json_array(told)}

    def _describe(self, step: dict[str, Any]) -> dict[str, Any]:
        reply = super()._describe(step)
        if self.config.data.public:
            return reply
        return reply | {DESCRIPTION: to_json_array(unmasked_outline(self._description))}

    def _serve(self, message: Message, options: ConfigRecord) -> RecordDict:
        assert self._keys is not None
        phase = options["phase"]
        if phase == masks.KEY:
            return pack_reply({"key": to_json_array(self._keys.entry)}, {})
        if masks.KEYS not in options:
            raise InputError("It sends only masked sums, and the request has no keys for them.")
        if phase == masks.COLUMNS and hasattr(self, "_description") and self.run is None:
            levels = json.loads(str(options["levels"]))
            sums = column_sums(self._description, levels, self._secret)
            return pack_reply(self._masked(sums, message), {})
        if phase == SCORE and GROUPED in options:
            self._refuse_uneven_groups(options)
        content = super()._serve(message, options)
        numbers: dict[str, Any] = dict(content["metrics"])
        clear = {CHANGED: numbers.pop(CHANGED)} if CHANGED in numbers else {}
        sums, rows = split_rows(from_record(content.array_records["arrays"]))
        sums |= {name: np.array(number, float) for name, number in numbers.items()}
        if phase == SCORE:
            sums, rows = sums | scores.summed(rows), {}
        if sums.keys() <= {"num-examples"}:
            return pack_reply(join_rows({}, rows), clear)
        self._refuse_some_clients(message, options)
        return pack_reply(join_rows(self._masked(sums, message), rows), clear)

    def _refuse_uneven_groups(self, options: ConfigRecord) -> None:
        """A group that some site leaves empty would be a sum over fewer sites."""
        count, rows = options[GROUPED], len(self._node.client.site.parts[str(options["part"])].y)
        if type(count) is not int or not 1 <= count <= rows // least_scored(self._site):
            raise InputError("Under secure sums, it must have enough rows in each group of scores.")

    def _refuse_some_clients(self, message: Message, options: ConfigRecord) -> None:
        """Sums over changing sets give away those who come and go, unless they have noise."""
        if self._has_noise(str(options["phase"])):
            return
        part = str(options["part"]) if options["phase"] == SCORE else "train"
        everyone = np.flatnonzero(self._node.client.site.parts[part].sizes) + self._first
        ids = from_record(message.content.array_records["arrays"]).get(ROWS + "id", everyone)
        if not (len(ids) and np.isin(everyone, ids).all()):
            raise InputError(
                "A secure sum without noise must be over all clients, as two sums over different "
                "ones would show their difference. Use participation=all."
            )

    def _has_noise(self, phase: str) -> bool:
        return self._adds_noise and self.plan is not None and bool(self.plan.bounds(phase))

    def _masked(self, sums: Arrays, message: Message) -> Arrays:
        assert self._keys is not None
        bits, sites = (
            int(str(message.content["config"][masks.BITS])),
            len(self._site.roster.members),
        )
        codes = masks.encoded(sums, bits, sites, self._secret)
        label = self._label(message, codes)
        if label != self._latest[0]:
            # Two values under one mask would show their difference.
            if label in self._labels:
                raise RunError("It has answered this request before, and has since moved on.")
            self._labels.add(label)
            uploads = masks.masked(codes, bits, label, self._keys.later, self._keys.earlier)
            self._latest = label, uploads
        return self._latest[1]

    def _label(self, message: Message, codes: Arrays) -> bytes:
        """All that was asked. Sites that were asked different things have masks that stay."""
        asked = [*self._steps, dict(message.content["config"])]
        options = [{k: v for k, v in each.items() if k not in OWN_OPTIONS} for each in asked]
        arrays = {
            name: [array.dtype, array.shape, hashlib.sha256(array.data).digest()]
            for name, array in message.content.array_records["arrays"].items()
            if not name.startswith(ROWS)
        }
        return masks.digest(options, arrays, masks.layout(codes))
