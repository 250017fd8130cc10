"""Results for each client that may not leave a site, as files that its operator can read."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedsim.base import console, files


class OwnResults:
    """A site's `NodeData.keep`. `names` are its clients', and `folder` is the run's."""

    def __init__(self, folder: Path, names: pd.Index) -> None:
        self._folder, self._names = folder, names

    def __call__(self, file: str, index: np.ndarray, table: pd.DataFrame) -> None:
        named = table.copy()
        named.insert(0, "client", self._names[index])
        files.write_text(self._folder / file, files.to_csv(named))
        console.say(f"Its clients' own results stay here, in {self._folder / file}")
