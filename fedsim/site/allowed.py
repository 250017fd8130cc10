"""The config that a run gets at a site: the analyst's, within what its operator allows."""

import re
from collections.abc import Sequence
from copy import copy
from functools import cache
from typing import Any

import pandas as pd

from fedsim.base.errors import InputError, listed
from fedsim.base.renames import in_current_names
from fedsim.config import overrides
from fedsim.config.checking import check, targets
from fedsim.config.config import Config
from fedsim.config.options import option_files
from fedsim.data import public
from fedsim.data.source import DataSettings, Source
from fedsim.data.spelling import name_key
from fedsim.data.tables.reader import Csv
from fedsim.data.tables.settings import TableSettings, without
from fedsim.site.settings import (
    ANY_PERSON,
    CHOOSING,
    CODE,
    PRIVATE_GLM,
    USUAL_FRACTION,
    Site,
    as_names,
    defaults_of,
    is_private,
    readers,
    reads_own_rows,
)
from fedsim.site.table.cells import RowsRefusal, are_few


def config_at(site: Site, tree: dict[str, Any]) -> Config:
    """A run's config, with this site's data. The site is as `for_run` gave it."""
    tree = in_current_names(tree) | {"out": None, "runtime": defaults_of("runtime=local")}
    _refuse_other_methods(site, tree)
    if site.rehearsal is None:
        _refuse_foreign_code(site, tree)
        data = _own_data(site, _with_own_rule_for_gaps(site, tree))
        tree |= {"data": data, "workdir": str(site.folder)}
        tree |= {"partition": defaults_of("partition=natural")}
    config = check(tree)
    config.data.whole = site.rehearsal is not None
    if isinstance(config.data, TableSettings) and not site.publishes:
        _refuse_excluded_choice(site, config.data)
    if site.publishes:
        assert isinstance(config.data, Csv)
        site.vocabulary.check_names(config.data)
        _check_person(site, config.data.person)
        if site.min_cell:
            site.vocabulary.check_uses(config.data, tree["strategy"].get("family"))
    return config


# -- Which method a config names. Its classes decide, as the server may give it any name.

Halves = tuple[str, str]  # the classes of the server and of the client
# `fedsim describe` is no option of a run, so no file names its halves.
DESCRIBE = (
    "fedsim.strategies.regression.describe.Describe",
    "fedsim.clients.regression.describe.DescribeClient",
)
TRY_GLM = "For a regression, give strategy=glm."
NEEDS_NOISE = "Use a privacy mechanism with privacy.trust=local or distributed"


def describes(tree: dict[str, Any]) -> bool:
    """Whether the config is that of a cohort's table."""
    return tree["strategy"]["_target_"] == DESCRIBE[0]


def is_among(tree: dict[str, Any], allowed: Sequence[str] | None) -> bool:
    """A class of the site's own may take the place of either half of an allowed method."""
    if allowed is None:
        return True
    asked = _halves(tree["strategy"])
    for pair in [("", ""), *(_built_in(name) for name in allowed if "." not in name)]:
        both = zip(asked, pair, strict=True)
        if all(half == usual or ("." in half and half in allowed) for half, usual in both):
            return True
    return False


def may_weigh_rows(tree: dict[str, Any]) -> bool:
    """Whether a model of a numeric target may be other than a linear one."""
    return tree["strategy"].get("family") not in ("auto", "gaussian")


def _halves(block: Any) -> Halves:
    client = block.get("client") if isinstance(block, dict) else None
    if not isinstance(client, dict):
        raise InputError("The run names no method. Choose one, as in strategy=glm.")
    return str(block.get("_target_") or None), str(client.get("_target_") or None)


@cache
def _built_in(name: str) -> Halves:
    if name == "describe":
        return DESCRIBE
    option = "glm" if name == PRIVATE_GLM else name
    return _halves(overrides.compose([f"strategy={option}"])["strategy"])


def _refuse_other_methods(site: Site, tree: dict[str, Any]) -> None:
    key = "methods" if site.budget is None else "private_methods"
    allowed = named = getattr(site, key)
    is_clipped = site.budget is None and is_private(tree) and site.publishes
    if allowed is not None and site.budget is None:
        allowed = [name for name in allowed if name != ("glm" if is_clipped else PRIVATE_GLM)]
    if is_among(tree, allowed):
        return
    if site.budget is None and site.is_noise_only:
        raise InputError(f"It must add noise to all that it sends. {NEEDS_NOISE}.")
    halves, can = _halves(tree["strategy"]), "Its operator can"
    what = PRIVATE_GLM if is_clipped and halves == _built_in("glm") else "that"
    if site.budget is None:
        can = f"{NEEDS_NOISE}, if it has a budget. Or its operator can"
    instead = f" {TRY_GLM}" if "glm" in (allowed or ()) else ""
    raise InputError(
        f"It doesn't allow the run's method, which is {halves[0]} with {halves[1]}.{instead} "
        f"{can} add {what} to `{key}` in site.yaml, which has {listed(named, 30) or 'none'}."
    )


