"""Where a page and its figures go. Only files that carry our mark are replaced."""

from pathlib import Path

from fedsim.base import files
from fedsim.base.errors import InputError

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


def save(out: Path, page: str, figures: dict[str, str]) -> None:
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
