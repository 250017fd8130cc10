"""Refusing a misspelt metric before any run: a run reports only names that its code spells."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from fedsim.base.errors import InputError, suggest
from fedsim.compare import code
from fedsim.config.config import Config
from fedsim.data.rows import PARTS
from fedsim.data.scores import SHARES

SCORES = ("mse", "accuracy", "log_loss", "auc", "brier", "loss", "rows", "concordance", *SHARES)
LOGGED = ("train_loss", "gradient_norm", "log_likelihood", "deviance", "error", "rounds")
USUAL = (*(f"{part}_{score}" for part in reversed(PARTS) for score in SCORES), *LOGGED)
# These are put together while a run goes on, as in unseen_test_mse_spread.
SCORE = re.compile(rf"(\w+_)?({'|'.join(PARTS)})_(?P<name>\w+?)(_spread|_noise)?")


def check_metric(metric: str, configs: Iterable[Config]) -> bool:
    """Whether it is a usual name. Of any other that passes, only a run can tell."""
    ours = _words(code.fedsim_files())

    def is_ours(name: str) -> bool:
        score = SCORE.fullmatch(name)
        is_word = name in ours and (name != metric or name not in SCORES)
        return is_word or bool(score and score["name"] in SCORES)

    # Under result, a method can key its figures by the data's own names.
    names = metric.split(".")[: 2 if metric.startswith("result.") else None]
    if (unknown := next((name for name in names if not is_ours(name)), None)) is None:
        return metric in USUAL
    own = {file for config in configs for files in code.own_files(config) for file in files}
    if not own:
        nearest = get_close_matches(unknown, USUAL if unknown == metric else ours, 1)
        hint = suggest(metric, [metric.replace(unknown, nearest[0])] if nearest else USUAL[:5])
        raise InputError(f"No method gives metric={metric}. {hint}")
    # The user's code may put its names together too, so only a slip of the hand is refused.
    name, theirs = (score["name"] if (score := SCORE.fullmatch(unknown)) else unknown), _words(own)
    if name not in theirs and (meant := _slip_for(name, theirs | {*SCORES, *USUAL})):
        hint = suggest(metric, [meant.join(metric.rsplit(name, 1))])
        raise InputError(f"No method gives metric={metric}. {hint}")
    return False


def _slip_for(name: str, words: set[str]) -> str | None:
    digits = re.sub(r"\D", "", name)  # top3 is no slip for top5
    alike = [w for w in words if abs(len(w) - len(name)) < 2 and re.sub(r"\D", "", w) == digits]
    return next(iter(get_close_matches(name, alike, 1, cutoff=0.85)), None)


def _words(files: Iterable[Path]) -> set[str]:
    texts = (file.read_text("utf-8", "replace") for file in files)
    return {word for text in texts for word in re.findall(r"\w+", text)}
