"""The column that says whose each row is. Its cells are names, even if they look like numbers."""

from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.readers.sheet import Sheet, distinct
from fedsim.data.readers.spelling import natural_categories, spell


def client_ids(sheets: list[Sheet], name: str) -> pd.Categorical:
    all_codes: list[np.ndarray] = []
    all_ids: list[str] = []
    for sheet in sheets:
        codes, values = distinct(sheet.column(name))
        ids = _spelled_ids(values)
        if labels := sheet.labels(name):
            ids = [labels.get(code, code) for code in ids]
        if not all(ids) or codes.min() < 0:
            empty = np.array([not text for text in ids] + [True])[codes]
            problem = "the client id is empty. Fill it in, or remove the row."
            raise sheet.error(int(np.argmax(empty)), name, problem)
        all_codes.append(codes + len(all_ids))
        all_ids += ids
    return natural_categories(np.concatenate(all_codes), all_ids)


def _spelled_ids(values: list[Any]) -> list[str]:
    if set(map(type, values)) == {str} and "".join(values).isascii():  # as most are
        return list(map(str.strip, values))
    return list(map(spell, values))
