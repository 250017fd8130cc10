"""From the words of `fedsim compare` to the methods, cases, grids and seeds that they name."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

from fedsim.base.errors import InputError, suggest
from fedsim.config import implied, overrides
from fedsim.config.checking import load_config
from fedsim.config.config import Config
from fedsim.config.options import OPTIONAL_GROUPS, option_files, refuse_idle_hydra
from fedsim.config.overrides import Settings, as_words
from fedsim.data.formula.terms import parse

Choices = dict[str, list[str]]
Parsed = dict[tuple[str, str], list[str]]  # by (method's label, key); a shared key's label is empty

OWN = re.compile(r"([\w.+-]+):(?=[\w.]+=)")
SEEDS = ["0", "1", "2"]
MOST_RUNS = 2000
# Without brackets, each of their items would quietly become a case.
LISTS = re.compile(
    r"data\.(features|exclude|categorical|columns|positive|shape|na_values\..*|public\..*)"
    r"|model\.hidden|strategy\.targets|runtime\.sites"
)
# These are never a method's own.
SHARED = ("seed", "out", "metric", "direction", "jobs", "method", "data", "partition")
# A setting for all methods is left out for those whose option of the group has no such key.
OPTIONAL = ("strategy", "privacy", "participation", *OPTIONAL_GROUPS)


@dataclass(frozen=True)
class Design:
    shared: Choices  # a key with several values makes cases
    methods: dict[str, Choices]  # by label; a key with several values makes a grid
    seeds: list[str]
    metric: str | None
    out: str | None
    jobs: int
    direction: str | None  # which way of the metric is better

    def cases(self) -> Iterator[Settings]:
        return _points({key: values for key, values in self.shared.items() if len(values) > 1})

    def fixed(self) -> Settings:
        return {key: values[0] for key, values in self.shared.items() if len(values) == 1}

    def grid(self, label: str) -> Choices:
        return {key: values for key, values in self.methods[label].items() if len(values) > 1}

    def candidates(self, label: str, case: Settings) -> list[Settings]:
        """A method's whole settings in a case, at each point of its grid."""
        shared, unknown = self.fixed() | case, self._unknown_to_all
        return [_fitting(shared, own, unknown) | own for own in _points(self.methods[label])]

    def check_size(self, folds: int = 1) -> None:
        grids = [prod(map(len, own.values())) for own in self.methods.values()]
        each = sum(points for points in grids if points > 1) + len(grids) * len(self.seeds)
        fewer = ", or hold out a share of the clients with data.split=clients" if folds > 1 else ""
        if (count := each * folds * prod(map(len, self.shared.values()))) > MOST_RUNS:
            raise InputError(
                f"That is {count:,} runs, over the {MOST_RUNS:,} allowed. Vary less{fewer}."
            )

    @cached_property
    def _unknown_to_all(self) -> set[str]:
        """These stay in, and so are refused by name."""
        groups = option_files()
        options = _points({key: values for key, values in self.shared.items() if key in groups})
        firsts = [{key: values[0] for key, values in own.items()} for own in self.methods.values()]
        first = self.fixed() | next(self.cases())
        known = (_fitting(first | option, own, set()) for option in options for own in firsts)
        return set(self.shared).difference(*known)


def config_of(settings: Settings) -> Config:
    return load_config(as_words(settings), is_measuring=True)


def design(words: Sequence[str]) -> Design:
    """An experiment's `compare` block gives the first words, and the command's replace them."""
    given = _parsed(words)
    chosen = [f"experiment={name}" for name in given.get(("", "experiment"), [])]
    if len(chosen) > 1:
        raise InputError("Compare one experiment at a time.")
    stored = _parsed(_words_of(overrides.compose(chosen).get("compare") or {})) if chosen else {}
    single_words = [f"{k}={v[0]}" for (label, k), v in given.items() if not label and len(v) == 1]
    in_file = overrides.set_in_own_files(single_words)
    # A comparison sets these for each run, and so would overwrite the file's.
    for key in ("seed", "out", "strategy"):
        if in_file.get(key) is not None:
            value = overrides.quoted(str(in_file[key])) if key == "out" else str(in_file[key])
            stored.setdefault(("", key), [value])
    parsed = _overridden(stored, given)
    found = _from_shared({key: values for (label, key), values in parsed.items() if not label})
    own = {pair: values for pair, values in parsed.items() if pair[0]}
    found = _with_own(found, own, typed=[label for label, _ in given])
    has_formula = "data.formula" in found.shared or in_file.get("data.formula")
    for label, choices in found.methods.items():
        if label in option_files()["strategy"] and label != implied.AUTO:
            choices.setdefault("strategy", [label])
        elif "strategy" not in choices | found.shared and not (chosen or has_formula):
            raise InputError(f"The method {label} has no strategy. Add {label}:strategy=NAME.")
    return found


def _overridden(stored: Parsed, given: Parsed) -> Parsed:
    """The stored words, less those that the given ones replace, and then the given ones."""
    if ("", "metric") in given:  # the experiment's direction was that of its own metric
        stored.pop(("", "direction"), None)
    if ("", "strategy") in given and ("", "method") not in given:
        stored.pop(("", "method"), None)
    # A key typed for all methods replaces their own values. Not so an option, such as `privacy`,
    # or an exception to the experiment's shared value: those are what make the method.
    typed = {key for label, key in given.keys() - stored.keys() if not label}
    replaced = typed.difference(option_files())
    return {pair: values for pair, values in stored.items() if pair[1] not in replaced} | given


