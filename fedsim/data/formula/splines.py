"""Natural cubic splines, in the basis that R's `ns` has."""

import numpy as np
from scipy.interpolate import BSpline


def natural_basis(x: np.ndarray, knots: tuple[float, ...]) -> np.ndarray:
    """A column for each knot but one. Beyond the first and the last knot it is linear."""
    low, high = knots[0], knots[-1]
    cubics = BSpline(np.r_[[low] * 3, knots, [high] * 3], np.eye(len(knots) + 2)[:, 1:], 3)
    inside = np.clip(x, low, high)
    values = cubics(inside) + (x - inside)[:, None] * cubics(inside, 1)
    # The combinations whose second derivative is zero at both ends.
    return values @ np.linalg.qr(cubics([low, high], 2).T, mode="complete")[0][:, 2:]
