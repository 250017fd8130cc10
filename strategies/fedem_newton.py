"""Federated EM for binary and count targets, whose M-step is one Newton step.

    θ_k ← θ_k + (Σ_j w_jk ZᵀWZ)⁻¹ Σ_j w_jk Zᵀ(y − μ)

If the next round finds that the likelihood fell, half of the step is taken back.
"""

from dataclasses import replace

import numpy as np

from fedsim.protocol.messages import Reply, Request
from fedsim.stats.moments import inverse, unpack

from .fedem_information import Information
from .fedem_regressions import null_directions
from .fedem_settings import EmSettings
from .fedem_starts import EMPTY, Fits, Starts, tie

LONGEST_STEP = 3.0  # as the root mean square of the change in η
MOST_STEPS = 60  # towards the pooled fit
MOST_FINAL_STEPS = 5


def m_step(method: EmSettings, fits: Fits, reply: Reply, pooled: np.ndarray) -> Fits:
    """`pooled` has the moments of all rows."""
    members, clients = reply["members"], method.federation.population
    newton = np.vecdot(inverse(unpack(reply["curvature"])), reply["gradient"][:, None])
    step = fits.padded(np.where(members[:, None] < EMPTY, 0, newton))
    squares = np.vecdot(step @ pooled[:-1, :-1], step) / pooled[-2, -2]
    step /= np.sqrt(np.maximum(squares / LONGEST_STEP**2, 1))[..., None]
    stepped = replace(
        fits,
        theta=fits.theta + step,
        step=step,
        weights=fits.shares(members, clients) if method.learn_weights else fits.weights,
        collapsed=fits.padded(members < 1e-3),
    )
    halved = replace(fits, theta=fits.theta - fits.step / 2, step=fits.step / 2)
    fell = fits.overshot(reply["log_likelihood"])
    return (stepped + halved)[np.arange(len(fits)) + len(fits) * fell]


def starts(method: EmSettings, pooled: np.ndarray) -> Starts:
    """As for a numeric target that is the pooled fit's η, with noise like its residuals in η."""
    federation, fit = method.federation, Fits.one(len(pooled) - 1)
    for _ in range(MOST_STEPS):
        reply = federation.ask(Request("train", fit.mixtures()))
        level, before = reply["log_likelihood"], fit.log_likelihood
        fit = replace(m_step(method, fit, reply, pooled), log_likelihood=np.fmax(level, before))
        if abs(level - before)[0] < 1e-5 * pooled[-2, -2]:
            break
    theta, gram, rows = fit.theta[0, 0], pooled[:-1, :-1], pooled[-2, -2]
    spread = federation.ask(Request("spread", {"theta": theta}))
    variance = min(rows * spread["squares"] / reply["curvature"][0, -1] ** 2, 1)
    cross = gram @ theta
    working = np.block([[gram, cross[:, None]], [cross, theta @ cross + rows * variance]])
    return Starts.prepare(working, spread["scatter"], null_directions(federation, pooled))


def finish(method: EmSettings, fit: Fits) -> Fits:
    """EM creeps where groups overlap, as they do with such targets, so Newton's method ends it."""
    if not (fit.sound[0] and Information.affordable(fit)):
        return fit
    no_terms = np.zeros((0, fit.theta.shape[2]))
    for _ in range(MOST_FINAL_STEPS):
        moved = Information.of(method, fit, no_terms).newton_step()
        level = method.federation.ask(Request("certainty", moved.mixtures()))["log_likelihood"]
        gain = (level - fit.log_likelihood)[0]
        if gain > -tie(fit.log_likelihood)[0]:  # the last step gains less than the rounding
            fit = replace(moved, log_likelihood=level)
        if not gain > 1e-8:
            break
    return fit
