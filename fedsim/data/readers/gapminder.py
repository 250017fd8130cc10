"""The built-in table."""

from dataclasses import dataclass
from pathlib import Path

from fedsim.base.errors import InputError
from fedsim.data.readers.table import TableReader


@dataclass(kw_only=True)
class Gapminder(TableReader):
    path: Path | None  # stays None, so that a saved config doesn't depend on the installation

    is_published = True

    def __post_init__(self) -> None:
        if self.path is not None:
            raise InputError("data.path needs a reader, such as data=csv. Add one to the command.")
        super().__post_init__()

    @property
    def location(self) -> Path:
        return Path(__file__).parents[1] / "builtin" / "gapminder.csv"
