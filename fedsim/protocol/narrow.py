"""Terms in a narrow type, such as int8. A client sends them so, and their sum needs a wider one."""

from typing import Any

import numpy as np

from fedsim.base.arrays import Arrays

WIDTH = "bytes-a-number/"  # with a sum's name: what each number of one client's term takes


def summing_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype == np.float16 else np.zeros(0, dtype).sum().dtype


def packed(sums: dict[str, Any], types: dict[str, np.dtype]) -> dict[str, Any]:
    """Sums of terms of those types, each in its terms' type if that holds it, and their widths."""
    sums = dict(sums)
    for name, dtype in types.items():
        total = sums[name]
        if np.ndim(total) and dtype.itemsize < total.itemsize:
            with np.errstate(over="ignore"):
                narrow = total.astype(dtype)
            sums[name] = narrow if np.array_equal(narrow, total) else total
            sums[WIDTH + name] = dtype.itemsize
    return sums


def unpack(sums: Arrays, numbers: dict[str, Any]) -> int:
    """Undoes `packed` in place, and gives the bytes that one client alone would have sent."""
    sent = 0
    for name, array in sums.items():
        if (width := numbers.pop(WIDTH + name, None)) is not None:
            sums[name] = array.astype(summing_type(array.dtype), copy=False)
        sent += array.size * int(width or array.itemsize)
    return sent
