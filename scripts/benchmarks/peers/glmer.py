"""lme4's glmer on the pooled rows, from reading the file to the standard errors."""

import shutil
import subprocess
from pathlib import Path

SCRIPT = """
suppressMessages(library(lme4))
given <- commandArgs(TRUE)
began <- proc.time()[["elapsed"]]
fit <- glmer(as.formula(given[2]), read.csv(given[1]), binomial, nAGQ = as.integer(given[3]))
errors <- vcov(fit)
cat(proc.time()[["elapsed"]] - began, format(as.numeric(logLik(fit)), digits = 12))
"""


def is_installed() -> bool:
    probe = ["Rscript", "-e", "library(lme4)"]
    return (
        bool(shutil.which("Rscript")) and not subprocess.run(probe, capture_output=True).returncode
    )


def run(path: Path, formula: str, points: int) -> tuple[float, float]:
    """The seconds, and the log-likelihood."""
    command = ["Rscript", "-e", ";".join(SCRIPT.split("\n")[1:-1]), path, formula, str(points)]
    seconds, value = subprocess.run(command, capture_output=True, check=True).stdout.split()
    return float(seconds), float(value)
