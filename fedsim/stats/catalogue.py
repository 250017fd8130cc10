"""The likelihood that each value of `strategy.family` stands for, and which targets it suits."""

from typing import Any, Literal

from fedsim.base.errors import InputError, listed
from fedsim.data.schema import Schema
from fedsim.data.spelling import to_number
from fedsim.stats.categories import Multinomial, Ordinal
from fedsim.stats.cox import PartialLikelihood, Ties
from fedsim.stats.families import ORDINAL, OWN, Response
from fedsim.stats.likelihood import Likelihood, named_likelihood
from fedsim.stats.negative_binomial import NegativeBinomial

GlmFamily = Literal[
    "auto",
    "gaussian",
    "binomial",
    "poisson",
    "quasipoisson",
    "negative_binomial",
    "ordinal",
    "multinomial",
]
COUNTS = ("poisson", "quasipoisson", "negative_binomial")
OF_CLASSES = ("ordinal", "multinomial")
MOST_CLASSES = 50
CODINGS = (["0", "1"], ["1", "2"], ["false", "true"], ["no", "yes"])  # censored, and an event


def glm_model(schema: Schema, family: str) -> tuple[Likelihood, Response]:
    if family == "negative_binomial":
        return NegativeBinomial(), Response(schema, "poisson")
    if family == "ordinal":
        return Ordinal(), Response(schema, ORDINAL)
    if family == "multinomial":
        return Multinomial(), Response(schema)
    response = Response(schema, family)
    return response.family, response


def any_model(schema: Schema, family: str, ties: Ties, own: Any) -> tuple[Likelihood, Response]:
    """That which glm or cox would fit. `own` may be a block that names the user's likelihood."""
    if own is not None:
        return named_likelihood(own), Response(schema, OWN)
    if schema.is_survival:
        return PartialLikelihood(ties), Response(schema)
    return glm_model(schema, family)


def check_target(schema: Schema, family: str, strategy: str, is_ordered: bool) -> None:
    """`is_ordered` says that the formula or the files give the order of its classes."""
    if "trials" in schema.extra_names and family not in ("auto", "binomial"):
        raise InputError(f"cbind() is for a binomial model. Leave strategy.family={family} out.")
    if family not in OF_CLASSES:
        return glm_model(schema, family)[1].check(strategy)
    classes, target = schema.classes or [], schema.target
    if not 2 < len(classes) <= MOST_CLASSES:
        raise InputError(
            f"strategy.family={family} takes 3 to {MOST_CLASSES} classes, but {target} has "
            f"{len(classes) or 'numbers'}. For two, leave the family out; for many, use cut()."
        )
    if not all(schema.class_shares or ()):
        raise InputError(f"A class of {target} has only held-out rows. Hold out fewer.")
    if family == "ordinal" and not is_ordered and None in map(to_number, classes):
        levels = ", ".join(f"'{name}'" for name in classes)
        raise InputError(
            f"The classes of {target} are words, whose order the file doesn't give. Put them in "
            f"order in data.formula, as in ordered({target}, levels=c({levels}))."
        )
    if family == "ordinal" and not schema.has_intercept:
        raise InputError("An ordinal model's cuts are its intercepts. Take the 0 or -1 out.")
    if family == "multinomial" and "offset" in schema.extra_names:
        raise InputError("A multinomial model has no offset(). Take it out of data.formula.")


def check_events(schema: Schema, strategy: str) -> None:
    if not schema.is_survival:
        raise InputError(
            f"strategy={strategy} needs each row's time and event. Name them in a formula, as in "
            "'data.formula=Surv(time, event) ~ age + sex'."
        )
    if [name.lower() for name in schema.classes or ()] not in CODINGS:
        raise InputError(
            f"{schema.target} has the values {listed(schema.classes or ())}, and it isn't "
            "clear which are events. Name those in data.positive=[...]."
        )
