"""How a table of coefficients states its ratios and p-values, in files, pages and the terminal."""

import numpy as np
import pandas as pd

SMALLEST_PRINTED = 2e-16


def with_ratio(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """The exponentials of `estimate`, `low` and `high`, side by side as the last columns."""
    sources = {name: "estimate", "ratio_low": "low", "ratio_high": "high"}
    ratios = {new: np.exp(table[old].clip(-700, 700)) for new, old in sources.items()}
    return table.drop(columns=list(sources), errors="ignore").assign(**ratios)


def printed_p_values(values: pd.Series) -> pd.Series:
    text = values.map("{:.3g}".format).mask(values < SMALLEST_PRINTED, f"<{SMALLEST_PRINTED:g}")
    return text.mask(values.isna(), "")
