"""statsmodels' MixedLM on the pooled rows, from reading the file to the standard errors."""

import time
from pathlib import Path

import pandas as pd
from statsmodels.regression.mixed_linear_model import MixedLM


def run(path: Path, fixed: str, random: str, client: str) -> tuple[float, float]:
    """The seconds, and the log-likelihood by REML."""
    began = time.perf_counter()
    model = MixedLM.from_formula(fixed, pd.read_csv(path), re_formula=random, groups=client)
    fit = model.fit()
    return time.perf_counter() - began, float(fit.llf)
