"""From the pooled columns to a formula's design, with R's treatment contrasts."""

import itertools
from dataclasses import asdict, replace
from math import prod, sqrt
from typing import Any

from fedsim.base.errors import listed
from fedsim.data.formula.design import Design, Product, check_size, term_name
from fedsim.data.formula.syntax import refusal
from fedsim.data.formula.terms import Formula, Term
from fedsim.data.formula.variables import Variable
from fedsim.data.readers.column import level
from fedsim.data.schema import Schema


def with_formula(plain: Schema, formula: Formula, is_standard: bool) -> Schema:
    """`plain` encodes each of the formula's variables by itself."""
    by_term = _coded(plain, formula)
    products = [product for each in by_term.values() for product in each]
    random = None
    if formula.random is not None:
        names = {term: [*map(term_name, each)] for term, each in by_term.items()}
        names[frozenset()] = ["intercept"]
        random = [name for term in formula.random for name in names[frozenset(term)]]
    extra = [name for name, used in (("offset", formula.offsets), ("time", formula.time)) if used]
    design = Design(products, formula.has_intercept, extra, random)

    means, deviations = _moments(plain, products, is_standard)
    is_centred = is_standard and formula.has_intercept
    return replace(
        plain,
        design=asdict(design),
        shape=[len(products)],
        center=means if is_centred else [0.0],
        scale=deviations if is_standard else [1.0],
        fill=means,
        target_center=plain.target_center if is_centred else 0.0,
    )


def _coded(plain: Schema, formula: Formula) -> dict[frozenset[Variable], list[Product]]:
    """A factor loses its reference level where an earlier term covers the term without it."""
    coded: dict[frozenset[Variable], list[Product]] = {}
    has_constant, count = formula.has_intercept, 0
    for term in formula.terms:
        choices = []
        for variable in term:
            rest = frozenset(term) - {variable}
            is_covered = any(rest <= earlier for earlier in coded) if rest else has_constant
            choices.append(_factors(plain, variable, is_covered))
        has_constant |= _is_lone_factor(plain, term)
        check_size(count := count + prod(map(len, choices)))
        # The first variable changes fastest, as in R.
        coded[frozenset(term)] = [list(p[::-1]) for p in itertools.product(*choices[::-1])]
    return coded


def _is_lone_factor(plain: Schema, term: Term) -> bool:
    return len(term) == 1 and plain.columns.get(term[0].name) is not None


def _factors(plain: Schema, variable: Variable, drops_reference: bool) -> list[list[Any]]:
    if (levels := plain.columns.get(variable.name)) is None:
        return [[name, None] for name in variable.names]
    reference = levels[0] if variable.reference is None else variable.reference
    reference = reference if reference in levels else level(reference)
    if reference not in levels:
        raise refusal(f"{variable.name} has no level {reference}. It has {listed(levels, 20)}.")
    ordered = [reference, *(each for each in levels if each != reference)]
    return [[variable.name, each] for each in (ordered[1:] if drops_reference else ordered)]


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
