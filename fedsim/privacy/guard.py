"""The guards that carry out a plan: one on the server, and one on each node.

A method only hands over its updates. The guards clip them, add the noise and withhold the rest,
so that no mistake in a method can send more than the plan accounts for.
"""

from pathlib import Path
from typing import Any

import numpy as np

from fedsim.base.errors import RunError
from fedsim.privacy import clipping
from fedsim.privacy.ledger import Releases, Spend
from fedsim.privacy.noise import NoiseStream, secret_randomness
from fedsim.privacy.plan import Plan
from fedsim.protocol.messages import Reply

SERVER = -1  # as the owner of a stream of noise


class Guard:
    def __init__(
        self, plan: Plan, seed: int, vault: Path, fresh: bool, clients: int, trainable: int
    ) -> None:
        self.plan = plan
        self.secret = secret_randomness(plan, seed, vault, fresh)
        self.spend = Spend(plan, clients, limited=plan.unit == "client")
        self._trainable = trainable
        self._streams: dict[int, NoiseStream] = {}
        self._releases = Releases(vault / "releases") if plan.noise_source == "entropy" else None

    def forget(self, up_to: int) -> None:
        if self._releases is not None:
            self._releases.forget(up_to)

    def _release(
        self, total: np.ndarray, round_: int, clients: np.ndarray, steps: dict[int, int]
    ) -> np.ndarray:
        """The sum with the noise of each owner in `steps`, at that owner's step."""

        def noised() -> np.ndarray:
            value = np.array(total, np.float64)
            for owner, step in steps.items():
                stream = self._streams.get(owner) or NoiseStream(
                    self.plan, len(value), self.secret, owner
                )
                if len(self.plan.band) > 1:
                    self._streams[owner] = stream
                value += stream.at(step)
            return value.astype(np.float32)

        return noised() if self._releases is None else self._releases.once(round_, clients, noised)


class NodeGuard(Guard):
    def bound(self, reply: Reply, clients: int) -> dict[str, Any]:
        """All that may leave: the clipped sum and, in simulation, how many were clipped."""
        if reply.updates is None or len(reply.updates) != clients:
            raise RunError("Under privacy, a client's `train` must give `updates`, a row for each.")
        sums = {"update": clipping.bounded_sum(reply.updates[:, : self._trainable], self.plan.clip)}
        if (
            "clipped" in reply.sums
            and self.plan.noise_source == "seed"
            and not self.plan.secret_cohorts
        ):
            sums["clipped"] = reply["clipped"]
        return sums

    def release(self, reply: Reply, round_: int, index: np.ndarray, ids: np.ndarray) -> Reply:
        self.spend.charge(index, round_)
        total = reply.sums.get("update", np.zeros(self._trainable))
        if self.plan.trust == "local":
            steps = (
                self.spend.counts[index] if self.plan.own_releases else np.full(len(ids), round_)
            )
            total = self._release(
                total, round_, ids, dict(zip(ids.tolist(), (steps - 1).tolist(), strict=True))
            )
        return Reply(reply.sums | {"update": total})


class ServerGuard(Guard):
    def release(self, reply: Reply, round_: int, size: int) -> Reply:
        """What the strategy gets in place of the reply, also when nobody answered."""
        total = reply.sums.get("update", np.zeros(self._trainable))
        if self.plan.trust == "central":
            total = self._release(total, round_, reply.clients, {SERVER: round_ - 1})
        # Buffers are never sent, so they don't change.
        update = np.pad(total.astype(np.float32), (0, size - self._trainable))
        sums = {"update": update, "weight": self.plan.divisor}
        return Reply(
            reply.sums | sums,
            clients=reply.clients[:0] if self.plan.secret_cohorts else reply.clients,
        )