def _refuse_foreign_code(site: Site, tree: dict[str, Any]) -> None:
    built_in = {
        target
        for group in option_files(own=False).values()
        for file in group.values()
        for target in re.findall(r"_target_: (\S+)", file.read_text("utf-8"))
    } | {"fedsim.privacy.settings.Privacy", *DESCRIBE}
    for target in targets(tree):
        module = target.rpartition(".")[0]
        if target not in built_in and module not in site.modules:
            raise InputError(
                f"The run names {target}. Its operator must install that, and add {module} to "
                "`modules` in site.yaml."
            )


# -- The `data` keys that a run may set, with the values by which it could pick out rows refused.

PATHS = ("path", "test_path", "client_file")
# How a file is written is the site's own affair. With these a run could give a column another's
# name, or pass a row off as the header.
FORMS = {"columns", "delimiter", "decimal", "thousands", "encoding", "header_line", "sheet"}
FORMS |= {"date_format", "download", "device", "lazy", "workers"}
# Only the operator may set these: they name code to run, a folder to load, or the values that
# become clients' names and so leave the site.
RESERVED = (*CODE, "encoder", "client", "keys")
# Nor these, which say how cells are read or which rows count: two runs that differed in one could
# differ by a chosen row, and many seeds' sums could be solved for each row.
READING = ("na_values", "as_written", "level_order", "max_rows", "split_seed")
# With the other keys a run could count rows that match a value of its choice, free of charge.
FREE_UNDER_BUDGET = {"split_seed", "test_fraction", "validation_fraction", "scale", "public"}
FRACTIONS = ("test_fraction", "validation_fraction")
FRACTION_STEP = 0.05  # two shares that are closer could hold out the same rows but one


def _with_own_rule_for_gaps(site: Site, tree: dict[str, Any]) -> dict[str, Any]:
    """A regression asks for complete rows by default, which is no reason to refuse it."""
    if tree["data"].get("missing") == "drop" and site.data.get("missing") == "error":
        return tree["data"] | {"missing": "error"}
    return tree["data"]


def _own_data(site: Site, asked: dict[str, Any]) -> dict[str, Any]:
    usual = readers().get(asked["_target_"])
    if usual is None:  # a reader from `modules`, which may have a table's keys too
        table = defaults_of("data=csv")
        usual = {key: table.get(key) if key in READING else None for key in asked}
    if not reads_own_rows(usual):
        raise InputError("It trains only on its own file. Name the file's kind, as in data=csv.")
    own = site.given_data
    if site.publishes:
        _refuse_reshaping(site, asked)
        own = {k: v for k, v in own.items() if k not in ("exclude", "categorical")}
    if dropped := [f"data.{key}" for key in own if key not in usual]:
        raise InputError(
            f"Its operator sets {listed(dropped)}, which the run's reader doesn't take. "
            "Name the file's kind, as in data=csv, or have site.yaml changed."
        )
    if "path" not in usual and "factory" not in own:
        raise InputError("Its operator sets no data.factory. Have site.yaml changed.")
    own |= {key: str(site.path_of(key)) for key in PATHS if key in own}
    _refuse_split(asked, own, site.least_rows > 1)
    _refuse_excluded(asked, own)
    block = _merged(site, asked, own, usual)
    return _for_published(site, block) if site.publishes else block


def _merged(
    site: Site, asked: dict[str, Any], own: dict[str, Any], usual: dict[str, Any]
) -> dict[str, Any]:
    """Each of the reader's keys, from the run, from the operator or from the defaults."""
    block = {"_target_": asked["_target_"]}
    for key in usual.keys() - block.keys():
        default = usual[key]
        wish, fixed = asked.get(key, default), own.get(key, default)
        if key in PATHS or key in FORMS:
            block[key] = fixed
        elif key in own or _is_operators(site, key):
            if _spelled(wish) not in (_spelled(default), _spelled(fixed)):
                raise InputError(
                    f"The run has data.{key}={wish}, but its operator sets that key, and "
                    f"site.yaml has {own.get(key, 'none')}. Make them agree: leave it out of "
                    "the run, and have the operator set it under `data` if it is needed."
                )
            block[key] = fixed
        else:
            block[key] = wish
    return block


def _is_operators(site: Site, key: str) -> bool:
    if key in CHOOSING:  # under a budget, the number of chosen rows would have no noise
        return site.budget is not None or bool(site.min_cell and not site.publishes)
    # A published table's vocabulary leaves a run no way to choose rows by their values.
    if site.budget is not None and (site.is_noise_only or not (site.publishes and site.min_cell)):
        return key not in FREE_UNDER_BUDGET
    return key in (*RESERVED, *READING)


