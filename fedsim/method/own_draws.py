"""`seed` for a user's own strategy and client, which may draw from the global generators."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from fedsim.aggregation.door import Step
from fedsim.base import randomness
from fedsim.method.federation import Federation
from fedsim.method.node_data import NodeData

# All that the engine calls. Flower's hooks are given the round, and call the rest.
FLOWERS_HOOKS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
OTHER_HOOKS = ("initial_state", "finished", "fitted", "probe", "report")


def of_client(site: NodeData, purpose: str, *keys: int) -> AbstractContextManager[None]:
    """Not at a real site or under secret noise: the draws may be noise that the seed would tell."""
    if site.door.protects or Step.RULES in site.door.steps:
        return nullcontext()
    return randomness.all_globals(randomness.generator(site.seed, f"client's {purpose}", *keys))


class StrategyDraws:
    """Keys each call of a hook by its name and the round, so that a resume draws the same."""

    def __init__(self, federation: Federation, round_: int) -> None:
        self._federation, self._round = federation, round_

    def follow(self, strategy: Any) -> None:
        for hook in (*FLOWERS_HOOKS, *OTHER_HOOKS):
            vars(strategy).pop(hook, None)  # from an earlier beginning
            vars(strategy)[hook] = self._keyed(hook, getattr(strategy, hook))

    def _keyed(self, hook: str, method: Callable[..., Any]) -> Callable[..., Any]:
        federation = self._federation

        def keyed(*arguments: Any, **named: Any) -> Any:
            if federation.occasions is not None:  # one hook calls another, and its draws go on
                return method(*arguments, **named)
            if hook in FLOWERS_HOOKS:
                self._round = arguments[0]
            rng = federation.occasions = federation.rng(f"strategy's {hook}", self._round)
            try:
                with randomness.all_globals(rng):
                    return method(*arguments, **named)
            finally:
                federation.occasions = None

        return keyed
