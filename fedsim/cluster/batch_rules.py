"""What `min_cell` asks of a run's batches, before round 1."""

from fedsim.base.errors import InputError
from fedsim.cluster.cells import are_few
from fedsim.method.batches import RowBatches
from fedsim.privacy.plan import Plan

NEGLIGIBLE = 0.01  # of a run's δ


def check_schedule(batches: RowBatches, rounds: int, least: int) -> None:
    """For a method whose unit is the row, with batches that follow from the seed."""
    if are_few([len(batches.scheduled(round_)) for round_ in range(1, rounds + 1)], least):
        raise short_batch(least)


def check_secret_schedule(mean: float, plan: Plan, least: int) -> None:
    """A refusal that looked at secret batches would tell of them, so this goes by their chances."""
    from scipy.stats import poisson

    # Below its mean, a sum of independent coins has a lighter tail than Poisson's.
    if plan.turns.rounds * poisson.cdf(least - 1, mean) > NEGLIGIBLE * plan.guarantee.delta:
        raise short_batch(least)


def short_batch(least: int) -> InputError:
    return InputError(
        f"Its share of a batch can be fewer than {least} rows, which min_cell in site.yaml "
        "forbids. Raise participation.per_round, or use participation=cyclic, whose batches are "
        "even. Its own noise lifts this rule only within a budget that its operator sets."
    )
