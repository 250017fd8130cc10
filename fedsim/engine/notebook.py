"""What a notebook needs: handing objects to a run, and seeing its results."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from pandas.plotting import PlotAccessor

from fedsim.base import given
from fedsim.base.errors import InputError
from fedsim.config import written_words
from fedsim.engine.display import score_table

# -- Objects in place of words.


def words_with(overrides: Sequence[str], data: Any, model: Any) -> list[str]:
    """The words, with those that name a data set and a module that are given."""
    words = written_words.split(overrides) if isinstance(overrides, str) else list(overrides)
    typed = keys_of(words)
    if isinstance(data, np.ndarray):
        raise InputError(
            "data is of type ndarray, which has no target. Give a DataFrame, or a pair (x, y)."
        )
    if data is not None and not isinstance(data, pd.DataFrame):
        if typed.get("data", "torch") != "torch" or "data.factory" in typed:
            raise InputError("The words name data, and so does the argument `data`. Drop one.")
        if "data" not in typed:
            words.append("data=torch")
        words.append(f"data.factory={given.DATA}")
    if model is not None:
        if typed.keys() & {"model", "model._target_"}:
            raise InputError("The words name a model, and so does the argument `model`. Drop one.")
        words.append(f"model._target_={_target(model)}")
    return words


def keys_of(words: Sequence[str]) -> dict[str, str]:
    return dict(word.lstrip("+").partition("=")[::2] for word in words)


def _target(model: Any) -> str:
    from torch import nn

    if isinstance(model, nn.Module):
        return given.MODULE
    is_code = inspect.isclass(model) or inspect.isfunction(model)
    if is_code and model.__qualname__.isidentifier():
        return f"{model.__module__}.{model.__qualname__}"
    found = model.__qualname__ if is_code else f"of type {type(model).__name__}"
    raise InputError(
        "model must be a torch.nn.Module, or a class or function of a file's top level that gives "
        f"one, but is {found}. A built-in one is a word, as in model=mlp."
    )


@contextmanager
def usual_torch_modes() -> Iterator[None]:
    """A caller's `no_grad` or `autocast` is for its own code, and must not reach training."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


# -- Showing a run. Most rounds have no scores, and Matplotlib joins only neighbouring points.


class JoiningPlot(PlotAccessor):
    def __call__(self, *args: Any, **options: Any) -> Any:
        earlier = list(getattr(options.get("ax"), "lines", ()))
        drawn = super().__call__(*args, **options)
        for axes in drawn.flat if isinstance(drawn, np.ndarray) else [drawn]:
            for line in (each for each in getattr(axes, "lines", ()) if each not in earlier):
                points = line.get_xydata()
                line.set_data(points[np.isfinite(points).all(axis=1)].T)
        return drawn


class Curve(pd.Series):
    plot = property(JoiningPlot)


class History(pd.DataFrame):
    """A DataFrame whose `plot` joins the rounds that were scored."""

    plot = property(JoiningPlot)
    _constructor_sliced = Curve

    @property
    def _constructor(self) -> type["History"]:
        return History


def as_html(summary: dict[str, Any], folder: object) -> str:
    title = f"{summary['strategy']}: {summary['rounds']:,} rounds, {summary['clients']:,} clients"
    privacy = summary["privacy"] or {}
    notes = [privacy["guarantee"]] if privacy else []
    if privacy and privacy.get("kind") != "rehearsal":
        notes.append(f"Not covered: {'; '.join(privacy['not_covered'])}.")
    notes += [*summary["warnings"], f"Saved in {folder}"]
    scores = score_table(summary["metrics"])
    table = ""
    if len(scores):
        table = scores.to_html(index=False, na_rep="", float_format="{:.4g}".format)
    return f"<p><b>{escape(title)}</b></p>{table}" + "".join(f"<p>{escape(n)}</p>" for n in notes)
