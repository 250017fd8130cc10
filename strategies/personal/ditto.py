"""The server half of Ditto (Li, Hu, Beirami and Smith 2021, arXiv 2012.04221), which is FedAvg.

    w ← w + Σ_k n_k Δ_k / Σ_k n_k

The sums are over the clients that answered, and n_k is a client's number of rows.
"""

from dataclasses import dataclass

from fedsim import Reply, Report, Strategy
from fedsim.base.arrays import Arrays


@dataclass(kw_only=True)
class Ditto(Strategy):
    def update(self, state: Arrays, reply: Reply) -> Arrays:
        if not reply.sums:
            return state
        return {"parameters": state["parameters"] + reply["delta"] / float(reply["weight"])}

    def report(self, state: Arrays) -> Report:
        return Report(models={"shared": state["parameters"]})
