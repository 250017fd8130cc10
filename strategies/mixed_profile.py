"""−2 log L as a function of Ψ = ΛΛᵀ alone, with its exact derivatives, from the clients' sums.

    β = S_xx⁻¹ S_xy,   r² = S_yy − S_yx β,   σ² = r²/ν,   Var β = σ² S_xx⁻¹
    ML:    D + ν (1 + log 2πσ²),                  ν = n
    REML:  D + ν (1 + log 2πσ²) + log det S_xx,   ν = n − p

Along symmetric changes E and F of Ψ, and summed over the clients:

    D′ = tr AE,   S′ = −BᵀEB,   D″ = −tr AEAF,   S″ = Bᵀ(EAF + FAE)B
"""

from typing import NamedTuple

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.stats.moments import unpack


class Profile(NamedTuple):
    """Derivatives are by the entries of Ψ's upper triangle."""

    factor: np.ndarray  # Λ
    deviance: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    information: np.ndarray  # −D″, which is about the Hessian's expectation
    precision: np.ndarray  # A, of the mean client
    beta: np.ndarray
    variance: np.ndarray  # σ²
    covariance: np.ndarray  # Var β
    covariance_gradient: np.ndarray

    @classmethod
    def stored(cls, state: Arrays) -> "Profile":
        return cls(*(state[name] for name in cls._fields))


def deviance(s: np.ndarray, log_det: float, freedom: int, reml: bool) -> float:
    """Infinite where rounding has left S with no Cholesky factor."""
    try:
        squares = np.diag(np.linalg.cholesky(s)) ** 2
    except np.linalg.LinAlgError:
        return np.inf
    value = log_det + freedom * (1 + np.log(2 * np.pi * squares[-1] / freedom))
    return float(np.nan_to_num(value + reml * np.log(squares[:-1]).sum(), nan=np.inf))


def profile(factor: np.ndarray, sums: Arrays, clients: int, freedom: int, reml: bool) -> Profile:
    s, q, width = sums["S"], len(factor), len(sums["S"])
    units = unpack(np.eye(len(sums["A"])))  # the E of each entry
    inverse = np.pad(np.linalg.inv(s[:-1, :-1]), (0, 1))
    v = np.append(-np.linalg.solve(s[:-1, :-1], s[:-1, -1]), 1)  # Uv = y − Xβ
    variance = np.linalg.cholesky(s)[-1, -1] ** 2 / freedom
    by_s = np.outer(v, v) / variance + reml * inverse  # the deviance's derivative by S

    s1 = -np.einsum("eab,aubv->euv", units, sums["BB"].reshape(q, width, q, width))
    d1 = np.einsum("eab,ab->e", units, unpack(sums["A"]))
    # Each is a trace of E·A·F·M: with M = A, and with M = B·by_s·Bᵀ.
    abb = np.einsum("kaubv,uv->abk", sums["ABB"].reshape(-1, q, width, q, width), by_s)
    aa = unpack(unpack(sums["AA"]).transpose(1, 2, 0))
    information, s2 = (
        np.einsum("eab,fcd,dabc->ef", units, units, m, optimize=True) for m in (aa, unpack(abb))
    )
    moved, turned = s1 @ v, inverse @ s1
    log_variance = moved @ v / (variance * freedom)  # the gradient of log σ²
    hessian = (
        2 * s2
        - information
        - 2 * moved @ inverse @ moved.T / variance
        - freedom * np.outer(log_variance, log_variance)
        - reml * np.einsum("euv,fvu->ef", turned, turned)
    )
    covariance_gradient = variance * (log_variance[:, None, None] * inverse - turned @ inverse)
    return Profile(
        factor=factor,
        deviance=np.array(deviance(s, float(sums["D"]), freedom, reml)),
        gradient=d1 + np.einsum("euv,uv->e", s1, by_s),
        hessian=(hessian + hessian.T) / 2,
        information=information,
        precision=unpack(sums["A"]) / clients,
        beta=-v[:-1],
        variance=np.array(variance),
        covariance=variance * inverse[:-1, :-1],
        covariance_gradient=covariance_gradient[:, :-1, :-1],
    )
