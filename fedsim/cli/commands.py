"""What each subcommand does. Each imports what it needs, so that --help is instant."""

import argparse
import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.base import terminal
from fedsim.base.errors import InputError, RunError

if TYPE_CHECKING:
    from fedsim.site.charter import Charter


def version(arguments: argparse.Namespace) -> None:
    from importlib import metadata

    print(f"fedsim {metadata.version('flwr-fedsim')} (Flower {metadata.version('flwr')})")


def run(arguments: argparse.Namespace) -> None:
    if arguments.multirun:
        from fedsim.comparisons.sweep import sweep

        sweep(arguments.overrides)
    else:
        from fedsim.engine import experiment

        experiment.run(arguments.overrides)


def resume(arguments: argparse.Namespace) -> None:
    from fedsim.engine import experiment

    experiment.resume(arguments.run, arguments.overrides, arguments.trust)


def predict(arguments: argparse.Namespace) -> None:
    from fedsim.base.files import to_csv
    from fedsim.config.trust import Untrusted
    from fedsim.engine.study import load

    device, download = "auto", False
    for word in arguments.overrides:
        if word.startswith("device="):
            device = word.removeprefix("device=")
        elif word in ("data.download=true", "data.download=false"):
            download = word.endswith("true")
        else:
            raise InputError(
                f"{word} can't be set here. Only device can, as in device=cpu, and "
                "data.download=true."
            )
    try:
        table = load(arguments.run, arguments.trust).predict(arguments.file, device, download)
    except Untrusted as error:
        words = (arguments.run, arguments.file, *arguments.overrides)
        raise error.in_command("predict", *words) from None
    terminal.write_data(to_csv(table))


def describe(arguments: argparse.Namespace) -> None:
    from fedsim.engine import experiment

    experiment.describe(arguments.overrides)


def compare(arguments: argparse.Namespace) -> None:
    from fedsim.comparisons import comparison

    comparison.compare(arguments.overrides)


def report(arguments: argparse.Namespace) -> None:
    from fedsim.report import page

    print(f"Saved {page.report(arguments.runs, arguments.out)}")


def privacy(arguments: argparse.Namespace) -> None:
    from fedsim.base import settings
    from fedsim.privacy.calibration import Planning

    values = {name: getattr(arguments, name) for name in Planning.__annotations__}
    table = Planning(**settings.arguments("", values, Planning)[0]).table()
    if arguments.json:
        print(json.dumps(table, indent=2))
        return
    print(f"{'mechanism':<12}", *(f"{name:>17}" for name in table["gaussian"]))
    for mechanism, row in table.items():
        print(f"{mechanism:<12}", *(f"{value:>17.6g}" for value in row.values()))
    print(
        f"\nε={arguments.epsilon:g}, δ={arguments.delta:g} for each unit that takes turns, with "
        "central trust and no amplification.\n"
        "rmse is the noise in the iterates at σ=1: lower is better."
    )


def audit(arguments: argparse.Namespace) -> None:
    from fedsim.audit import attack

    finding = attack.audit(arguments.overrides, arguments.trials)
    print(json.dumps(vars(finding), indent=2) if arguments.json else finding)
    if not finding.passed:
        raise RunError("The audit failed: more leaks than is claimed. Don't rely on this method.")


def flower(arguments: argparse.Namespace) -> None:
    from fedsim.apps.running import run_app

    run_app(arguments.app, arguments.nodes, arguments.run_config)


def cluster_init(arguments: argparse.Namespace) -> None:
    from fedsim.cluster import network
    from fedsim.cluster.folder import INVITATION, initialise

    if arguments.sites:
        raise InputError(
            "Each site makes its own keys, with `fedsim cluster join`. Leave --sites out, and send "
            "them the invitation that this command then writes."
        )
    folder = initialise(arguments.folder, arguments.address, arguments.link_port).folder
    print(f"The certificate lasts until {network.expiry(folder):%Y-%m-%d}.")
    print(f"Send {folder / INVITATION} to each site and analyst. It holds no secret.")


def cluster_join(arguments: argparse.Namespace) -> None:
    from fedsim.cluster.folder import Invitation
    from fedsim.cluster.joining import join

    folder = arguments.folder
    join(folder, Invitation.read(arguments.invitation), arguments.analyst, arguments.data)
    if not arguments.analyst:
        print(
            f"The site's rules are in {folder / 'site.yaml'}. Read them, and see what they publish:"
        )
        print(f"  {shlex.join(['fedsim', 'cluster', 'check', str(folder)])}")
    print(f"Send {folder / 'card.yaml'} to the coordinator. It holds no secret.")


def cluster_add(arguments: argparse.Namespace) -> None:
    from fedsim.cluster.folder import add_members

    _show_charter(add_members(arguments.folder, arguments.cards))
    print(f"Send {arguments.folder / 'charter.yaml'} to every member, for `fedsim cluster trust`.")


def cluster_trust(arguments: argparse.Namespace) -> None:
    from fedsim.cluster.joining import trust

    _show_charter(trust(arguments.folder, arguments.charter))
    print("Compare it with the other members directly, and not through the coordinator.")


def _show_charter(charter: "Charter") -> None:
    print(f"Sites: {', '.join(charter.sites) or 'none'}")
    print(f"Analysts: {', '.join(charter.analysts) or 'none'}")
    print(f"The charter's fingerprint: {charter.fingerprint}")


def cluster_server(arguments: argparse.Namespace) -> None:
    from fedsim.cluster.server import serve

    serve(arguments.folder)


def cluster_node(arguments: argparse.Namespace) -> None:
    from fedsim.cluster.node import serve

    serve(arguments.folder, arguments.patience)


def cluster_check(arguments: argparse.Namespace) -> None:
    from fedsim.cluster.check import check

    check(_site(arguments.folder), arguments.overrides)


def cluster_log(arguments: argparse.Namespace) -> None:
    from fedsim.site.record import show

    show(_site(arguments.folder))


def cluster_approve(arguments: argparse.Namespace) -> None:
    from fedsim.site import approval

    if arguments.until is not None and arguments.id is not None:
        names = (arguments.methods, arguments.columns)
        lists = [each and [name for word in each for name in word.split(",")] for each in names]
        approval.approve_study(arguments.folder, arguments.id, arguments.until, *lists)
    elif arguments.until or arguments.methods or arguments.columns:
        raise InputError("To approve a study, give the analyst's name and --until DATE.")
    elif arguments.id is not None:
        approval.decide(_site(arguments.folder), arguments.id, not arguments.decline)
    elif arguments.decline:
        raise InputError("Give the id of the run to decline. Without --decline, they are shown.")
    else:
        approval.show_held(_site(arguments.folder))


def _site(folder: Path) -> Path:
    if not (folder / "site.yaml").is_file():
        raise InputError(f"{folder} has no site.yaml. `fedsim cluster join` makes a site's folder.")
    return folder


def list_options(arguments: argparse.Namespace) -> None:
    from fedsim.config.catalogue import describe

    print(describe(arguments.which))
