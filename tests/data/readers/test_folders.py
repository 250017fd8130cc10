"""A file that a folder or a glob passes over is named, with a glob that takes it."""

import re
from pathlib import Path

import pytest

from fedsim.base.errors import InputError
from tests.support.tables import reader


def write(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"x,y\n{number},0.5\n")


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("", ["a.csv", "b.csv", "c/2024/export.csv"]),
        ("", ["a.csv", "c/export.tsv"]),
        ("*.csv", ["a.csv", "c/export.csv"]),
        ("*.csv", ["a.csv", "c.CSV"]),
        ("*", ["a.csv", "c/export.csv"]),
        ("*/rows.csv", ["a/rows.csv", "c/export.csv"]),
        ("*/rows.csv", ["a/rows.csv", "c/2024/rows.csv"]),
    ],
)
def test_a_skipped_file_is_named_with_a_glob_that_works(tmp_path, path, names):
    write(tmp_path, *names)
    (warning,) = reader(tmp_path / path).load().warnings
    assert f"leaves out {names[-1]}," in warning
    source = reader(Path(re.search("such as '(.*)'", warning)[1])).load()
    assert (len(source.client.categories), source.warnings) == (len(names), [])


@pytest.mark.parametrize("path", ["", "*.csv"])
def test_notes_hidden_files_and_runs_are_no_sites(tmp_path, path):
    write(tmp_path, "a.csv", "docs/README.txt", ".git/t.csv", "__MACOSX/a.csv", "plots/a.png")
    write(tmp_path, "runs/first/config.yaml", "runs/first/coefficients.csv")
    assert reader(tmp_path / path).load().warnings == []


def test_a_folder_with_only_subfolders(tmp_path):
    write(tmp_path, "a/rows.csv", "b/rows.csv")
    with pytest.raises(InputError, match=r"\*\*/\*\.csv"):
        reader(tmp_path).load()