def _spelled(value: Any) -> Any:
    """As settings read it: a lone name is a list of one, and a number may be a name."""
    if isinstance(value, dict):
        return {str(key): _spelled(item) for key, item in value.items() if item is not None}
    return [str(item) for item in (value if isinstance(value, list) else [value])]


def _refuse_reshaping(site: Site, asked: dict[str, Any]) -> None:
    if asked["_target_"] != defaults_of("data=csv")["_target_"]:
        raise InputError("It publishes a table. Use data=csv, whatever kind its file is.")
    for part in ("test", "validation") if site.least_rows > 1 else ():
        share = site.held_out_share(part)
        if asked.get(key := f"{part}_fraction") not in (0, share, defaults_of("data=csv")[key]):
            raise InputError(
                f"Its {part} rows are fixed, as two choices could differ by a few people. Use "
                f"data.{key}={share:g} or 0, or have its operator set it in site.yaml."
            )


def _for_published(site: Site, block: dict[str, Any]) -> dict[str, Any]:
    """The table has been read already, so its cells are to be taken as they are."""
    usual, known = defaults_of("data=csv"), site.vocabulary
    block |= {key: usual[key] for key in (*FORMS, "na_values", "level_order") if key in usual}
    for key in ("exclude", "categorical"):
        block[key] = [name for name in as_names(block[key]) if name in known]
    as_written = [name for name in known.names if known[name].kind == "category"]
    return block | {"path": None, "as_written": as_written}


def _refuse_split(asked: dict[str, Any], own: dict[str, Any], is_ruled: bool) -> None:
    """`own` is what the operator has set, and `is_ruled` says that `min_cell` applies."""
    if "split" not in own and str(asked.get("split")).startswith("last:"):
        raise InputError(
            f"The run has data.split={asked['split']}, which would choose the rows to hold out. "
            "Leave that out, or have its operator set it under `data` in site.yaml."
        )
    for key in FRACTIONS if is_ruled else ():
        if key in own or not isinstance(share := asked.get(key), float):
            continue
        if str(own.get("split")).startswith("last:") and share not in (0, USUAL_FRACTION):
            raise InputError(
                f"data.{key}={share} would choose where the last rows begin. Use 0 or "
                f"{USUAL_FRACTION}, or have its operator set it under `data` in site.yaml."
            )
        if round(share / FRACTION_STEP, 9) % 1:
            raise InputError(
                f"With min_cell in site.yaml, data.{key} must be a multiple of {FRACTION_STEP}, "
                "as two close shares could differ by one row. Round it, or have its operator set "
                "it under `data` in site.yaml."
            )


def _refuse_excluded(asked: dict[str, Any], own: dict[str, Any]) -> None:
    """The reader itself refuses an excluded column as the target, or in a formula."""
    excluded = {name_key(name) for name in as_names(own.get("exclude"))}
    for key in ("features", "categorical", "public"):
        for name in as_names(None if key in own else asked.get(key)):
            if name_key(name) in excluded:
                raise InputError(
                    f"data.{key} names {name}, which its operator excludes. Leave that column out."
                )


def _refuse_excluded_choice(site: Site, data: TableSettings) -> None:
    if all(getattr(data, key) is None or site.data.get(key) for key in CHOOSING):
        return
    for name in [*data.read_besides, *as_names(data.person)]:
        if not without([name], as_names(site.data.get("exclude"))):
            raise InputError(f"The run uses {name}, which its operator excludes. Leave it out.")


def _check_person(site: Site, name: str | None) -> None:
    known = map(name_key, [ANY_PERSON, *as_names(site.person)])
    if name is not None and (name_key(name) not in known or name in site.vocabulary):
        raise InputError(
            f"It doesn't know people by {name}. Give data.person={ANY_PERSON}, which stands "
            "for whatever `person` is in each site.yaml."
        )


def refuse_filter(source: Source, data: DataSettings) -> None:
    """Under `missing=drop`, a list of levels that lacks one would choose the rows that are kept."""
    x = source.x
    for name in x.select_dtypes("category") if isinstance(x, pd.DataFrame) else ():
        if not x[name].dropna().isin(public.levels(data, name)).all():
            raise RowsRefusal(
                f"data.public lacks a level of {name}, whose rows would be dropped, and with "
                "min_cell in site.yaml a run can't choose its rows. List every level, leave the "
                "column out, or have its operator set data.public in site.yaml."
            )


def names_rare_value(source: Source, data: DataSettings, least: int) -> bool:
    """Whether `positive` does. Runs with and without that value would differ by its rows."""
    if not isinstance(data, Csv) or not data.positive:
        return False
    plain = copy(data)
    plain.positive, plain.formula, plain.features, plain.public = None, None, [], {}
    plain.task = "auto"
    return are_few(pd.Series(plain.load().y[source.y == "1"]).value_counts(), least)
