"""What is predicted, and how rows become a model's numbers and go back to the user's units."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import MISSING, asdict, dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.lib.recfunctions import structured_to_unstructured

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.data import threads
from fedsim.data.formula.design import BALANCED, EXTRA, Design, cell_numbers
from fedsim.data.lazy import LazyRows
from fedsim.data.rows import CACHED, Rows
from fedsim.data.source import NO_LABEL

# -- What is predicted, and how a model's outputs are scored and shown.
#
# Outputs have a row for each row of data. Where the target has several places, each place's
# outputs follow those of the one before.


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
        if self.shape:
            return numbered("prediction", values)
        return pd.DataFrame({"prediction": values[:, 0]})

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
            names = [f"probability_{name}" for name in self.classes]
            return table.join(pd.DataFrame(chances, columns=names))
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


# -- How rows become numbers for a model, and how its numbers go back to the user's units.

Part = tuple[str, list[int], str]  # one of a row's several tensors: its name, shape and type


def shape_of(x: Any) -> dict[str, Any]:
    """Of an array's rows, as a Schema has it. Rows of several tensors are a structured array."""
    if not x.dtype.names:
        return {"shape": list(x.shape[1:])}
    parts = [(name, list(x.dtype[name].shape), x.dtype[name].base.name) for name in x.dtype.names]
    return {"shape": [sum(math.prod(shape) for _, shape, _ in parts)], "parts": parts}