def _from_shared(shared: Choices) -> Design:
    """The keys that steer the comparison itself are taken out of `shared`."""
    labels = shared.pop("method", None)
    methods: dict[str, Choices] = {label: {} for label in labels or ()}
    if not labels:
        methods = {name: {"strategy": [name]} for name in shared.pop("strategy", [])}
    single = {}
    for key in ("metric", "direction", "out", "jobs"):
        if len(values := shared.pop(key, [])) > 1:
            raise InputError(f"{key} takes one value.")
        single[key] = overrides.text_of(f"{key}={values[0]}") if values else None
    if not re.fullmatch("[1-9][0-9]{0,2}", jobs := single["jobs"] or "1"):
        raise InputError(f"jobs={jobs} must be a whole number from 1 to 999, such as jobs=2.")
    if (direction := single["direction"]) not in (None, "higher", "lower"):
        raise InputError(f"direction={direction} must be higher or lower: the better way.")
    if direction and not single["metric"]:
        raise InputError("direction= is about a metric of your own. Name that with metric=.")
    seeds = shared.pop("seed", SEEDS)
    return Design(shared, methods, seeds, single["metric"], single["out"], int(jobs), direction)


def _with_own(found: Design, own: Parsed, typed: list[str]) -> Design:
    methods = {label: dict(choices) for label, choices in found.methods.items()}
    for (label, key), values in own.items():
        if key.partition(".")[0] in SHARED:
            raise InputError(f"{label}:{key} can't be a method's own: all must share it.")
        if label in methods:
            methods[label][key] = values
        elif label in typed:  # an experiment may have settings for methods that are left out
            raise InputError(
                f"{label}:{key} names no method. List it in strategy= or method=. "
                + (suggest(label, methods) if methods else "")
            )
    return replace(found, methods=methods)


def _parsed(texts: Sequence[str]) -> Parsed:
    parsed = {}
    for text in texts:
        label = match[1] if (match := OWN.match(text)) else ""
        word = text.removeprefix(f"{label}:") if label else text
        overrides.refuse_unparsable([word], "compare")
        override = overrides.parse(word)
        several = override.is_sweep_override()
        values = overrides.choices(word)
        key = override.key_or_group
        if key != "hydra.searchpath":
            refuse_idle_hydra(key, sweep=False)
        if several and LISTS.fullmatch(key) and not all(v[0] == "[" or v == "null" for v in values):
            raise InputError(
                f"{key} takes a list: write '{key}=[{','.join(values)}]'. "
                "To compare several, put each in brackets of its own."
            )
        if label and "." not in key and key not in (*overrides.compose([]), *SHARED, *OPTIONAL):
            key = f"strategy.{key}"  # as the table spells it
        parsed[label, key] = list(dict.fromkeys(values))
    return parsed


def _words_of(block: object) -> list[str]:
    if not isinstance(block, dict) or any(isinstance(value, dict) for value in block.values()):
        raise InputError(
            "An experiment's `compare` holds a line for each word, as in `privacy.epsilon: [1, 4]`."
        )

    def spelled(value: Any) -> str:
        return ",".join(map(spelled, value)) if isinstance(value, list) else str(value)

    return [f"{key}={spelled(value)}" for key, value in block.items() if value is not None]


def _points(choices: Choices) -> Iterator[Settings]:
    return (dict(zip(choices, point, strict=True)) for point in product(*choices.values()))


def _fitting(shared: Settings, own: Settings, kept: set[str]) -> Settings:
    groups = option_files()
    choosing = {k: v for k, v in (shared | own).items() if k in groups or k == "data.formula"}
    blocks = overrides.compose(as_words(choosing))

    def fits(key: str) -> bool:
        group, _, rest = key.partition(".")
        return group not in OPTIONAL or not rest or rest.partition(".")[0] in blocks.get(group, ())

    return {key: value for key, value in shared.items() if key in kept or fits(key)}


# -- A formula and the methods of inference choose rows for themselves. In a comparison they can't.


def holding_out(design: Design) -> Design:
    """A split that is named holds rows out for any method."""
    first = design.fixed() | next(design.cases())
    if "data.split" in overrides.keys_given(as_words(first)):
        return design
    return replace(design, shared=design.shared | {"data.split": ["rows"]})


def with_formulas_method(design: Design) -> Design:
    """Where no method is named, and a formula has parts that only its own method can fit."""
    if design.methods:
        return design
    trees = [overrides.compose(as_words(design.fixed() | case)) for case in design.cases()]
    formulas = [tree["data"].get("formula") for tree in trees]
    if not any(isinstance(text, str) and parse(text).parts for text in formulas):
        return design
    names = {tree["strategy"].get("name") for tree in trees}
    label = names.pop() if len(names) == 1 else implied.AUTO
    return replace(design, methods={label: {"strategy": [label]}})


def on_same_rows(design: Design) -> Design:
    """If one method takes only the complete rows, all do."""
    treatments = set()
    for tree in _trees(design):
        implied.refuse_imputing(tree)
        treatments.add(tree["data"].get("missing"))
    if "data.missing" in design.shared or not treatments >= {"drop", "impute"}:
        return design
    return replace(design, shared=design.shared | {"data.missing": ["drop"]})


def _trees(design: Design) -> Iterator[dict[str, Any]]:
    for case in design.cases():
        for label in design.methods:
            yield overrides.compose(as_words(design.candidates(label, case)[0]))
