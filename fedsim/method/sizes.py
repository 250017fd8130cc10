"""The clients' numbers of rows."""

from collections.abc import ItemsView
from typing import Any

import numpy as np

from fedsim.base.arrays import Arrays


class Sizes(np.ndarray):
    """An array of each client's training rows, in which a part's name gives that part's."""

    _parts: Arrays

    @classmethod
    def of(cls, parts: Any) -> "Sizes":
        sizes = parts["train"].view(cls)
        sizes._parts = dict(parts.items())
        return sizes

    def __getitem__(self, key: Any) -> Any:
        return self._parts[key] if isinstance(key, str) else np.asarray(self)[key]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from it is a plain array."""
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def items(self) -> ItemsView[str, np.ndarray]:
        """There is no `keys`, for which pandas would take it as a dict."""
        return self._parts.items()
