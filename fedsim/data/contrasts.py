"""From the pooled columns to a formula's design, with R's treatment contrasts."""

import itertools
from dataclasses import asdict, replace
from math import prod, sqrt

from fedsim.base.errors import listed
from fedsim.data.formula.design import Design, Product, check_size, term_name
from fedsim.data.formula.syntax import refusal, subtracted_in
from fedsim.data.formula.terms import Formula, Terms, Variable
from fedsim.data.schema import Schema
from fedsim.data.spelling import is_among
from fedsim.data.tables.column import level

MOST_STRATA = 10**6
OPTIONAL = ("random_only", "strata")  # sites hash a schema, so these are stored only if set


def with_formula(plain: Schema, formula: Formula, is_standard: bool) -> Schema:
    """`plain` encodes each of the formula's variables by itself."""
    _refuse_time_as_term(formula)
    products = _products(plain, formula.fixed)
    fixed, random = len(products), None
    if formula.random is not None:
        # A column that the fixed part has already is shared, whatever the order of its factors.
        known = {frozenset(map(tuple, product)): product for product in products}
        random = ["intercept"] if formula.random.has_intercept else []
        for product in _products(plain, formula.random):
            random.append(term_name(known.setdefault(frozenset(map(tuple, product)), product)))
        products = list(known.values())
    given = {
        "offset": formula.offsets,
        "time": formula.time,
        "entry": formula.entry,
        "trials": formula.counts,
    }
    extra = [name for name, used in given.items() if used]
    strata = list(dict.fromkeys(v.name for v in formula.strata if v.name in plain.columns))
    if (count := prod(len(plain.columns[name] or ()) for name in strata)) > MOST_STRATA:
        raise refusal(f"it makes {count:,} strata, and the limit is {MOST_STRATA:,}. Use fewer.")
    has_intercept = formula.fixed.has_intercept
    design = Design(products, has_intercept, extra, random, len(products) - fixed, strata)

    means, deviations = _moments(plain, products, is_standard)
    is_centred = is_standard and design.has_intercept
    return replace(
        plain,
        design={k: v for k, v in asdict(design).items() if v or k not in OPTIONAL},
        shape=[len(products)],
        center=means if is_centred else [0.0],
        scale=deviations if is_standard else [1.0],
        fill=means,
        target_center=plain.target_center if is_centred else 0.0,
    )


def _refuse_time_as_term(formula: Formula) -> None:
    """The start of a span is known from the outset, and so may be a term."""
    if formula.time is None:
        return
    ends = set(formula.time.columns) - set(subtracted_in(formula.time.value))
    for variable in (*formula.variables, *formula.offsets):
        for name in variable.columns:
            if is_among(name, ends):
                raise refusal(
                    f"{name} is the survival time, so a term of it would predict the outcome from "
                    f"itself. Take {variable.name} out of the terms."
                )


def _products(plain: Schema, terms: Terms) -> list[Product]:
    """By the rule of R's model.matrix.

    A factor loses its reference level where the term without it is empty, or part of an earlier
    term. With no intercept, the first factor of all keeps its reference level regardless.
    """
    products: list[Product] = []
    earlier: list[frozenset[Variable]] = [frozenset()]
    lacks_intercept = not terms.has_intercept
    for term in terms.products:
        choices = []
        for variable in term:
            if plain.columns.get(variable.name) is None:
                choices.append([[name, None] for name in variable.names])
                continue
            levels = _reference_first(variable, plain.columns[variable.name] or [])
            rest = frozenset(term) - {variable}
            if not lacks_intercept and any(rest <= other for other in earlier):
                levels = levels[1:] or levels  # a lone level stays, to be shown as aliased
            lacks_intercept = False
            choices.append([[variable.name, each] for each in levels])
        check_size(len(products) + prod(map(len, choices)))
        # The first variable changes fastest.
        products += [list(each[::-1]) for each in itertools.product(*choices[::-1])]
        earlier.append(frozenset(term))
    return products


def _reference_first(variable: Variable, levels: list[str]) -> list[str]:
    if (given := variable.reference) is None:
        return levels
    word = given.word if given.kind == "text" else str(given)
    readings = [word if word in levels else level(word)]
    if given.kind == "number" and word.isdigit():  # R counts the levels
        readings += levels[int(word) - 1 : int(word)]
    readings = [each for each in dict.fromkeys(readings) if each in levels]
    if not readings:
        raise refusal(f"{variable.name} has no level {word}. It has {listed(levels, 20)}.")
    if len(readings) > 1:
        named, counted = (f"relevel(factor({variable.name}), '{each}')" for each in readings)
        raise refusal(
            f"{word} could be the name of a level of {variable.name}, or its place among "
            f"{listed(levels, 20)}, as in R. Write {named} for the first, or {counted} for the "
            "second."
        )
    return readings + [each for each in levels if each != readings[0]]


def _moments(
    plain: Schema, products: list[Product], is_standard: bool
) -> tuple[list[float], list[float]]:
    """As if a product's factors were independent. Any scale gives the same coefficients."""
    mean = dict(zip(plain.terms, plain.fill, strict=True))
    deviation = dict(zip(plain.terms, plain.scale, strict=True)) if is_standard else {}
    for name, levels in plain.columns.items():
        if levels:
            mean[f"{name}={levels[0]}"] = 1 - sum(mean[f"{name}={each}"] for each in levels[1:])
    means, deviations = [], []
    for product in products:
        center, variance = 1.0, 0.0
        for factor in product:
            m = mean[name := term_name([factor])]
            v = deviation.get(name, 1.0) ** 2 if factor[1] is None else max(m * (1 - m), 0.0)
            center, variance = center * m, variance * (v + m * m) + center * center * v
        has_number = any(level is None for _, level in product)
        means.append(center)
        deviations.append(sqrt(variance) if has_number and variance > 0 else 1.0)
    return means, deviations
