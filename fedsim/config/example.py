"""The example that `fedsim run` gives with no words: countries' life expectancy by year.

Countries lie on a continuum, so BIC takes as many groups as it is offered. The example therefore
states a number. Any other question, even of the same table, leaves the choice to BIC.
"""

from collections.abc import Sequence
from typing import Any

from fedsim.config import overrides

GROUPS = 4
QUESTION: dict[str, dict[str, Any]] = {
    "data": {
        "_target_": "fedsim.data.readers.gapminder.Gapminder",
        "client": "country",
        "target": "lifeExp",
        "features": ["year"],
    },
    "partition": {"_target_": "fedsim.data.partition.Natural"},
    "strategy": {"_target_": "fedsim.strategies.fedem.FedEm", "components": "auto"},
}


def with_stated_groups(tree: dict[str, Any], words: Sequence[str]) -> dict[str, Any]:
    """The tree that those words gave, with the example's groups unless the words choose any."""
    is_example = all(
        isinstance(tree.get(group), dict) and values.items() <= tree[group].items()
        for group, values in QUESTION.items()
    )
    if not is_example:
        return tree
    given = {overrides.parse(word).key_or_group for word in words}
    given |= overrides.set_in_own_files(words).keys()
    if given & {"strategy.components", "strategy.max_components"}:
        return tree
    return tree | {"strategy": tree["strategy"] | {"components": GROUPS}}
