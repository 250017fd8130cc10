"""How much noise a schedule needs. Slow answers are kept in the user's cache folder."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from fedsim.base import console, files
from fedsim.privacy import bins, gaussian, poisson
from fedsim.privacy.factorisations import Factorisation, Workload, factorise, lowest_error

METHOD = 1  # raise it with any change that should make cached answers stale


@dataclass(frozen=True, kw_only=True)
class Question:
    mechanism: str
    workload: Workload
    bands: int | None  # None chooses
    most_bands: int
    epsilon: float
    delta: float
    amplification: str  # none, poisson or balls_in_bins
    rate: float


@dataclass(frozen=True, kw_only=True)
class Calibration:
    band: list[float]
    recursive: bool
    sensitivity: float
    noise_multiplier: float
    amplification: str
    obstacle: str | None = None  # why amplification was given up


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
        solve = _poisson if question.amplification == "poisson" else _balls_in_bins
        answer = solve(question, tick)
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
        amplification=amplification,
        **fields,
    )


def _unamplified(question: Question, obstacle: str | None = None) -> Calibration:
    if question.bands is None:
        factors = lowest_error(question.mechanism, question.workload, question.most_bands)
    else:
        factors = factorise(question.mechanism, question.workload, question.bands)
    noise = factors.sensitivity * gaussian.sigma(question.epsilon, question.delta)
    return _answer(factors, noise, "none", obstacle=obstacle)


def _poisson(question: Question, tick: Callable[[float], None]) -> Calibration:
    workload = question.workload
    noise = poisson.noise_multiplier(
        question.epsilon, question.delta, question.rate, workload.steps, tick
    )
    if noise is None:
        return _unamplified(question, "the accountant could not certify a gain")
    return _answer(factorise("gaussian", workload, 1), noise, "poisson", sensitivity=1.0)


def _balls_in_bins(question: Question, tick: Callable[[float], None]) -> Calibration:
    workload, plain = question.workload, _unamplified(question)
    widths = [len(plain.band)]
    if question.bands is None:
        # Amplification favours narrow bands, so the best is at most as wide as without it.
        widths = np.unique(np.geomspace(1, widths[0], 8).round().astype(int)).tolist()
    candidates = [factorise(question.mechanism, workload, bands) for bands in widths]
    usable = [factors for factors in candidates if not bins.obstacle(factors, question.delta)]
    if not usable:
        return _unamplified(question, bins.obstacle(candidates[-1], question.delta))

    def error(factors: Factorisation) -> float:
        noise = bins.Bins(factors, question.epsilon, question.delta).estimate()
        return noise * workload.error(factors.noise)

    factors = min(usable, key=error) if len(usable) > 1 else usable[0]
    noise = bins.Bins(factors, question.epsilon, question.delta).certified(tick)
    if noise is None:
        return _unamplified(question, "its Monte Carlo certificate failed")
    plain_factors = Factorisation(workload, np.array(plain.band), plain.recursive)
    if noise * workload.error(factors.noise) >= plain.noise_multiplier * workload.error(
        plain_factors.noise
    ):
        return _unamplified(question, "it would not lower the noise")
    return _answer(factors, noise, "balls_in_bins")
