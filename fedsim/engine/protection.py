"""Making a run's privacy plan, putting it into force, and stating what it covered."""

from pathlib import Path
from typing import Any

import numpy as np

from fedsim.aggregation.private import Private, Uncovered
from fedsim.base import console
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.config import migrations
from fedsim.config.checking import no_private_form
from fedsim.config.config import Config
from fedsim.engine.private_evaluation import scale_statistics, score_statistics, why_no_scores
from fedsim.method.declaration import is_built_in
from fedsim.method.strategy import Strategy
from fedsim.privacy import statement
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.plan import Plan
from fedsim.privacy.planning import RunFacts, make_plan, unit_noise
from fedsim.privacy.settings import SCORES, PrivateForm

OWN_CODE = (
    "your own code for the client, the model or the rows, if it reads another unit's rows, or "
    "keeps anything from one unit to the next"
)


def plan_for(config: Config) -> Plan:
    assert config.privacy is not None
    runtime = config.runtime
    if config.privacy.trust == "distributed" and runtime.deployed and not runtime.masks_sums():
        raise InputError(
            "privacy.trust=distributed needs masks, or the server would see each site's sum with "
            "only a share of the noise. Add runtime.secure=true, or use privacy.trust=local."
        )
    plan = make_plan(config.privacy, _checked_form(config), _facts(config))
    if plan.secret_cohorts and type(config.strategy).choose_clients is not Strategy.choose_clients:
        raise InputError(
            "The privacy plan counts on secret sampling, so the strategy can't choose its clients. "
            "Use participation=all or participation=cyclic."
        )
    return plan


def noise_for(config: Config) -> float:
    assert config.privacy is not None
    return unit_noise(config.privacy, _facts(config))


def announce(plan: Plan, config: Config) -> None:
    kind = "a release at" if plan.protects else "none: a rehearsal, which protects nobody, of"
    console.say(f"Privacy  {kind} {statement.headline(plan)}")
    if plan.protects:
        console.say("         It gives no warnings about the data, so check those beforehand.")
    if plan.protects and not plan.bounds(SCORES):
        console.say(f"         It has no scores, as {why_no_scores(config)}.")
    if plan.guarantee.choice:
        console.say(f"         {plan.guarantee.choice}")
    if config.make_client().declaration.steps_after_noise:
        console.say(
            f"         strategy={config.strategy_name} needs the noise at each client, so its "
            "trust is always local, which is stronger than central."
        )
    for message in statement.plan_warnings(plan, _facts(config)):
        config.strategy.federation.warnings.append(message)
        console.warn(message)


def enforce(plan: Plan, strategy: Strategy, secrets_folder: Path, fresh: bool) -> Private:
    """From here on, all that the federation is asked passes the plan."""
    federation = strategy.federation
    mechanism = Mechanism(plan, federation.seed, secrets_folder, fresh)
    uncovered = Uncovered(secrets_folder / "uncovered.json", federation.must_cover)
    uncovered.begin(unrecorded=not fresh and not is_built_in(strategy))
    sizes = federation.sizes["train"][: federation.population]
    private = Private(mechanism, uncovered, federation.model, sizes, federation.cohort)
    for phase in sorted(federation.aggregator.phases):  # as a strategy's `check` may have asked
        private.pass_without_noise(phase)
    federation.aggregator = federation.aggregator.with_stage(private)
    if plan.secret_cohorts:
        units, sampling = federation.units, plan.sampling(federation.participation)
        federation.schedule = sampling.schedule(units, units, mechanism.secret)
    return private


def account(private: Private, config: Config) -> tuple[dict[str, Any], Arrays]:
    """The statement, and under local trust each client's own spend."""
    plan, federation = private.plan, config.strategy.federation
    items = [statement.NOTHING_COVERED]
    if plan.protects:
        items = statement.never_covered(plan, federation.deployed) + migrations.not_covered(config)
        if getattr(config.data, "where", None) is not None:
            items.append("how many meet data.where, as those numbers of rows have no noise")
        if not federation.public:
            items.append("the columns' scales and levels, which come from the rows without noise")
        if config.stratifies and federation.unit == "example" and not federation.deployed:
            items.append("the choice of any held-out rows, which depends on their classes")
    is_ours = federation.model.vetted or federation.model.network.has_known_encoder
    if not (is_ours and is_built_in(config.make_client())) or config.data.transform:
        items.append(OWN_CODE)
    if config.init is not None:
        items.append("the run that it starts from, with its model and its encoding")
    items += [*private.uncovered.items, *_checked_form(config).not_covered]
    spent = {}
    if plan.own_releases:
        releases = private.spend.counts
        spent = {"releases": releases, "epsilon": statement.spent_by_client(plan, releases)}
        for key in ("delta", "unit", "trust", "amplification"):
            spent[key] = np.full(len(releases), getattr(plan.guarantee, key))
    return statement.statement(plan, items, _facts(config)), spent


def _checked_form(config: Config) -> PrivateForm:
    strategy, name = config.strategy, config.strategy_name
    if (form := strategy.private_form()) is None:
        raise no_private_form(name)
    if strategy.needs_every_client and config.participation.dropout:
        raise InputError(
            f"strategy={name} asks absent clients again, which a private round can't do. "
            "Use participation.dropout=0."
        )
    for hook in ("configure_train", "aggregate_train"):
        if getattr(type(strategy), hook) is not getattr(Strategy, hook):
            raise InputError(
                f"{type(strategy).__name__}.{hook} could use the replies before they have their "
                "noise. Write the method with `request` and `update`, or use privacy=none."
            )
    # A state that follows from noisy sums alone is post-processing.
    from_rows = (
        strategy.unit == "example" and not config.make_client().declaration.steps_after_noise
    )
    if from_rows and strategy.federation.state_bytes:
        raise InputError(
            f"strategy={name} protects rows, but its clients keep a state, through which one row "
            "could move the others' updates. Keep the state on the server."
        )
    strategy.federation.require_no_batch_statistics()
    return form


def _facts(config: Config) -> RunFacts:
    strategy, federation = config.strategy, config.strategy.federation
    return RunFacts(
        method=config.strategy_name,
        unit=federation.unit,
        units=federation.units,
        clients=federation.population,
        trainable=federation.model.trainable,
        rounds=federation.rounds,
        participation=federation.participation,
        cohort=strategy.cohort,
        deployed=federation.deployed,
        nodes=len(federation.bounds) - 1,
        evaluation=(*scale_statistics(config), *score_statistics(config)),
    )