@dataclass(frozen=True, kw_only=True)
class Schema:
    """Plain values only, so that it travels and is stored as JSON."""

    # A table's columns, each with its levels or None for a number. Empty for arrays.
    columns: dict[str, list[str] | None]
    shape: list[int]  # of one encoded row
    # A row is encoded as (value − center) / scale: by column, by channel, or one for all.
    center: list[float]
    scale: list[float]
    fill: list[float]  # what stands in for a table's missing cell: the training mean
    unit_rows: bool
    target: str
    classes: list[str] | None
    class_shares: list[float] | None
    target_mean: float
    target_variance: float
    target_center: float
    target_scale: float
    # Sites hash the JSON, so the rest are stored only where they are set.
    target_shape: list[int] | None = None  # of a target with several values a row
    # Of several outputs, in place of the target's one mean, center and scale.
    output_means: list[float] | None = None
    output_centers: list[float] | None = None
    output_scales: list[float] | None = None
    vocabulary: int | None = None  # how many token ids there are, if the inputs may be such
    given_outputs: int | None = None  # to a module whose head is wider, and so added classes
    design: dict[str, Any] | None = None  # a formula's Design, which is made of `columns`
    parts: list[Part] | None = None  # of a row, which are encoded end to end
    predicts_next: bool | None = None  # each place's target is then the next place's label
    carried: list[str] | None = None  # which of `weight` and `person` a row has
    balanced: list[str] | None = None  # by its weights: the treatment, and then the covariates

    def stored(self) -> dict[str, Any]:
        optional = {field.name for field in fields(self) if field.default is not MISSING}
        return {k: v for k, v in asdict(self).items() if v is not None or k not in optional}

    @cached_property
    def task(self) -> Task:
        target, shape = self.target, tuple(self.target_shape or ())
        if self.classes is not None:
            shares = self.class_shares or []
            return Classification(target=target, shape=shape, classes=self.classes, shares=shares)
        values: Any = self.target_mean, self.target_center, self.target_scale
        if shape:
            several = self.output_means, self.output_centers, self.output_scales
            values = [np.array(each).reshape(shape) for each in several]
        mean, center, scale = values
        return Regression(target=target, shape=shape, mean=mean, center=center, scale=scale)

    @property
    def is_scaled(self) -> bool:
        return self.unit_rows or any(self.center) or set(self.scale) != {1.0}

    @property
    def inputs(self) -> int:
        return int(np.prod(self.shape))

    @property
    def outputs(self) -> int:
        return self.task.outputs

    @property
    def terms(self) -> list[str]:
        """The names of the encoded columns."""
        if self.design is not None:
            return Design(**self.design).terms
        if not self.columns:
            return [f"x{number + 1}" for number in range(self.inputs)]
        return [
            term
            for name, levels in self.columns.items()
            for term in ([name] if levels is None else [f"{name}={level}" for level in levels[1:]])
        ]

    def has_digits(self, terms: Iterable[str]) -> bool:
        """Whether rounding can touch any of these terms. A level's column is exactly 0 or 1."""
        exact = {f"{name}={level}" for name, each in self.columns.items() for level in each or ()}
        return not exact.issuperset(terms)

    @property
    def has_intercept(self) -> bool:
        return self.design is None or self.design["has_intercept"]

    @property
    def random_terms(self) -> list[str] | None:
        return None if self.design is None else self.design["random"]

    @property
    def fixed_inputs(self) -> int:
        """The first so many inputs have a fixed effect, and any others only a random one."""
        return self.inputs - (0 if self.design is None else Design(**self.design).random_only)

    @property
    def extra_names(self) -> list[str]:
        return [*(() if self.design is None else self.design["extra"]), *(self.carried or ())]

    @property
    def strata(self) -> dict[str, Any]:
        """The columns that divide a client's risk sets, with their levels."""
        return {name: self.columns[name] for name in (self.design or {}).get("strata", ())}

    @property
    def factors(self) -> dict[str, Any]:
        """The columns that its terms are made of, with their levels."""
        products = self.design["products"] if self.design else [[*self.columns.items()]]
        return {name: self.columns[name] for product in products for name, _ in product}

    @property
    def whole_terms(self) -> list[str]:
        """For each input, the term that it is a part of, as `stage=II` is of `stage`."""
        if self.design is None:
            sizes = (1 if levels is None else len(levels) - 1 for levels in self.columns.values())
            return np.repeat(list(self.columns), list(sizes)).tolist() or self.terms
        return [
            ":".join(re.sub(r"^((ns|poly)\(.*\))\d+$", r"\1", name) for name, _ in product)
            for product in self.design["products"]
        ]

    @property
    def is_survival(self) -> bool:
        """Whether the target is an event with a time, which is no class to predict or score."""
        return "time" in self.extra_names

    def extra(self, table: Any) -> dict[str, np.ndarray]:
        """Rows to predict have only an `offset` and a `stratum`."""
        present = (name for name in self.extra_names if EXTRA[name] in table)
        extra = {name: table[EXTRA[name]].to_numpy() for name in present}
        if self.strata:
            extra["stratum"] = cell_numbers(table, self.strata)
        if self.balanced and "weight" in extra:
            extra["balanced"] = table[[BALANCED + n for n in self.balanced]].to_numpy(np.float64)
        return extra

    def encode(self, rows: Rows) -> Rows:
        x, y = self.encode_features(rows.x), self.task.encode(rows.y)
        if self.predicts_next:
            y = np.concatenate([y[:, 1:], np.full_like(y[:, :1], NO_LABEL)], axis=1)
        return Rows(x, y, rows.offsets, extra=self.extra(rows.x))

    def encode_features(self, x: Any) -> Any:
        """An array is changed in place, as it may be most of the memory in use."""
        if self.design is not None:
            return self._scaled(Design(**self.design).encode(x, self.columns, self.fill))
        if isinstance(x, pd.DataFrame):
            return self._encode_table(x)
        if isinstance(x, LazyRows):
            return x.encoded(self.encode_features)
        if x.dtype.names:
            x = structured_to_unstructured(x, np.float32).reshape(len(x), self.inputs)
        if list(x.shape[1:]) != self.shape:
            raise InputError(
                f"The rows have shape {x.shape[1:]}, not {tuple(self.shape)} as in training."
            )
        if x.dtype.kind != "f":  # whole numbers stay exact, as they may be token ids
            x = x.astype(np.float32 if np.abs(x).max(initial=0) < 2**24 else np.float64)
        return self._scaled(np.require(x, requirements="W"))

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        if any(self.center) or set(self.scale) != {1.0}:
            center, scale = (self._spread(v).astype(x.dtype) for v in (self.center, self.scale))

            def standardise(rows: slice) -> None:
                block = x[rows]
                block -= center
                block /= scale

            threads.each(standardise, threads.blocks(len(x), CACHED // max(1, self.inputs)), len(x))
        if self.unit_rows:
            norms = np.sqrt(np.square(x).sum(axis=tuple(range(1, x.ndim)), keepdims=True))
            x /= np.where(norms > 0, norms, 1)
        return x

    def to_user_units(self) -> tuple[np.ndarray, np.ndarray, float]:
        """(a, b, c): a model w·x + w₀ has the slopes a∘w, and the intercept b·(w, w₀) + c."""
        center, scale = (
            np.broadcast_to(self._spread(values), self.shape).ravel()
            for values in (self.center, self.scale)
        )
        slopes = self.target_scale / scale
        return slopes, np.r_[-center * slopes, self.target_scale], self.target_center

    def coefficients(self, theta: np.ndarray) -> np.ndarray:
        """Encoded rows of (slopes, intercept), as (intercept, slopes) in the user's units."""
        slopes, intercept, offset = self.to_user_units()
        return np.column_stack([theta @ intercept + offset, theta[:, :-1] * slopes])

    def _spread(self, values: list[float]) -> np.ndarray:
        return np.reshape(values, (-1,) + (1,) * (len(self.shape) - 1))

    def _encode_table(self, table: pd.DataFrame) -> np.ndarray:
        """In blocks of rows, as writing whole columns would go through memory once for each."""
        columns = [
            table[name].to_numpy()
            if levels is None
            else table[name].values.set_categories(levels).codes
            for name, levels in self.columns.items()
        ]
        x, step = np.empty((len(table), self.inputs)), max(4096, 2**18 // max(1, self.inputs))

        def encode_block(span: slice) -> None:
            # It is put together by columns, in the cache, and then turned.
            rows, first = np.empty(x[span].shape, order="F"), 0
            for column, levels in zip(columns, self.columns.values(), strict=True):
                block = column[span, None]
                unknown = np.isnan(block) if levels is None else block < 0
                block = block if levels is None else block == np.arange(1, len(levels))
                end = first + block.shape[1]
                filled = np.where(unknown, self.fill[first:end], block) if unknown.any() else block
                rows[:, first:end], first = filled, end
            x[span] = self._scaled(rows)

        threads.each(encode_block, threads.blocks(len(table), step), len(table))
        return x
