"""Acting between the rounds of a run, through the strategy's hooks, and dying there."""

import pytest

import fedsim
from fedsim.base import files
from fedsim.engine import loop
from fedsim.protocol.messages import from_record


class Crash(BaseException):
    pass


def before_each_round(patch, act):
    """Calls `act(strategy, round)` before the round's messages are made."""
    configure = fedsim.Strategy.configure_train

    def preceded(strategy, round_, *rest):
        act(strategy, round_)
        return configure(strategy, round_, *rest)

    patch.setattr(fedsim.Strategy, "configure_train", preceded)


def after_each_round(patch, act):
    """Calls `act(strategy, round, state)` before the new state is stored, scored or logged."""
    aggregate = fedsim.Strategy.aggregate_train

    def followed(strategy, round_, replies):
        arrays, metrics = aggregate(strategy, round_, replies)
        act(strategy, round_, from_record(arrays))
        return arrays, metrics

    patch.setattr(fedsim.Strategy, "aggregate_train", followed)


def checkpoint_until(patch, last):
    """Each round up to `last` is checkpointed, and then none until the run ends."""

    def hold(_, round_):
        if round_ == last:  # a checkpoint fixes when the next one is due
            patch.setattr(loop, "CHECKPOINT_SECONDS", 1e9)

    patch.setattr(loop, "CHECKPOINT_SECONDS", 0 if last else 1e9)
    patch.setattr(loop, "CHECKPOINT_SHARE", 1e9)
    before_each_round(patch, hold)


def checkpointed_round(folder):
    return files.read_arrays(folder / "checkpoint/state.safetensors")[1]["round"]


def crashed(folder, words, monkeypatch, saved_after):
    """A run that was last checkpointed after that round, and died in round 7."""

    def die(_, round_, state):
        if round_ == 7:
            raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        checkpoint_until(patch, saved_after)
        after_each_round(patch, die)
        fedsim.run(f"{words} out={folder}")
    assert checkpointed_round(folder) == saved_after
    return folder
