"""The subcommands and their arguments."""

import argparse
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path

from fedsim.cli import commands

EXAMPLES = """\
examples:
  fedsim run
  fedsim run data=csv data.path=exam.csv data.client=school data.target=normexam
  fedsim run data=mnist data.download=true partition=dirichlet partition.clients=1000
  fedsim run -m strategy=fedavg,local seed=0,1
"""
COMPARISONS = """\
With only data given, it picks the methods that suit them. Beside the words of `fedsim run`:
  KEY=a,b          cases; strategy=a,b are the methods, and seed=0,1,2 (the default) the seeds
  METHOD:KEY=a,b   one method's own setting, or its grid
  method=p,q       labels, each with settings of its own
  jobs=N           make N runs at a time
  metric=NAME      what to compare by; experiment=NAME and out=FOLDER work too
  direction=WAY    higher or lower: which is better, for a metric of your own

examples:
  fedsim compare data=csv data.path=exam.csv data.client=school data.target=normexam
  fedsim compare strategy=local,fedavg fedavg:strategy.lr=0.01,0.1,1 seed=0,1,2
  fedsim compare data=mixture strategy=fedavg participation=cyclic privacy=none,bisr
"""


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, extra = parser.parse_known_args(argv)
    # argparse takes only the words on one side of a flag such as -m.
    if extra and (not hasattr(arguments, "overrides") or any(w.startswith("-") for w in extra)):
        hint = ""
        if hasattr(arguments, "overrides"):
            hint = ". A setting is written KEY=VALUE, with no dashes, as in data.path=table.csv."
        parser.error(f"unrecognized arguments: {' '.join(extra)}{hint}")
    arguments.overrides = getattr(arguments, "overrides", []) + extra
    if arguments.version:
        arguments.command = commands.version
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fedsim",
        description="Simulate federated learning.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    add = _subcommands(parser)

    run = add("run", commands.run, "run one experiment", EXAMPLES)
    _add_words(run, "see `fedsim list`")
    run.add_argument("-m", "--multirun", action="store_true", help="sweep over KEY=a,b,...")

    resume = add("resume", commands.resume, "continue, finish or extend a run")
    resume.add_argument("run", metavar="RUN")
    _add_words(resume, "rounds, device, or a new data.path")
    _add_trust(resume)

    predict = add("predict", commands.predict, "print a prediction for each row of a file")
    predict.add_argument("run", metavar="RUN")
    predict.add_argument("file", metavar="FILE")
    _add_words(predict, "device, or data.download=true")
    _add_trust(predict)

    describe = add("describe", commands.describe, "tabulate the cohort, overall and by site")
    _add_words(describe, "the data's keys, and strategy.min_cell")

    compare = add(
        "compare",
        commands.compare,
        "compare methods or budgets over seeds, in a table and a page",
        COMPARISONS,
    )
    compare.add_argument(
        "overrides", nargs="*", metavar="[METHOD:]KEY=VALUE[,...]", help="as for `fedsim run`"
    )

    report = add("report", commands.report, "write one offline HTML page about some runs")
    report.add_argument(
        "runs", nargs="+", metavar="RUN", type=_absolute, help="a run's folder, or a sweep's"
    )
    report.add_argument("--out", metavar="FILE", type=_absolute, help="the page to write")

    _add_privacy(
        add("privacy", commands.privacy, "compare the noise of the mechanisms, without training")
    )

    audit = add("audit", commands.audit, "measure a lower bound on ε, beside the claimed one")
    _add_words(audit, "as for `fedsim run`")
    audit.add_argument(
        "--trials",
        type=int,
        default=2000,
        help="attacks with the target, and as many without (default: 2000)",
    )
    audit.add_argument("--json", action="store_true", help="print JSON")

    _add_flower(add("flower", commands.flower, "run an unchanged Flower app"))
    _add_cluster(add("cluster", None, "set up and start a real federation"))

    listing = add("list", commands.list_options, "show the options of every config group")
    listing.add_argument(
        "which",
        nargs="?",
        default="",
        metavar="GROUP[=OPTION]",
        help="show one group, or one option's keys",
    )
    return parser


def _subcommands(parser: argparse.ArgumentParser) -> Callable[..., argparse.ArgumentParser]:
    """The function that adds one. With none named, the parser shows its help."""
    parser.set_defaults(command=lambda _: parser.print_help())
    choices = parser.add_subparsers(metavar="COMMAND")

    def add(name: str, command: object, purpose: str, epilog: str = "") -> argparse.ArgumentParser:
        form = argparse.RawDescriptionHelpFormatter if epilog else argparse.HelpFormatter
        added = choices.add_parser(name, help=purpose, epilog=epilog or None, formatter_class=form)
        added.set_defaults(command=command)
        return added

    return add


def _add_words(command: argparse.ArgumentParser, meaning: str) -> None:
    command.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=meaning)


