"""The server half of IFCA (Ghosh, Chung, Yin and Ramchandran 2020, arXiv 2006.04088), option II.

    θ_j ← θ_j + Σ_i n_i Δ_i / Σ_i n_i, over the clients i that picked j

The paper's clients weigh the same, and ours as their rows n_i do, as in FedAvg. Restarts run side
by side, along the first axis of every array, and the one with the least training loss is kept.
"""

from dataclasses import dataclass

import numpy as np

from fedsim import Reply, Report, Request, Strategy
from fedsim.base.arrays import Arrays
from fedsim.base.settings import Count
from fedsim.method.declaration import Declaration


@dataclass(kw_only=True)
class Ifca(Strategy):
    components: Count
    restarts: Count

    declaration = Declaration(fits_groups=True)

    def initial_state(self) -> Arrays:
        """All models start alike, so the first picks are ties, which the clients break by lot."""
        shape = (self.restarts, self.components)
        theta = np.tile(self.federation.model.initial, (*shape, 1))
        return {"theta": theta, "losses": np.zeros(self.restarts), "rows": np.zeros(shape)}

    def request(self, state: Arrays) -> Request:
        return Request("train", {"theta": state["theta"]})

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        if not reply.sums:
            return state
        step = reply["delta"] / np.maximum(reply["rows"], 1)[..., None]
        # A few clients can't judge the restarts, so earlier rounds stand in for the absent rows.
        absent = 1 - reply["weight"] / self.federation.rows
        totals = {name: absent * state[name] + reply[name] for name in ("losses", "rows")}
        return {"theta": state["theta"] + step, **totals}

    def fitted(self, state: Arrays) -> Arrays:
        """The best restart's models, by the size of their groups. New clients get the first."""
        best = _best(state)
        theta = state["theta"][best, np.argsort(-state["rows"][best], kind="stable")]
        return {"parameters": theta[0], "theta": theta}

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        return {"train_loss": reply["losses"][_best(state)] / reply["weight"]} if reply.sums else {}

    def report(self, state: Arrays) -> Report:
        theta = self.fitted(state)["theta"]
        picks = self.federation.ask(Request("pick", {"theta": theta}))["pick"]
        members = np.bincount(picks, minlength=self.components)
        unused = (
            f"No client picked {np.sum(members == 0)} of the {self.components} models. "
            "Lower strategy.components, or raise strategy.restarts."
        )
        return Report(
            result={"members": members.tolist()},
            clients={"component": picks + 1},
            models={f"component_{j}": model for j, model in enumerate(theta, 1)},
            warnings=[] if members.all() else [unused],
        )


def _best(state: Arrays) -> int:
    return int(np.argsort(state["losses"], kind="stable")[0])  # unlike argmin, it puts NaN last
