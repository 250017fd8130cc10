"""What a report's files share: where they go, and the figures' look."""

import io
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedsim.base import files
from fedsim.base.errors import InputError

# -- Where a page and its figures go. Only files that carry our mark are replaced.

MARK = "Written by fedsim report"
MARK_WITHIN = 2048  # bytes of a file's start


def figures_folder(out: Path) -> Path:
    return out.with_name(f"{out.stem}_figures")


def refuse_foreign(path: Path) -> None:
    if path.exists() and not _is_ours(path):
        raise InputError(
            f"{path} exists and is not part of a fedsim report, so it is never overwritten. "
            "Move it, or name another page with `fedsim report --out FILE.html`."
        )


def save_page(out: Path, page: str, figures: dict[str, str]) -> None:
    """`figures` are SVG texts by file name. Those of an earlier report are removed."""
    folder = figures_folder(out)
    for path in (out, *(folder / name for name in figures)):
        refuse_foreign(path)
    try:
        (folder if figures else out.parent).mkdir(parents=True, exist_ok=True)
        for old in folder.glob("*.svg"):
            if _is_ours(old):
                old.unlink()
        for name, svg in figures.items():
            files.write_text(folder / name, svg)
        files.write_text(out, page)
    except OSError as error:
        raise InputError(
            f"The report can't be saved: {error}. "
            "Name another page with `fedsim report --out FILE.html`."
        ) from None


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return MARK.encode() in file.read(MARK_WITHIN)
    except OSError:
        return False


# -- Figures: their look, their axes and their form as SVG.

WIDTH = 4.6  # inches: two panels fit across a page, and one is legible on a phone
MOST_NAMED = 40  # clients whose names fit along an axis
LOG_RATIO = 50  # values that span more than this get a log scale
# Okabe and Ito's colours, less the yellow. Markers and dashes tell lines apart in grey print.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vPX<>*"
DASHES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
LOOK = {
    "text.parse_math": False,  # a $ in a name is a $
    "svg.fonttype": "none",  # the browser sets the text, so any script that it has a font for works
    "svg.hashsalt": MARK,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 9.5,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.markersize": 4.5,
}


@dataclass
class Chart:
    """A figure of the page. Each panel is an image of its own, so that they can reflow."""

    name: str  # for its files
    title: str
    caption: str
    panels: list[Axes]
    notes: list[str] = field(default_factory=list)  # what was left out
    tables: list[pd.DataFrame] = field(default_factory=list)


@contextmanager
def our_look() -> Iterator[None]:
    with style.context(["default", LOOK]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def panel(title: str, x: str, y: str, height: float = 3.0) -> Axes:
    heading = wrapped(title, 40, 4)
    axes = Figure((WIDTH, height + 0.17 * heading.count("\n")), layout="constrained").subplots()
    axes.set(title=heading, xlabel=wrapped(x, 40), ylabel=wrapped(y, 28))
    return axes


def line_style(number: int) -> dict[str, Any]:
    return {
        "color": COLOURS[number % len(COLOURS)],
        "marker": MARKERS[number % len(MARKERS)],
        "linestyle": DASHES[number % len(DASHES)],
    }


def level(axes: Axes, value: float, number: int) -> Any:
    """A dotted line across a panel, for a score that doesn't depend on its x."""
    look: dict[str, Any] = line_style(number) | {"linestyle": ":", "markevery": [1]}
    # Its marker is on the panel's edge, where it won't be taken for a point.
    across = axes.get_yaxis_transform()
    return axes.plot([0, 1], [value] * 2, transform=across, clip_on=False, **look)[0]


def legend(axes: Axes, lines: dict[str, Any]) -> None:
    """Below the panel, which grows to make room."""
    labels = [wrapped(label, 46, 3) for label in lines]
    columns = min(3, max(1, 52 // (max(map(len, labels)) + 8)))
    figure: Any = axes.figure
    made = figure.legend(
        lines.values(), ["?"] * len(labels), loc="outside lower center", ncols=columns
    )
    for text, label in zip(made.get_texts(), labels, strict=True):
        text.set_text(label)  # given to legend(), one that starts with _ may be dropped
    rows = -(-sum(label.count("\n") + 1 for label in labels) // columns)
    figure.set_figheight(figure.get_figheight() + 0.2 * rows)


def suits_log(values: np.ndarray) -> bool:
    positive = values[values > 0]
    wide = len(positive) and positive.max() > LOG_RATIO * positive.min()
    return bool(wide and not (values < 0).any())


def log_scale(axes: Axes, which: str) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    axis.set_label_text(f"{axis.get_label_text()} (log scale)")
    axis.set_major_formatter("{x:g}")  # the usual one writes math, which is switched off
    axis.set_minor_locator(ticker.NullLocator())


def share_scale(panels: list[Axes], which: str) -> None:
    limits = np.array([getattr(axes, f"get_{which}lim")() for axes in panels])
    for axes in panels:
        axes.set(**{f"{which}lim": (limits.min(), limits.max())})


def whole_ticks(axes: Axes) -> None:
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))


def heat_map(
    values: np.ndarray, rows: Sequence[str], x: str, y: str, meaning: str, top: float
) -> Axes:
    """Colours run from 0 to `top`. The rows are named if they are few."""
    named = len(rows) <= MOST_NAMED
    axes = panel("", x, y, max(3.2, 1.4 + 0.14 * len(rows)) if named else 3.9)
    image = axes.imshow(values, "Blues", vmin=0, vmax=top, aspect="auto", interpolation="none")
    beyond = "max" if values.max() > top else "neither"
    axes.figure.colorbar(image, ax=axes, label=meaning, extend=beyond)
    axes.grid(False)
    axes.spines[:].set_visible(True)
    axes.set_yticks(*names_as_ticks(rows), fontsize=8)
    return axes


def names_as_ticks(names: Sequence[str]) -> tuple[range, list[str]]:
    shown = names if len(names) <= MOST_NAMED else []
    return range(len(shown)), [shortened(name, 16) for name in shown]


def evenly(count: int, most: int) -> np.ndarray:
    """At most `most` of `count` places, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def shortened(text: str, most: int) -> str:
    """The middle goes, as names and paths tend to differ at their ends."""
    text = " ".join(printable(text).split())
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def wrapped(text: str, width: int, lines: int = 2) -> str:
    return textwrap.fill(shortened(text, width * lines), width, break_on_hyphens=False)


def printable(text: str) -> str:
    """XML can't hold control characters, nor UTF-8 a file name's stray bytes."""
    return UNPRINTABLE.sub("\ufffd", text)


def to_svg(axes: Axes) -> str:
    figure: Any = axes.figure
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Creator": MARK, "Date": None})
    return text.getvalue()
