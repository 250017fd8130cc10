"""`fedsim audit`: from the command's words to the runs that are attacked."""

from collections.abc import Sequence

from fedsim.base.errors import InputError
from fedsim.config import overrides
from fedsim.config.checking import check
from fedsim.config.config import Config
from fedsim.engine.audit import Finding, attack_runs
from fedsim.runtimes.simulation import simulated_data

DEFAULTS = {"privacy": "bisr", "privacy.epsilon": 1, "participation": "cyclic", "rounds": 12}
RATE = 1 / 4  # of taking part, unless participation.per_round is given
MOST_PERIOD = 2000


def audit(words: Sequence[str], trials: int = 2000) -> Finding:
    if not 10 <= trials <= 1_000_000:
        raise InputError("--trials must be from 10 to 1,000,000.")
    overrides.refuse_unparsable(words, "audit")
    own = overrides.set_in_own_files(words)
    given = {overrides.parse(word).key_or_group for word in words}
    # As words, the values in the user's own files take the place of the defaults.
    values = {key: own[key] for key in DEFAULTS if own.get(key) and key not in given}
    uses_defaults = "experiment" not in given and "privacy=none" not in words
    given |= values.keys()
    # These have a participation of their own, which the audit should then attack.
    given |= {"participation"} if {"privacy=band_mf", "privacy=auto"} & {*words} else set()
    if uses_defaults:
        values = {key: value for key, value in DEFAULTS.items() if key not in given} | values
    tree = overrides.compose([*overrides.as_words(values), *words])
    rate = _rate(check(tree, is_measuring=True))
    if uses_defaults and "rounds" not in given:
        tree["rounds"] = max(tree["rounds"], round(1 / rate))  # so that every canary has a turn
    return attack_runs(tree, rate, trials)


def _rate(config: Config) -> float:
    if config.privacy is None:
        raise InputError("There is no claim to audit. Use, for example, privacy=bisr.")
    if getattr(config.participation, "per_round", None) is None:
        return RATE
    dataset = simulated_data(config)[0]
    units = (
        len(dataset.rows["train"][0]) if config.strategy.unit == "example" else dataset.population
    )
    if (period := config.participation.period(units)) > MOST_PERIOD:
        raise InputError(
            f"An audit can take up to {MOST_PERIOD:,} rounds between turns, not {period:,}."
        )
    return config.participation.mean_size(units) / units
