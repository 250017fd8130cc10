"""The files that a folder or a glob passes over, though they may be a site's."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

RUN_FILES = {"config.yaml", "cohort.csv", "command.txt"}  # they mark fedsim's own folders


def first_files(folders: Iterable[Path], is_wanted: Callable[[Path], bool]) -> list[Path]:
    """One for each of the folders that has any, at any depth."""
    found = (_first_file(folder, is_wanted) for folder in sorted(folders))
    return [file for file in found if file is not None]


def _first_file(folder: Path, is_wanted: Callable[[Path], bool]) -> Path | None:
    for parent, folders, names in os.walk(folder):
        is_run = not RUN_FILES.isdisjoint(names)
        folders[:] = [] if is_run else sorted(name for name in folders if name[0] != ".")
        for name in [] if is_run else sorted(names):
            if is_wanted(file := Path(parent, name)):
                return file
    return None
