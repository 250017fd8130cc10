"""What private EM found, in the user's units."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.method.federation import Federation
from fedsim.method.report import Report
from fedsim.privacy.form import Statistic
from fedsim.protocol.messages import Request

from .fedem_intercepts import TypicalRow
from .fedem_private_start import deviation
from .fedem_report import error_of
from .inference import coefficient_table

MEMBERS = Statistic("members", "counts", bound=1.0, share=0.025)


def report(federation: Federation, fitted: Arrays) -> Report:
    """Asking for the members also has each site write down its own clients' results."""
    schema, weights = federation.schema, fitted["weights"]
    noisy = federation.ask(Request(MEMBERS.phase, fitted))[MEMBERS.name]
    noisy = noisy + (federation.population - noisy.sum()) / len(noisy)
    counts = np.rint(noisy.clip(0, federation.population)).astype(np.int64)
    terms, numbers = ["intercept", *schema.terms], np.arange(1, len(weights) + 1)
    estimates = schema.coefficients(fitted["theta"])
    sigmas = np.sqrt(fitted["variance"]) * schema.target_scale
    overview = pd.DataFrame({"weight": weights, "clients": counts, "sigma": sigmas})
    blank = np.full(estimates.size, np.nan)
    table = coefficient_table(terms * len(numbers), estimates.ravel(), blank)
    table.insert(0, "component", np.repeat(numbers, len(terms)))
    components = [
        row | {"coefficients": dict(zip(terms, own, strict=True))}
        for row, own in zip(overview.to_dict("records"), estimates.tolist(), strict=True)
    ]
    overview.insert(0, "component", numbers)
    noise = deviation(federation, MEMBERS)
    centres = TypicalRow.at_centres(schema)
    regressions = centres.shown(
        f"Each group's regression of {schema.target}, with no intervals under privacy",
        table[["component", "term", "estimate"]],
        pd.DataFrame({"estimate": centres.intercepts(fitted["theta"])}),
    )
    title = f"{len(numbers)} groups, whose clients are counted to about ±{noise:,.0f}"
    return Report(
        result=dict.fromkeys(("log_likelihood", "bic", "icl", "converged"))
        | {"family": "gaussian", "components": components}
        | error_of(federation, fitted["theta"]),
        files={"coefficients.csv": table},
        shown={title: overview} | regressions,
        warnings=list(_warnings(counts, noise)),
    )


def _warnings(counts: np.ndarray, noise: float) -> Iterator[str]:
    for k in np.flatnonzero(counts < max(2.5 * noise, 1)):
        yield (
            f"Component {k + 1} has too few clients to be told from the noise, so its coefficients "
            "mean little. Use fewer components, or a larger privacy.epsilon."
        )
