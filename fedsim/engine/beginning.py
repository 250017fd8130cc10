"""Getting the server and the nodes ready for rounds, from the start or from a checkpoint."""

import json
from pathlib import Path

from fedsim.aggregation.private import Private
from fedsim.engine.folder import Checkpoint
from fedsim.method.own_draws import StrategyDraws
from fedsim.method.strategy import Strategy
from fedsim.privacy.plan import Plan
from fedsim.protocol.messages import Request


def begin(
    strategy: Strategy, plan: Plan | None, saved: Checkpoint, vault: Path, fresh: bool
) -> Private | None:
    """Puts the plan into force and the clients' state in place. A `fresh` run makes its keys."""
    federation, private = strategy.federation, None
    if not type(strategy).__module__.startswith("fedsim."):
        StrategyDraws(federation, saved.progress.round).follow(strategy)
    if plan is not None:
        from fedsim.engine import protection  # it needs SciPy, which is slow to load

        private = protection.enforce(plan, strategy, vault / "server", fresh)
        if saved.spend:
            private.restore(saved.spend)
    # With or without privacy, a declared statistic has a term for each unit.
    form = strategy.private_form() if strategy.unit == "example" else None
    options = {
        "run": saved.progress.run,
        "plan": json.dumps(plan and plan.stored()),
        "declared": " ".join(each.phase for each in form.statistics) if form else "",
        "rounds": saved.progress.planned or federation.rounds,
        "vault": str(vault),
        "fresh": fresh,
        "on_disk": federation.state_on_disk,
    }
    if plan is not None and plan.guarantee.distributed and not federation.deployed:
        options["shares"] = plan.guarantee.sites // (len(federation.bounds) - 1)
    request = Request("node.begin", rows=saved.clients, options=options)
    federation.ask(request, federation.channel.everyone)
    if federation.deployed:
        federation.channel.accepted.update(enumerate(saved.progress.accepted, 1))
    return private
