"""Independent answers that several tests compare with."""

import numpy as np
import piqp


def piqp_minimum(gram, linear):
    solver, size = piqp.DenseSolver(), len(linear)
    solver.settings.eps_abs = solver.settings.eps_duality_gap_abs = 1e-11
    solver.settings.eps_rel = solver.settings.eps_duality_gap_rel = 1e-11
    ones = np.ones((1, size), order="F")
    solver.setup(np.asfortranarray(2 * gram), linear, ones, np.ones(1), x_l=np.zeros(size))
    assert solver.solve() == piqp.PIQP_SOLVED
    return solver.result.x @ gram @ solver.result.x + linear @ solver.result.x
