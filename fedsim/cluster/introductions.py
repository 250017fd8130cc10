"""The sites' replies to a run's set-up, kept so that it can be resumed while some are absent."""

from pathlib import Path

from flwr.app import RecordDict

from fedsim.base import console, files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.protocol.messages import from_record, pack_reply

FILE = "sites.safetensors"  # in the run's checkpoint folder

Introductions = dict[str, dict[str, RecordDict]]  # by site, and then by phase


def store(vault: Path, introductions: Introductions, run: str) -> None:
    arrays: Arrays = {}
    for site, replies in introductions.items():
        for phase, reply in replies.items():
            named = from_record(reply.array_records["arrays"])
            arrays |= {f"{site}/{phase}/{name}": array for name, array in named.items()}
    phases = {site: list(replies) for site, replies in introductions.items()}
    files.write_arrays(vault / FILE, arrays, {"phases": phases, "run": run})


def run_of(vault: Path) -> str | None:
    """Its id at the sites, which may have approved it. Earlier releases stored none."""
    try:
        return files.read_notes(vault / FILE).get("run")
    except InputError:
        return None


def recall(vault: Path) -> Introductions:
    """Empty if there are none to be had. The sites themselves can then give them again."""
    if not (vault / FILE).exists():
        return {}
    try:
        arrays, notes = files.read_arrays(vault / FILE)
    except InputError as error:
        console.warn(f"{error} Without it, all of the run's sites must be there.")
        return {}
    return {
        site: {phase: pack_reply(_under(f"{site}/{phase}/", arrays), {}) for phase in phases}
        for site, phases in notes["phases"].items()
    }


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}
