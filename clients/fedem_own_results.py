"""Each client's group and own regression, as files that stay at its site."""

import numpy as np
import pandas as pd

from fedsim.data.schema import Schema
from fedsim.method.node_data import NodeData
from fedsim.protocol.cohort import Cohort


def keep_own_results(
    site: NodeData, units: Schema, cohort: Cohort, posterior: np.ndarray, theta: np.ndarray
) -> None:
    """`posterior` has a column, and `theta` a row, for each group as the results number them."""
    assert site.keep is not None
    chances = {f"posterior_{k}": column for k, column in enumerate(posterior.T, 1)}
    memberships = pd.DataFrame({"component": posterior.argmax(axis=1) + 1} | chances)
    site.keep("memberships.csv", cohort.index, memberships)

    own, terms = units.coefficients(posterior @ theta), ["intercept", *site.schema.terms]
    coefficients = pd.DataFrame({"term": terms * len(own), "estimate": own.ravel()})
    site.keep("coefficients.csv", np.repeat(cohort.index, len(terms)), coefficients)
