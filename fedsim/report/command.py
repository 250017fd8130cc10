"""`fedsim report`: find the runs, tell their methods and cases apart, and write the page."""

import re
from pathlib import Path

from fedsim.base import console
from fedsim.base.errors import InputError, listed
from fedsim.config import trust
from fedsim.engine.folder import RunFolder
from fedsim.engine.results import Run
from fedsim.report import configs, destination, page, scoring
from fedsim.report.row import Row
from fedsim.report.table import ComparisonTable

MOST_RUNS = 2000


def report(paths: list[Path], out: Path | None) -> Path:
    """`paths` are run folders, or folders of them. Returns the page."""
    folders = list({f.resolve(): f for path in paths for f in _run_folders(path)}.values())
    if len(folders) > MOST_RUNS:
        raise InputError(
            f"These are {len(folders):,} runs, and a page holds {MOST_RUNS:,}. Name fewer."
        )
    out = out or (paths[0] if len(paths) == 1 else Path("runs").absolute()) / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out names the page, so it must end in .html, unlike {out}.")
    destination.refuse_foreign(out)
    figures = destination.figures_folder(out)
    for path in (figures, *figures.glob(".*"), *out.parent.glob(".*.part")):
        trust.refuse_link(path)

    runs, notes = _read(folders)
    rows = _rows(runs)
    table = ComparisonTable(rows, None)
    metric = table.metric.name
    if any(len({run.config["seed"] for run in row.runs}) < len(row.runs) for row in rows):
        notes.append("Some runs share their settings and `seed`. Each still counts as a seed.")
    if others := [run.folder for run in runs if scoring.usual_metric(run) != metric]:
        notes.append(f"These runs have no {metric}; report them apart: {listed(others)}.")
    for note in notes:
        console.warn(note)
    page.write(table, out, notes)
    return out


def _run_folders(path: Path) -> list[Path]:
    if (path / "compare.yaml").is_file() or (
        path.name == "runs" and (path.parent / "compare.yaml").is_file()
    ):
        raise InputError(
            f"{path} holds a comparison, whose runs include tuning trials. Run the same "
            "`fedsim compare` again, as in its command.txt: it skips the finished runs, and "
            "writes its report.html."
        )
    if (path / "config.yaml").is_file():
        return [path]
    if not path.is_dir():
        cause = "is a file" if path.exists() else "doesn't exist"
        raise InputError(f"{path} {cause}. Name a folder that `fedsim run` wrote.")
    inside = [config.parent for config in path.glob("[!.]*/config.yaml")]
    if not inside:
        raise InputError(
            f"{path} is not a run folder, and has none directly inside it. "
            "Name a folder that `fedsim run` wrote."
        )
    return sorted(inside, key=_natural_order)


def _natural_order(folder: Path) -> str:
    """A sweep's job 10 comes after its job 9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), folder.name)


def _read(folders: list[Path]) -> tuple[list[Run], list[str]]:
    """The runs that can be read, and a note on the others: a sweep may have failed jobs."""
    runs, problems = [], []
    for folder in folders:
        try:
            runs.append(_whole(Run(folder)))
        except (InputError, OSError) as error:
            problems.append(str(error))
    if not runs:
        raise InputError(problems[0])
    note = f"{len(problems):,} of {len(folders):,} runs are left out. {' '.join(problems[:3])}"
    return runs, [note] if problems else []


def _whole(run: Run) -> Run:
    for name in ("metrics.jsonl", "clients.csv", "model.safetensors"):
        if not RunFolder(run.folder).result(name).is_file():
            raise InputError(f"{run.folder / name} is missing. Copy the whole run folder.")
    return run


def _rows(runs: list[Run]) -> list[Row]:
    rows: dict[object, Row] = {}
    for run, (method, case) in zip(runs, configs.methods_and_cases(runs), strict=True):
        rows.setdefault((method, *case.items()), Row(method, case)).runs.append(run)
    return list(rows.values())
