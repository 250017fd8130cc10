"""A run at a site that has pinned a roster. No sum leaves it without a mask."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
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
    SCORE,
    Reply,
    Request,
    from_json_array,
    pack_reply,
    to_json_array,
)
from fedsim.protocol.state import Cohort
from fedsim.site import keys
from fedsim.site.keys import KeyAgreement
from fedsim.site.rules import least_scored
from fedsim.site.run import SiteRun
from fedsim.site.settings import Site

OWN_OPTIONS = ("accepted", "first")  # they differ between the sites


class Mask(Stage):
    step = Step.MASK

    def __init__(
        self,
        site: Site,
        session: str,
        steps: list[dict[str, Any]],
        check_clients: Callable[[Request, Cohort], None],
    ) -> None:
        """`steps` are the run's set-up, as it grows. `check_clients` may refuse a sum over them."""
        identity = keys.identity(site.folder)
        self.keys = KeyAgreement(site.name, identity, site.roster, session)
        self.secret = masks.derive(identity.private_bytes_raw(), "low bits")
        self._sites, self._steps = len(site.roster.members), steps
        self._check_clients = check_clients
        self._labels: set[bytes] = set()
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
        codes = masks.encoded(sums, bits, self._sites, self.secret)
        label = self._label(request, codes)
        if label != self._latest[0]:
            # Two values under one mask would show their difference.
            if label in self._labels:
                raise RunError("It has answered this request before, and has since moved on.")
            self._labels.add(label)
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

    def answer(self, message: Message, steps: list[dict[str, Any]]) -> RecordDict:
        if not hasattr(self, "_mask"):
            session = str(message.content["setup"]["session"])
            self._mask = Mask(self._site, session, self._steps, self._refuse_some_clients)
        if (entries := message.content["config"].get(masks.KEYS)) is not None:
            self._mask.keys.agree(str(entries))
        return super().answer(message, steps)

    def _stages(self) -> list[Stage]:
        return [*super()._stages(), self._mask]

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
        phase, mask = options["phase"], self._mask
        if phase == masks.KEY:
            return pack_reply({"key": to_json_array(mask.keys.entry)}, {})
        if masks.KEYS not in options:
            raise InputError("It sends only masked sums, and the request has no keys for them.")
        if phase == masks.COLUMNS and hasattr(self, "_description") and self.run is None:
            levels = json.loads(str(options["levels"]))
            sums = column_sums(self._description, levels, mask.secret)
            return pack_reply(mask.masked(sums, Request(masks.COLUMNS, options=dict(options))), {})
        if phase == SCORE and GROUPED in options:
            self._refuse_uneven_groups(options)
        content = super()._serve(message, options)
        # Flower's count of examples is among the masked sums, and no number stands beside those.
        content["metrics"] = MetricRecord({CHANGED: 1} if CHANGED in content["metrics"] else {})
        return content

    def _refuse_uneven_groups(self, options: ConfigRecord) -> None:
        """A group that some site leaves empty would be a sum over fewer sites."""
        count, rows = options[GROUPED], len(self._node.client.site.parts[str(options["part"])].y)
        if type(count) is not int or not 1 <= count <= rows // least_scored(self._site):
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
