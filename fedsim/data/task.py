"""What is predicted, and how a model's outputs are scored and shown.

Outputs have a row for each row of data. Where the target has several places, each place's
outputs follow those of the one before.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import listed
from fedsim.data.source import NO_LABEL


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    target: str
    shape: tuple[int, ...]  # of one row's target: empty for a single value

    metric: ClassVar[str]  # the main one

    @property
    def places(self) -> int:
        return math.prod(self.shape)

    @property
    @abstractmethod
    def outputs(self) -> int:
        """What a module's constructor is given under that name."""

    @abstractmethod
    def takes(self, width: int) -> bool:
        """Whether so many outputs for each place can be scored."""

    @abstractmethod
    def encode(self, y: Any) -> np.ndarray: ...

    @abstractmethod
    def scores(self, outputs: np.ndarray, y: np.ndarray) -> Arrays:
        """A value for each row, by name."""

    @abstractmethod
    def constant_scores(self, y: np.ndarray) -> Arrays:
        """Those of the best prediction that ignores the inputs."""

    @abstractmethod
    def predictions(self, outputs: np.ndarray) -> pd.DataFrame: ...

    @abstractmethod
    def describe(self) -> str: ...


@dataclass(frozen=True, kw_only=True)
class Regression(Task):
    # Each is one number, or an array of the target's shape.
    mean: Any
    center: Any
    scale: Any

    metric = "mse"

    @property
    def outputs(self) -> int:
        return self.places

    def takes(self, width: int) -> bool:
        return width == 1

    def encode(self, y: np.ndarray) -> np.ndarray:
        return (y - self.center) / self.scale

    def scores(self, outputs: np.ndarray, y: np.ndarray) -> Arrays:
        return {"mse": self._by_row(((outputs.reshape(y.shape) - y) * self.scale) ** 2)}

    def constant_scores(self, y: np.ndarray) -> Arrays:
        return {"mse": self._by_row((y * self.scale + self.center - self.mean) ** 2)}

    def predictions(self, outputs: np.ndarray) -> pd.DataFrame:
        values = outputs.astype(np.float64) * np.ravel(self.scale) + np.ravel(self.center)
        return (
            numbered("prediction", values)
            if self.shape
            else pd.DataFrame({"prediction": values[:, 0]})
        )

    def describe(self) -> str:
        several = f", with {self.places:,} outputs a row" if self.shape else ""
        return f"regression of {self.target}{several}"

    def _by_row(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), self.places).mean(axis=1) if self.shape else values


@dataclass(frozen=True, kw_only=True)
class Classification(Task):
    classes: list[str]
    shares: list[float]

    metric = "accuracy"

    @property
    def outputs(self) -> int:
        """One for each class; or for two classes, one log-odds for each place."""
        return len(self.classes) if len(self.classes) > 2 else self.places

    def takes(self, width: int) -> bool:
        return width >= len(self.classes) or (width, len(self.classes)) == (1, 2)

    def encode(self, y: Any) -> np.ndarray:
        return (y if self.shape else y.set_categories(self.classes).codes).astype(np.int64)

    def scores(self, outputs: np.ndarray, y: np.ndarray) -> Arrays:
        log_p, labels = self._log_probabilities(outputs), y.ravel().clip(0)
        # An output that isn't a number predicts no class.
        right = np.where(np.isnan(log_p).any(axis=1), np.nan, log_p.argmax(axis=1) == labels)
        surprise = -log_p[np.arange(len(labels)), labels]
        return {"accuracy": self._by_row(right, y), "log_loss": self._by_row(surprise, y)}

    def constant_scores(self, y: np.ndarray) -> Arrays:
        shares, labels = np.maximum(np.array(self.shares), 1e-12), y.ravel().clip(0)
        right, surprise = labels == shares.argmax(), -np.log(shares[labels])
        return {"accuracy": self._by_row(right, y), "log_loss": self._by_row(surprise, y)}

    def predictions(self, outputs: np.ndarray) -> pd.DataFrame:
        chances = np.exp(self._log_probabilities(outputs))
        if not self.shape:
            table = pd.DataFrame({"prediction": np.array(self.classes)[chances.argmax(axis=1)]})
            return table.join(
                pd.DataFrame(chances, columns=self.classes).add_prefix("probability_")
            )
        table = numbered("prediction", chances.argmax(axis=1).reshape(-1, self.places))
        if len(self.classes) > 2:
            return table
        return table.join(numbered("probability", chances[:, 1].reshape(-1, self.places)))

    def describe(self) -> str:
        several = f", with {self.places:,} labels a row" if self.shape else ""
        visible = [name if name.strip() else repr(name) for name in self.classes]
        return f"classification of {self.target} into {listed(visible, 10)}{several}"

    def _log_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return log_probabilities(outputs.reshape(-1, outputs.shape[1] // self.places))

    def _by_row(self, values: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The mean over a row's labels."""
        if not self.shape:
            return values
        labelled = (y != NO_LABEL).reshape(len(y), self.places)
        totals = np.where(labelled, values.reshape(labelled.shape), 0).sum(axis=1)
        return totals / np.maximum(labelled.sum(axis=1), 1)


def log_probabilities(outputs: np.ndarray) -> np.ndarray:
    """A column for each class. A single output is the log-odds of the second of two."""
    logits = outputs.astype(np.float64)
    if logits.shape[1] == 1:
        logits = np.column_stack([np.zeros(len(logits)), logits])
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def numbered(name: str, values: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(values, columns=[f"{name}_{n + 1}" for n in range(values.shape[1])])
