"""What a runtime finds out about the clients, before any of their rows are described."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays


@dataclass(kw_only=True)
class Census:
    """Who the clients are, and where."""

    names: pd.Index  # of all clients
    population: int  # the first so many clients have training rows
    bounds: np.ndarray  # the i-th node hosts the clients from bounds[i] up to bounds[i + 1]
    target: str
    fingerprint: str  # a resume needs the same
    warnings: list[str]
    missing: pd.DataFrame | None  # empty cells by client and column, and the rows left out
    imputed: bool  # whether any of them are filled in
    scored: np.ndarray  # whether each client gives its scores
    least_scored: int = 1  # under secure sums: the rows that a site needs in a group of scores
    kept_back: np.ndarray | None = None  # whether each client's own model must stay at its site
    truth: Arrays = field(default_factory=dict)  # of generated data
