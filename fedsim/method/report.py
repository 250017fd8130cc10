"""What a method adds to the run folder."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from fedsim.base.arrays import Arrays


@dataclass
class Report:
    """A method's own results, as `Strategy.report` gives them.

    Args:
        result: Plain values, which become `result` in summary.json.
        clients: Columns of clients.csv, each with a value for every client that trains.
        files: Tables to write as CSV files, by their file names.
        shown: Tables to print at the end, by their titles.
        warnings: Sentences to print, and to keep in the summary.
        models: More models than the fitted one, each a vector. Each is saved as
            model_NAME.safetensors, and scored on every client as NAME_test_mse and so on.

    Example:
        >>> Report(result={"converged": True}).result
        {'converged': True}
    """

    result: dict[str, Any] = field(default_factory=dict)
    clients: dict[str, Any] = field(default_factory=dict)
    files: dict[str, pd.DataFrame] = field(default_factory=dict)
    shown: dict[str, pd.DataFrame] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    models: Arrays = field(default_factory=dict)
