"""How much noise a schedule needs. Slow answers are kept in the user's cache folder."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np
from platformdirs import user_cache_path
from pydantic import Field

from fedsim.base import console, files
from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Fraction, Share
from fedsim.privacy.accounting import (
    Bins,
    bins_obstacle,
    cyclic_poisson_estimate,
    gaussian_sigma,
    poisson_multiplier,
)
from fedsim.privacy.factorisations import (
    MECHANISMS,
    MOST_STEPS,
    Factorisation,
    Workload,
    best_bands,
    factorise,
    lowest_error,
)
from fedsim.privacy.settings import Delta, Epsilon

METHOD = 1  # raise it with any change that should make cached answers stale


@dataclass(frozen=True, kw_only=True)
class Question:
    mechanism: str
    workload: Workload
    bands: int | None  # None chooses
    most_bands: int
    epsilon: float
    delta: float
    amplification: str  # none, poisson, cyclic_poisson or balls_in_bins
    rate: float
    evaluation_share: float = 0.0  # of μ², spent on every unit beside the updates


@dataclass(frozen=True, kw_only=True)
class Calibration:
    band: list[float]
    recursive: bool
    sensitivity: float
    noise_multiplier: float
    amplification: str
    obstacle: str | None = None  # why amplification was given up
    buffers: list[list[float]] = field(default_factory=list)


def calibrate(question: Question) -> Calibration:
    if question.amplification == "none":
        return _unamplified(question)
    key = hashlib.sha256(json.dumps([METHOD, asdict(question)]).encode()).hexdigest()
    path = user_cache_path("fedsim") / "calibrations" / f"{key}.json"
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads(path.read_text())
        if stored["digest"] == _digest(key, stored["answer"]):
            return Calibration(**stored["answer"])
    with console.working("Calibrating the noise") as tick:
        solvers = {"poisson": _poisson, "cyclic_poisson": _cyclic, "balls_in_bins": _balls_in_bins}
        answer = solvers[question.amplification](question, tick)
    with suppress(OSError):  # a read-only home folder only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        stored = {"answer": asdict(answer), "digest": _digest(key, asdict(answer))}
        files.write_text(path, json.dumps(stored))
    return answer


def _digest(key: str, answer: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([key, answer]).encode()).hexdigest()


def _answer(factors: Factorisation, noise: float, amplification: str, **more: Any) -> Calibration:
    fields: dict[str, Any] = {
        "sensitivity": factors.sensitivity,
        "noise_multiplier": float(noise),
    } | more
    return Calibration(
        band=factors.band.tolist(),
        recursive=factors.recursive,
        buffers=[list(pair) for pair in factors.buffers],
        amplification=amplification,
        **fields,
    )


def _unamplified(question: Question, obstacle: str | None = None) -> Calibration:
    if question.bands is None:
        factors = lowest_error(question.mechanism, question.workload, question.most_bands)
    else:
        factors = factorise(question.mechanism, question.workload, question.bands)
    noise = factors.sensitivity * gaussian_sigma(question.epsilon, question.delta)
    return _answer(
        factors, noise / np.sqrt(1 - question.evaluation_share), "none", obstacle=obstacle
    )


def _poisson(question: Question, tick: Callable[[float], None]) -> Calibration:
    workload = question.workload
    noise = poisson_multiplier(
        question.epsilon,
        question.delta,
        question.rate,
        workload.steps,
        tick,
        question.evaluation_share,
    )
    if noise is None:
        return _unamplified(question, "the accountant could not certify a gain")
    return _answer(factorise("gaussian", workload, 1), noise, "poisson", sensitivity=1.0)


def _cyclic(question: Question, tick: Callable[[float], None]) -> Calibration:
    """The workload's separation is the most groups that there can be."""
    workload, share = question.workload, question.evaluation_share
    most = min(workload.separation, workload.steps)
    if question.bands is not None and min(question.bands, workload.steps) > most:
        return _unamplified(
            question, f"it has {most:,} groups at most, and so too few for the bands"
        )
    alone = replace(workload, participations=1)  # the band's norm is all that its shape costs

    def sampling(bands: int) -> tuple[float, float, float, int]:
        rate = min(1.0, bands * question.rate)
        return question.epsilon, question.delta, rate, -(-workload.steps // bands)

    def error(bands: int) -> float:
        noise = cyclic_poisson_estimate(*sampling(bands), share)
        return noise * factorise(question.mechanism, alone, bands).rmse

    bands = question.bands or best_bands(error, min(most, question.most_bands))
    factors = factorise(question.mechanism, alone, bands)
    bands, norm = len(factors.band), factors.sensitivity
    noise = poisson_multiplier(*sampling(bands), tick, share)
    if noise is None:
        return _unamplified(question, "the accountant could not certify a gain")
    if noise * factors.rmse >= _error(_unamplified(question), workload):
        return _unamplified(question, "it would not lower the noise")
    return _answer(factors, norm * noise, "cyclic_poisson" if bands > 1 else "poisson")


def _error(found: Calibration, workload: Workload) -> float:
    factors = Factorisation(workload, np.array(found.band), found.recursive, found.buffers)
    return found.noise_multiplier * workload.error(factors.noise)


def _balls_in_bins(question: Question, tick: Callable[[float], None]) -> Calibration:
    workload, plain, share = question.workload, _unamplified(question), question.evaluation_share
    widths = [len(plain.band)]
    if question.bands is None:
        # Amplification favours narrow bands, so the best is at most as wide as without it.
        widths = np.unique(np.geomspace(1, widths[0], 8).round().astype(int)).tolist()
    candidates = [factorise(question.mechanism, workload, bands) for bands in widths]
    usable = [factors for factors in candidates if not bins_obstacle(factors, question.delta)]
    if not usable:
        return _unamplified(question, bins_obstacle(candidates[-1], question.delta))

    def error(factors: Factorisation) -> float:
        noise = Bins(factors, question.epsilon, question.delta, share).estimate()
        return noise * workload.error(factors.noise)

    factors = min(usable, key=error) if len(usable) > 1 else usable[0]
    noise = Bins(factors, question.epsilon, question.delta, share).certified(tick)
    if noise is None:
        return _unamplified(question, "its Monte Carlo certificate failed")
    if noise * workload.error(factors.noise) >= _error(plain, workload):
        return _unamplified(question, "it would not lower the noise")
    return _answer(factors, noise, "balls_in_bins")


# -- `fedsim privacy`: what each mechanism would cost, without training.


@dataclass(kw_only=True)
class Planning:
    rounds: Annotated[int, Field(ge=1, le=MOST_STEPS)]
    participations: Count
    min_separation: Count
    bands: Count | Literal["auto"]
    momentum: Fraction
    decay: Share
    epsilon: Epsilon
    delta: Delta

    def table(self) -> dict[str, dict[str, float]]:
        if (self.participations - 1) * self.min_separation >= self.rounds:
            raise InputError(
                f"{self.participations} participations at least {self.min_separation} rounds apart "
                f"don't fit in {self.rounds} rounds. Lower --participations or --min-separation."
            )
        workload = Workload(
            self.rounds, self.participations, self.min_separation, self.decay, self.momentum
        )
        sigma = gaussian_sigma(self.epsilon, self.delta)
        table = {}
        for name in MECHANISMS:
            if self.bands == "auto":
                factors = lowest_error(name, workload, self.rounds)
            else:
                factors = factorise(name, workload, self.bands)
            table[name] = {
                "sensitivity": factors.sensitivity,
                "rmse": factors.rmse,
                "noise_multiplier": factors.sensitivity * sigma,
            } | ({"bands": len(factors.band)} if self.bands == "auto" else {})
        return table
