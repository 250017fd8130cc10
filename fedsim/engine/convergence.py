"""Whether a linear model that was trained by rounds has reached its fit.

A simulation measures the way to the maximum likelihood. Where nothing more may be asked, or the
method aims elsewhere, the rounds can show that it hasn't converged, but never that it has.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedsim.engine import folder
from fedsim.engine.loop import Loop
from fedsim.method.declaration import is_built_in
from fedsim.method.federation import Federation
from fedsim.method.strategy import Report
from fedsim.protocol.messages import Request
from fedsim.stats.optimum import NEWTON_SUMS, NewtonStep
from fedsim.training.settings import local_settings

MOST_WORK = 2**34  # rows × parameters²
MOST_SHOWN = 10
NOT_A_FIT = "Training has not converged, so coefficients.csv does not hold the regression's fit"
OFF = (
    f"{NOT_A_FIT}. Raise rounds or strategy.lr. If the loss has stopped falling, lower "
    "strategy.lr, or use strategy=scaffold. strategy=glm fits a number or two classes exactly."
)
DRIFTING = f"{NOT_A_FIT}: some coefficients were still moving steadily. Raise rounds."
NOISIER = " That also adds noise, which may be what moves them, so rehearse it first."


def judge(loop: Loop, parameters: np.ndarray, personal: np.ndarray | None) -> Report:
    """`converged` in its result is None where that can't be told."""
    federation = loop.federation
    if loop.strategy.finished(loop.checkpoint.server):  # it has a rule of its own, or is exact
        return Report()
    if groups := _groups(loop, parameters, personal):
        gaps = pd.concat(list(_gaps(federation, groups)), ignore_index=True)
        if gaps.empty:
            return Report(result={"converged": True})
        worst = gaps.nlargest(MOST_SHOWN, "standard_errors_apart")
        title = "Not converged: a step of Newton's method would move these coefficients most"
        result = {"converged": False, "furthest_from_fit": worst.to_dict("records")}
        return Report(result=result, shown={title: worst}, warnings=[OFF])
    if loop.progress.trail is None:
        return Report()
    slopes = np.arange(len(parameters)) < federation.model.layout["bias"][0].start
    if folder.drifting(loop.progress, parameters, slopes).any():
        noisier = NOISIER if loop.private else ""
        return Report(result={"converged": False}, warnings=[DRIFTING + noisier])
    return Report(result={"converged": None})


def marked(coefficients: pd.DataFrame, result: dict[str, object]) -> pd.DataFrame:
    """coefficients.csv is often read without the summary, so it says if it may be no fit."""
    converged = result.get("converged", True)
    if converged:
        return coefficients
    return coefficients.assign(converged="unknown" if converged is None else "no")


def _groups(
    loop: Loop, parameters: np.ndarray, personal: np.ndarray | None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each model, with the clients whose rows it is meant to fit. Empty if there is no asking."""
    federation, strategy, client = loop.federation, loop.strategy, loop.config.make_client()
    work = federation.rows * len(parameters) ** 2
    if loop.private is not None or federation.deployed or work > MOST_WORK:
        return []
    if len(parameters) > folder.MOST_IN_TRAIL or not hasattr(client, NEWTON_SUMS):
        return []
    is_ours = is_built_in(client) and is_built_in(strategy)
    # Each of these moves the optimum.
    penalised = getattr(strategy, "weight_decay", 0) or local_settings(client).weight_decay
    clipped = getattr(client, "clip", None) not in (None, "auto")
    if not is_ours or penalised or clipped or loop.config.data.transform is not None:
        return []
    if personal is None:
        return [(parameters, np.arange(federation.population))]
    if not strategy.declaration.fits_groups:
        return []
    models, picks = np.unique(personal, axis=0, return_inverse=True)
    return [(model, np.flatnonzero(picks == number)) for number, model in enumerate(models)]


def _gaps(
    federation: Federation, groups: list[tuple[np.ndarray, np.ndarray]]
) -> Iterator[pd.DataFrame]:
    """For each group, the coefficients that are far from its fit, in the user's units."""
    schema, classes = federation.schema, federation.schema.classes
    for parameters, clients in groups:
        tensors = federation.model.to_tensors(parameters)
        theta = np.column_stack(list(tensors.values())).astype(float)
        sums = federation.ask(Request(NEWTON_SUMS, {"theta": theta}), clients).sums
        rows = int(federation.sizes["train"][clients].sum())
        newton = NewtonStep.of(sums, theta.shape, rows, classes is not None)
        fit = theta + newton.step
        uncentred = fit.copy()
        uncentred[:, -1] += schema.target_center / schema.target_scale
        # The user's terms begin with the intercept.
        output, term = np.nonzero(np.roll(newton.matters(uncentred), 1, axis=1))
        about = {"group_of": federation.names[clients[0]]} if len(groups) > 1 else {}
        if classes is not None and len(classes) > 2:
            about["class"] = np.array(classes)[output]
        apart = np.abs(newton.step[output, term - 1]) / newton.errors[output, term - 1]
        columns = {
            "term": np.array(["intercept", *schema.terms])[term],
            "estimate": schema.coefficients(theta)[output, term],
            "after_the_step": schema.coefficients(fit)[output, term],
            "standard_errors_apart": apart,
        }
        yield pd.DataFrame(about | columns)
