"""The subcommands and their arguments."""

import argparse
from collections.abc import Sequence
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
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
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
    parser.set_defaults(command=lambda _: parser.print_help())
    subcommands = parser.add_subparsers(metavar="COMMAND")

    run = subcommands.add_parser(
        "run", help="run one experiment", epilog=EXAMPLES, formatter_class=parser.formatter_class
    )
    run.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="see `fedsim list`")
    run.add_argument("-m", "--multirun", action="store_true", help="sweep over KEY=a,b,...")
    run.set_defaults(command=commands.run)

    resume = subcommands.add_parser("resume", help="continue, finish or extend a run")
    resume.add_argument("run", metavar="RUN")
    resume.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="rounds, device, or a new data.path"
    )
    _add_trust(resume)
    resume.set_defaults(command=commands.resume)

    predict = subcommands.add_parser("predict", help="print a prediction for each row of a file")
    predict.add_argument("run", metavar="RUN")
    predict.add_argument("file", metavar="FILE")
    predict.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="device, or data.download=true"
    )
    _add_trust(predict)
    predict.set_defaults(command=commands.predict)

    describe = subcommands.add_parser("describe", help="tabulate the cohort, overall and by site")
    describe.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="the data's keys, and strategy.min_cell"
    )
    describe.set_defaults(command=commands.describe)

    compare = subcommands.add_parser(
        "compare",
        help="compare methods or budgets over seeds, in a table and a page",
        epilog=COMPARISONS,
        formatter_class=parser.formatter_class,
    )
    compare.add_argument(
        "overrides", nargs="*", metavar="[METHOD:]KEY=VALUE[,...]", help="as for `fedsim run`"
    )
    compare.set_defaults(command=commands.compare)

    report = subcommands.add_parser("report", help="write one offline HTML page about some runs")
    report.add_argument(
        "runs", nargs="+", metavar="RUN", type=_absolute, help="a run's folder, or a sweep's"
    )
    report.add_argument("--out", metavar="FILE", type=_absolute, help="the page to write")
    report.set_defaults(command=commands.report)

    privacy = subcommands.add_parser(
        "privacy", help="compare the noise of the mechanisms, without training"
    )
    privacy.add_argument(
        "--rounds", type=int, required=True, metavar="N", help="how long training lasts"
    )
    privacy.add_argument(
        "--participations",
        type=int,
        required=True,
        metavar="K",
        help="the most rounds that one unit is in",
    )
    privacy.add_argument(
        "--min-separation",
        type=int,
        required=True,
        metavar="B",
        help="the fewest rounds between its turns",
    )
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
    privacy.set_defaults(command=commands.privacy)

    audit = subcommands.add_parser(
        "audit", help="measure a lower bound on ε, beside the claimed one"
    )
    audit.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for `fedsim run`")
    audit.add_argument(
        "--trials",
        type=int,
        default=2000,
        help="attacks with the target, and as many without (default: 2000)",
    )
    audit.add_argument("--json", action="store_true", help="print JSON")
    audit.set_defaults(command=commands.audit)

    _add_flower(subcommands.add_parser("flower", help="run an unchanged Flower app"))
    _add_cluster(subcommands.add_parser("cluster", help="set up and start a real federation"))

    listing = subcommands.add_parser("list", help="show the options of every config group")
    listing.add_argument(
        "which",
        nargs="?",
        default="",
        metavar="GROUP[=OPTION]",
        help="show one group, or one option's keys",
    )
    listing.set_defaults(command=commands.list_options)
    return parser


def _add_trust(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--trust",
        action="append",
        default=[],
        metavar="MODULE",
        help="let the run use a module that isn't in the current folder; may be repeated",
    )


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
    flower.set_defaults(command=commands.flower)


def _add_cluster(cluster: argparse.ArgumentParser) -> None:
    cluster.set_defaults(command=lambda _: cluster.print_help())
    subcommands = cluster.add_subparsers(metavar="COMMAND")
    init = subcommands.add_parser(
        "init", help="write keys and a bundle for each site, or add sites"
    )
    init.add_argument("folder", metavar="FOLDER", type=_absolute)
    init.add_argument(
        "--address",
        required=True,
        metavar="HOST:PORT",
        help="the server's address, as the sites reach it",
    )
    init.add_argument("--sites", required=True, nargs="+", metavar="NAME", help="the sites' names")
    init.add_argument(
        "--link-port",
        type=int,
        default=9091,
        metavar="PORT",
        help="the SuperLink's own port, on loopback (default: 9091)",
    )
    init.set_defaults(command=commands.cluster_init)

    server = subcommands.add_parser("server", help="run the SuperLink and its gateway")
    server.add_argument("folder", metavar="FOLDER", type=_absolute)
    server.set_defaults(command=commands.cluster_server)

    node = subcommands.add_parser("node", help="run a site's node")
    node.add_argument("folder", metavar="BUNDLE", type=_absolute)
    node.add_argument(
        "--patience",
        type=float,
        default=120,
        metavar="SECONDS",
        help="how long to keep asking a server that refuses the node (default: 120)",
    )
    node.set_defaults(command=commands.cluster_node)

    check = subcommands.add_parser(
        "check", help="try a site's file and connection, and say what a run would get"
    )
    check.add_argument("folder", metavar="BUNDLE", type=_absolute)
    check.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="a run to try, as for `fedsim run`"
    )
    check.set_defaults(command=commands.cluster_check)

    log = subcommands.add_parser("log", help="show all that a site has sent, run by run")
    log.add_argument("folder", metavar="BUNDLE", type=_absolute)
    log.set_defaults(command=commands.cluster_log)

    approve = subcommands.add_parser("approve", help="show a site's held runs, or let one go on")
    approve.add_argument("folder", metavar="BUNDLE", type=_absolute)
    approve.add_argument(
        "id",
        nargs="?",
        metavar="ID",
        help="the run to approve; without it, the held runs are shown",
    )
    approve.add_argument("--decline", action="store_true", help="refuse that run")
    approve.set_defaults(command=commands.cluster_approve)


def _absolute(path: str) -> Path:
    return Path(path).expanduser().absolute()
