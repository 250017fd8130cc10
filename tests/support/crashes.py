"""Runs that die on the way."""

import pytest

import fedsim
from fedsim.engine import loop


class Crash(BaseException):
    pass


def crashed(folder, words, monkeypatch, saved_after):
    """A run that was checkpointed once, and died in round 7."""
    one_round = loop.Loop._round

    def fragile(self, number):
        if number == saved_after + 1:
            self._save()
        line = one_round(self, number)
        if number == 7:
            raise Crash
        return line

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(loop.Loop, "_round", fragile)
        patch.setattr(loop, "CHECKPOINT_SECONDS", 1e9)
        fedsim.run(f"{words} out={folder}")
    return folder
