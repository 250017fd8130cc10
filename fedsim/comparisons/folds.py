"""`data.split=each_client`: a fold for each client, which is tuned and trained without it."""

from fedsim.base.errors import InputError, listed
from fedsim.cluster.agreement import check_secure_run
from fedsim.comparisons.design import config_of
from fedsim.config import overrides
from fedsim.config.overrides import Settings
from fedsim.data.dataset import EACH_CLIENT
from fedsim.engine.results import Run
from fedsim.report.standings import Row

UNSPLIT = {"data.split": "rows", "data.test_fraction": "0", "data.validation_fraction": "0"}


class Folds:
    """It opens the same data only once, as on a cluster that asks the sites."""

    def __init__(self) -> None:
        self._found: dict[str, list[Settings]] = {}

    def of(self, settings: Settings) -> list[Settings]:
        """What each fold adds to the settings. Any other split is one fold that adds nothing."""
        config = config_of(settings)
        if config.data.split != EACH_CLIENT:
            return [{}]
        if config.runtime.masks_sums():
            check_secure_run(config)
        key = str([config.tree[part] for part in ("data", "partition", "runtime")])
        if key not in self._found:
            self._found[key] = [_leaving_out(name) for name in _clients(settings)]
        return self._found[key]


def openable(settings: Settings) -> Settings:
    """For a look at the data before there are folds."""
    is_folded = config_of(settings).data.split == EACH_CLIENT
    return settings | UNSPLIT if is_folded else settings


def joined(rows: list[Row]) -> Row:
    """One method's folds as one row. A seed counts only if all of its folds finished."""
    if len(rows) == 1:
        return rows[0]
    by_seed: dict[int, list[Run]] = {}
    for run in (run for row in rows for run in row.runs):
        by_seed.setdefault(run.config["seed"], []).append(run)
    keys = dict.fromkeys(key for row in rows for key in row.chosen)
    return Row(
        rows[0].method,
        rows[0].case,
        runs=[run for runs in by_seed.values() if len(runs) == len(rows) for run in runs],
        failures=[error for row in rows for error in row.failures],
        chosen={k: "/".join(sorted({row.chosen[k] for row in rows if row.chosen})) for k in keys},
        at_edge=[key for key in keys if any(key in row.at_edge for row in rows)],
        folds=len(rows),
    )


def _clients(settings: Settings) -> list[str]:
    config = config_of(settings | UNSPLIT)
    with config.runtime.session():
        census = config.runtime.open(config)[1]
    names = census.names.tolist()
    if not (census.scored.all() or config.score_share):
        raise InputError(
            f"data.split={EACH_CLIENT} needs every client's scores, and these stay at their sites: "
            f"{listed(census.names[~census.scored])}. Their operators can set allow_rows if a "
            "site has several clients."
        )
    if len(names) < 2:
        raise InputError(f"data.split={EACH_CLIENT} needs two clients or more. Set data.client.")
    return names


def _leaving_out(name: str) -> Settings:
    if "${" in name or "\\" in name or not name.isprintable():  # a config would read them as code
        raise InputError(
            f"data.split={EACH_CLIENT} can't name the client {name!r}. Rename it, without "
            "backslashes, line breaks or ${."
        )
    return {"data.split": overrides.quoted(f"client:{name}")}
