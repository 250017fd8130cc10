"""Measurements as Markdown."""

from collections.abc import Iterable, Sequence
from statistics import median

Samples = Sequence[float]


def faster(name: str, ours: Samples, other: Samples, at_least: float) -> list[str]:
    ratio = median(other) / median(ours)
    verdict = _verdict(f"≥ {at_least:g}×", ratio >= at_least)
    return [name, spread(ours), spread(other), f"{ratio:.2f}× as fast", *verdict]


def costs(
    name: str, ours: Samples, other: Samples, at_most: float | None, unit: str = "s"
) -> list[str]:
    ratio = median(ours) / median(other)
    verdict = _verdict(f"≤ {at_most:.3g}×", ratio <= at_most) if at_most else ["", ""]
    shown = f"{ratio:.{2 if ratio >= 0.1 else 3}f}× the cost"
    return [name, spread(ours, unit), spread(other, unit), shown, *verdict]


def spread(samples: Samples, unit: str = "s") -> str:
    if unit == "s" and max(samples) < 0.9995:
        samples, unit = [1000 * sample for sample in samples], "ms"
    extent = f" ({min(samples):.3g}–{max(samples):.3g})" if len(samples) > 1 else ""
    return f"{median(samples):.3g} {unit}{extent}"


def render(rows: Iterable[list[str]], against: str, note: str, more: Sequence[str] = ()) -> str:
    """`more` heads any cells that were added to the ends of the rows."""
    header = ["", "fedsim", against, "Ratio", "Required", "Met", *more]
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([note, "", lines[0], "|---" * len(header) + "|", *lines[1:]])


def _verdict(required: str, met: bool) -> list[str]:
    return [required, "yes" if met else "**no**"]