def _add_trust(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--trust",
        action="append",
        default=[],
        metavar="MODULE",
        help="let the run use a module that isn't in the current folder; may be repeated",
    )


def _add_privacy(privacy: argparse.ArgumentParser) -> None:
    for flag, metavar, meaning in (
        ("--rounds", "N", "how long training lasts"),
        ("--participations", "K", "the most rounds that one unit is in"),
        ("--min-separation", "B", "the fewest rounds between its turns"),
    ):
        privacy.add_argument(flag, type=int, required=True, metavar=metavar, help=meaning)
    privacy.add_argument(
        "--bands",
        type=lambda v: int(v) if v.isdigit() else v,
        default="auto",
        metavar="P",
        help="how many rounds' noise is correlated (default: auto)",
    )
    privacy.add_argument(
        "--momentum", type=float, default=0.0, metavar="β", help="the optimiser's momentum"
    )
    privacy.add_argument("--decay", type=float, default=1.0, metavar="α", help="1 − weight decay")
    privacy.add_argument("--epsilon", type=float, required=True, metavar="E", help="the budget's ε")
    privacy.add_argument("--delta", type=float, required=True, metavar="D", help="the budget's δ")
    privacy.add_argument("--json", action="store_true", help="print JSON")


def _add_flower(flower: argparse.ArgumentParser) -> None:
    flower.description = (
        "Run an unchanged Flower app in this process. Such a run has no batching of clients, "
        "adds no privacy, and can't be resumed."
    )
    flower.add_argument("app", metavar="APP", type=_absolute, help="the folder with pyproject.toml")
    flower.add_argument(
        "--nodes",
        type=int,
        required=True,
        metavar="N",
        help="how many nodes; each has one partition",
    )
    flower.add_argument(
        "-c",
        "--run-config",
        action="append",
        default=[],
        metavar="'KEY=VALUE ...'",
        help="the app's settings, or a .toml file of them, as for `flwr run`",
    )


def _add_cluster(cluster: argparse.ArgumentParser) -> None:
    add_command = _subcommands(cluster)

    def add(
        name: str, command: object, purpose: str, whose: str | None = None
    ) -> argparse.ArgumentParser:
        """Each of them works on a folder."""
        added = add_command(name, command, purpose)
        added.add_argument("folder", metavar="FOLDER", type=_absolute, help=whose)
        return added

    init = add("init", commands.cluster_init, "make the server's folder, and an invitation")
    init.add_argument(
        "--address",
        required=True,
        metavar="HOST:PORT",
        help="the server's address, as the members reach it",
    )
    init.add_argument(
        "--link-port",
        type=int,
        metavar="PORT",
        help="the SuperLink's own port, on loopback (default: 9091)",
    )
    init.add_argument("--sites", nargs="+", help=argparse.SUPPRESS)  # so that it can be explained

    join = add(
        "join",
        commands.cluster_join,
        "make a site's or an analyst's own keys, and its card",
        "its name is the member's",
    )
    join.add_argument(
        "--invitation", required=True, metavar="FILE", type=_absolute, help="from the coordinator"
    )
    role = join.add_mutually_exclusive_group()
    role.add_argument("--data", metavar="FILE", type=_absolute, help="the site's data")
    role.add_argument("--analyst", action="store_true", help="join as an analyst")

    members = add("add", commands.cluster_add, "put members' cards in the charter", "the server's")
    members.add_argument("cards", nargs="+", metavar="CARD", type=_absolute)

    trust = add(
        "trust", commands.cluster_trust, "pin the charter, and show its fingerprint", "the member's"
    )
    trust.add_argument("charter", metavar="CHARTER", type=_absolute)

    add("server", commands.cluster_server, "run the SuperLink and its gateway")

    node = add("node", commands.cluster_node, "run a site's node")
    node.add_argument(
        "--patience",
        type=float,
        default=120,
        metavar="SECONDS",
        help="how long to keep asking a server that refuses the node (default: 120)",
    )

    check = add(
        "check", commands.cluster_check, "show a site's published table, and try its connection"
    )
    _add_words(check, "a run to try, as for `fedsim run`")

    add("log", commands.cluster_log, "show all that a site has sent, run by run")

    approve = add("approve", commands.cluster_approve, "show a site's held runs, or let one go on")
    approve.add_argument(
        "id",
        nargs="?",
        metavar="ID",
        help="a run's id or an analyst's name; without it, all that waits is shown",
    )
    choice = approve.add_mutually_exclusive_group()
    choice.add_argument("--decline", action="store_true", help="refuse that run, or end her study")
    choice.add_argument(
        "--until", type=_day, metavar="DATE", help="approve her study, to the end of that day"
    )
    for key in ("methods", "columns"):
        approve.add_argument(
            f"--{key}",
            nargs="+",
            metavar="NAME",
            help=f"the {key} of that study (default: the site's)",
        )


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"write {text} as year-month-day, as in 2031-12-31"
        ) from None


def _absolute(path: str) -> Path:
    return Path(path).expanduser().absolute()
