"""Which method a config names. Its classes decide, as the server may give it any name."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

from fedsim.base.errors import InputError, listed, suggest
from fedsim.config import implied, overrides

Halves = tuple[str, str]  # the classes of the server and of the client

# `fedsim describe` is no option of a run, so no file names its halves.
DESCRIBE = "fedsim.strategies.describe.Describe", "fedsim.clients.describe.DescribeClient"
STATISTICAL = ("glm", "mixed", "cox", "fedem")


def check_names(allowed: Sequence[str], modules: Collection[str]) -> None:
    names = overrides.options(own=False)["strategy"]
    known = ["describe", *(name for name in names if name != implied.AUTO)]
    for name in allowed:
        module = name.rpartition(".")[0]
        if module and module not in modules:
            raise InputError(f"methods has {name}, but `modules` lacks {module}. Add it there.")
        if not module and name not in known:
            raise InputError(f"methods: there is no {name}. {suggest(name, known)}")


def refuse_others(tree: dict[str, Any], allowed: Sequence[str]) -> None:
    """A class of the site's own may take the place of either half of an allowed method."""
    asked = _halves(tree["strategy"])
    for pair in [("", ""), *(_built_in(name) for name in allowed if "." not in name)]:
        both = zip(asked, pair, strict=True)
        if all(half == usual or ("." in half and half in allowed) for half, usual in both):
            return
    raise InputError(
        f"It doesn't allow the run's method, which is {asked[0]} with {asked[1]}. Its operator "
        f"can add that to `methods` in site.yaml, which has {listed(allowed, 30) or 'none'}."
    )


def is_statistical(tree: dict[str, Any]) -> bool:
    modules = [f"fedsim.clients.{name}" for name in STATISTICAL]
    return _halves(tree["strategy"])[1].rpartition(".")[0] in modules


def _halves(block: Any) -> Halves:
    client = block.get("client") if isinstance(block, dict) else None
    if not isinstance(client, dict):
        raise InputError("The run names no method. Choose one, as in strategy=glm.")
    return str(block.get("_target_") or None), str(client.get("_target_") or None)


@cache
def _built_in(name: str) -> Halves:
    if name == "describe":
        return DESCRIBE
    return _halves(overrides.compose([f"strategy={name}"])["strategy"])
