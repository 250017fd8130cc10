"""The public facts of a run, from which its plan is made."""

from dataclasses import dataclass

from fedsim.participation import Participation, Schedule
from fedsim.privacy.form import PrivateForm, Statistic
from fedsim.privacy.settings import Privacy


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    method: str  # its name
    unit: str
    units: int
    clients: int
    trainable: int  # parameters
    rounds: int
    participation: Participation
    cohort: Schedule  # the public one
    deployed: bool
    nodes: int
    survey: tuple[Statistic, ...]  # what fedsim itself asks of every unit: scales and scores

    @property
    def sites(self) -> int:
        """A simulation on one node takes each client for a site."""
        return self.clients if self.nodes == 1 and not self.deployed else self.nodes

    @property
    def method_share(self) -> float:
        """Of the budget. The shares in the method's form are shares of this."""
        return 1 - sum(each.share for each in self.survey)

    @property
    def per_round(self) -> float:
        return self.participation.mean_size(self.units)


def why_public(settings: Privacy, form: PrivateForm, run: RunFacts) -> str | None:
    """Why no kind of sampling can amplify the run's privacy, if none can."""
    if run.participation.size(run.units) == run.units:
        return f"every {run.unit} takes part in every round"
    # Rows are sampled at their own site, each apart from all others.
    if run.unit == "client" and settings.trust != "central":
        return "the server picks the clients, and isn't trusted"
    if run.unit == "client" and run.deployed:
        return "whoever watches the network sees which sites are asked"
    return "the method declares statistics" if form.statistics else None
