"""`fedsim report`. The figures' numbers are checked against the run folders' raw files."""

import base64
import json
import re
import shutil
import statistics
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import yaml

import fedsim
from fedsim.report import drawing, page, trends
from fedsim.report.client_charts import group_charts, weight_charts
from fedsim.report.page import privacy_facts, report
from fedsim.report.runs import Entry, RunSet, methods_and_cases
from fedsim.report.score_charts import curve_charts, spread_charts
from fedsim.report.standings import Row
from fedsim.report.table import ComparisonTable

HOSTILE = [
    "<script>alert(1)</script>",
    r"$\nope{$",
    "_hidden",
    "北京",
    "=1+1",
    "NA",
    "a\x01b",
    "007",
]
TARGET = "<b>$y^$"


def start(folder, *words):
    return fedsim.run([*" ".join(words).split(), f"out='{folder}'"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def table(root):
    """Clients alternate between y = 2x and y = 100 − 3x."""
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(len(HOSTILE)), 30)
    x = rng.normal(10, 2, len(site))
    y = np.where(site % 2, 100 - 3 * x, 2 * x) + rng.normal(0, 0.5, len(site))
    pd.DataFrame({"site": np.array(HOSTILE)[site], "_$x$": x, TARGET: y}).to_csv(
        root / "t.csv", index=False
    )
    return f"data=csv data.path={root / 't.csv'} data.client=site data.target='{TARGET}'"


@pytest.fixture(scope="module")
def mixture(root, table):
    return start(root / "em", table, "strategy.max_components=3 strategy.starts=4")


@pytest.fixture(scope="module")
def personal(root, table):
    fixed = "strategy.blend=false strategy.c_q=0.1 strategy.c_p=0.1 strategy.bandwidth=1"
    return start(root / "qagg", table, "strategy=qagg strategy.D=64 strategy.ridge=0.05", fixed)


@pytest.fixture(scope="module")
def sweep(root, table):
    """Two seeds at ε = 8, at ε = 1, and without privacy."""
    budgets = [f"privacy=gaussian privacy.noise_source=seed privacy.epsilon={e}" for e in (8, 1)]
    budgets.append("")
    jobs = [f"{budget} seed={seed}" for budget in budgets for seed in (0, 1)]
    return [
        start(root / "sweep" / str(number), table, "strategy=clip_sgd rounds=4", job)
        for number, job in enumerate(jobs)
    ]


@pytest.fixture(autouse=True)
def look():
    with drawing.our_look():
        yield


def study(runs, metric=None):
    named = zip(runs, methods_and_cases(runs), strict=True)
    return RunSet([Entry(run, method, case) for run, (method, case) in named], metric)


def copied(run, folder, **changes):
    """With some of its config's top-level keys or groups changed."""
    shutil.copytree(run.folder, folder, ignore=shutil.ignore_patterns("checkpoint"))
    config = yaml.safe_load((folder / "config.yaml").read_text())
    for key, value in changes.items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return fedsim.load(folder)


def logged(run, column):
    lines = (run.folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)[column] for line in lines]


def svg_texts(out):
    images = re.findall(r'base64,([^"]+)"', out.read_text())
    trees = [ElementTree.fromstring(base64.b64decode(image)) for image in images]
    return {text.text for tree in trees for text in tree.iterfind(".//{*}text")}


@pytest.mark.slow
def test_methods_and_cases_come_from_how_configs_differ(sweep, mixture, tmp_path):
    private = [("clip_sgd + gaussian", {"privacy.epsilon": e}) for e in ("8", "8", "1", "1")]
    assert methods_and_cases(sweep) == [*private, ("clip_sgd", {}), ("clip_sgd", {})]
    faster = copied(sweep[4], tmp_path / "a", strategy={"lr": 7}, seed=5)
    found = methods_and_cases([sweep[4], faster, mixture])
    assert found[1:] == [("clip_sgd", {"strategy.lr": "7"}), ("fedem", {})]
    elsewhere = copied(mixture, tmp_path / "b", data={"path": "/other.csv"})
    assert methods_and_cases([sweep[4], elsewhere])[1][1] == {"data.path": "/other.csv"}


def test_a_curve_is_the_mean_of_its_seeds_in_a_band_of_their_range(sweep):
    chart = next(curve_charts(study(sweep, "gradient_norm")))
    assert [axes.get_title("left") for axes in chart.panels] == [
        "privacy.epsilon=8",
        "privacy.epsilon=1",
    ]
    axes = chart.panels[1]
    seeds = list(zip(*(logged(run, "gradient_norm") for run in sweep[2:4]), strict=True))
    np.testing.assert_allclose(axes.lines[0].get_ydata(), [statistics.mean(s) for s in seeds])
    outline = axes.collections[0].get_paths()[0].vertices
    assert set(map(tuple, outline)) == {(n + 1, v) for n, pair in enumerate(seeds) for v in pair}
    assert len(axes.lines) == 2  # the baseline is in every panel


def test_long_and_unequal_curves_are_thinned_on_a_log_scale(sweep, tmp_path):
    runs = [copied(sweep[4], tmp_path / str(seed), seed=seed) for seed in (0, 1)]
    for run, rounds in zip(runs, (10, 5000), strict=True):
        lines = [json.dumps({"round": n, "error": 1 / n}) for n in range(1, rounds + 1)]
        (run.folder / "metrics.jsonl").write_text("\n".join(lines))
    chart = next(curve_charts(study(runs, "error")))
    x, y = chart.panels[0].lines[0].get_data()
    assert (len(x), x[-1], chart.panels[0].get_yscale()) == (400, 5000, "log")
    assert y[-1] == pytest.approx((1 / 10 + 1 / 5000) / 2)
    assert "400" in chart.notes[0]


def test_the_score_against_epsilon_with_the_baseline_as_a_level(sweep):
    scores = [run.summary["metrics"]["test_mse"] for run in sweep]
    (chart,) = trends.against_epsilon(study(sweep))
    private, baseline = chart.panels[0].lines
    expected = [(1, statistics.mean(scores[2:4])), (8, statistics.mean(scores[:2]))]
    np.testing.assert_allclose(private.get_xydata(), expected)
    np.testing.assert_allclose(baseline.get_ydata(), statistics.mean(scores[4:]))
    assert not list(trends.against_epsilon(study(sweep[:2])))


def test_the_score_against_each_other_key(sweep):
    cases = [(rows, kind) for rows in (100, 1, 10) for kind in "ab"]
    entries = [
        Entry(sweep[4], "m", {"rows": str(rows), "kind": kind}, rows * (1 + (kind == "b")))
        for rows, kind in cases
    ]
    by_rows, by_kind = trends.against_keys(RunSet(entries, None))
    assert by_rows.panels[1].lines[0].get_xydata().tolist() == [[1, 2], [10, 20], [100, 200]]
    assert by_rows.panels[1].get_xscale() == "log"
    assert by_kind.panels[0].lines[0].get_ydata().tolist() == [100, 200]


def test_the_spread_is_over_the_clients_of_all_seeds(sweep):
    scores = [v for run in sweep[:2] for v in pd.read_csv(run.folder / "clients.csv")["test_mse"]]
    (chart,) = spread_charts(study(sweep[:2]))
    whiskers, median, dots = chart.panels[0].lines
    low, middle, high = statistics.quantiles(scores, method="inclusive")
    box = chart.panels[0].patches[0].get_bbox()
    np.testing.assert_allclose([box.x0, median.get_xdata()[0], box.x1], [low, middle, high])
    assert list(whiskers.get_xdata()) == [min(scores), max(scores)]
    assert sorted(dots.get_xdata()) == sorted(scores)


def test_the_groups_are_those_that_made_the_data(mixture):
    fitted, members, bic = group_charts(study([mixture]))
    rising, falling = sorted(fitted.panels[0].lines, key=lambda line: line.get_ydata()[0])
    x = rising.get_xdata()
    np.testing.assert_allclose(x, [7, 13], atol=0.5)
    np.testing.assert_allclose(rising.get_ydata(), 2 * x, atol=0.4)
    np.testing.assert_allclose(falling.get_ydata(), 100 - 3 * x, atol=0.4)
    names = [label.get_text() for label in members.panels[0].get_yticklabels()]
    assert {"_hidden", "007", "=1+1", "北京"} <= set(names)
    assert {"_hidden", "=1+1"} <= set(names[:4]) or {"_hidden", "=1+1"} <= set(names[4:])
    blocks = np.repeat(np.eye(2), 4, axis=0)
    np.testing.assert_allclose(members.panels[0].images[0].get_array(), blocks, atol=1e-6)
    curve, ring = bic.panels[0].lines[:2]
    assert ring.get_xydata().tolist() == [[2, min(curve.get_ydata())]]


def test_weights_put_similar_clients_side_by_side(personal, tmp_path):
    run = copied(personal, tmp_path / "run")
    names = [f"0{number}" for number in range(8)]  # they must not be read as numbers
    personal.clients.assign(client=names).to_csv(run.folder / "clients.csv", index=False)
    pairs = [(a, b, 0.2) for i, a in enumerate(names) for b in names[i % 2 :: 2]]
    pairs += [(name, "", 0.2) for name in names]  # for everyone, whose rows are equally many
    frame = pd.DataFrame(pairs, columns=["target", "source", "weight"])
    (run.folder / "weights.csv").write_text(fedsim.base.files.to_csv(frame))
    (chart,) = weight_charts(study([run]))
    blocks = np.kron(np.eye(2), np.full((4, 4), 0.2)) + 0.2 / 8
    np.testing.assert_allclose(chart.panels[0].images[0].get_array(), blocks)
    (chart,) = weight_charts(study([personal]))
    np.testing.assert_allclose(chart.panels[0].images[0].get_array().sum(axis=1), 1, atol=1e-5)


def test_each_guarantee_names_its_runs(sweep):
    found = privacy_facts(study(sweep))
    assert found["guarantees"] == [
        (f"clip_sgd + gaussian with privacy.epsilon={e}", run.summary["privacy"]["guarantee"])
        for e, run in ((8, sweep[0]), (1, sweep[2]))
    ]
    assert found["not_covered"] == []  # these are rehearsals
    assert found["unprotected"] == "clip_sgd"


def test_what_is_drawn_is_capped_and_the_page_says_so(mixture, tmp_path):
    run = copied(mixture, tmp_path / "run")
    pd.concat([run.clients] * 100).to_csv(run.folder / "clients.csv", index=False)
    members = list(group_charts(study([fedsim.load(run.folder)])))[1]
    assert members.panels[0].images[0].get_array().shape == (400, 2)
    assert "400 of 800" in members.notes[0]
    notes = []
    many = RunSet([Entry(run, "m", {"n": str(n)}) for n in range(2000)], None)
    assert len(many.panels(notes)) == 12
    assert notes == ["Only the first 12 of 2,000 cases are shown."]


def test_names_stay_text_and_missing_scores_are_left_out(sweep, tmp_path):
    key, out = "../<i>$k", tmp_path / "page.html"
    unscored = copied(sweep[4], tmp_path / "run")
    unscored.summary["metrics"]["test_mse"] = None
    rows = [
        Row(name, {key: value}, [unscored if (name, value) == ("NA", "_v") else sweep[4]])
        for name in HOSTILE
        for value in ("$^$", "_v")
    ]
    page.write(ComparisonTable(rows, None), out, ["<em>"])
    shutil.rmtree(unscored.folder)
    assert not re.search("<(script|i|u|em|b)>", out.read_text())
    assert {name.replace("\x01", "\ufffd") for name in HOSTILE} | {key} <= svg_texts(out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["page.html", "page_figures"]
    assert all(re.fullmatch(r"[a-z][\w-]*\.svg", p.name) for p in tmp_path.glob("page_figures/*"))


def test_one_round_of_one_client_has_no_figures(run, tmp_path):
    alone = run("data=mixture data.clients=1 data.rows=20 strategy=pooled rounds=1")
    page.write(ComparisonTable([Row("pooled", {}, [alone])], None), tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert "<figure" not in text
    assert "No privacy guarantee" in text


def test_a_folder_of_runs_without_checkpoints_and_with_a_failed_job(sweep, tmp_path):
    for number in (0, 1, 2):
        copied(sweep[number], tmp_path / str(number))
    (tmp_path / "2" / "summary.json").unlink()
    out = report([tmp_path], None)
    text, statement = out.read_text(), sweep[0].summary["privacy"]
    scores = [run.summary["metrics"]["test_mse"] for run in sweep[:2]]
    assert out == tmp_path / "report.html"
    assert f"{statistics.mean(scores):.4g} ± {statistics.stdev(scores):.2g}" in text
    for words in ("1 of 3 runs are left out", statement["guarantee"]):
        assert words in text
    assert len(list(tmp_path.glob("report_figures/*.svg"))) == text.count("<img") > 0


def test_runs_on_other_splits_are_not_passed_off_as_alike(sweep, tmp_path):
    other = copied(sweep[4], tmp_path / "other", data={"split_seed": 1})
    for run, noted in ((sweep[4], False), (other, True)):
        page = report([sweep[0].folder, run.folder], tmp_path / "page.html")
        assert ("not all split alike" in page.read_text()) == noted


@pytest.mark.parametrize("own", [True, False])
def test_an_automatic_partition_follows_the_seed_only_if_it_makes_clients_up(run, tmp_path, own):
    x = np.arange(60.0)
    np.savez(tmp_path / "a.npz", x=x[:, None], y=x / 7, **{"client": x // 20} if own else {})
    words = f"data=npz data.path={tmp_path}/a.npz partition=auto rounds=1"
    runs = run(words, "strategy=local"), run(words, "strategy=pooled seed=1")
    page = report([each.folder for each in runs], tmp_path / "page.html")
    assert ("not all split alike" in page.read_text()) != own


def test_only_our_own_files_are_replaced(personal, sweep, tmp_path):
    out, figures = tmp_path / "page.html", tmp_path / "page_figures"
    report([personal.folder], out)
    assert (figures / "weights.svg").exists()
    (figures / "mine.svg").write_text("mine")
    report([sweep[0].folder, sweep[2].folder], out)
    assert (figures / "mine.svg").exists()
    assert not (figures / "weights.svg").exists()
    for taken in (figures / "weights.svg", out):
        taken.write_text("mine")
        with pytest.raises(fedsim.InputError, match=f"{taken.name} exists .* never overwritten"):
            report([personal.folder], out)
        assert taken.read_text() == "mine"


def test_bad_input_names_the_cause(mixture, tmp_path):
    (tmp_path / "compared" / "runs").mkdir(parents=True)
    (tmp_path / "compared" / "compare.yaml").write_text("format: 1")
    (copied(mixture, tmp_path / "a" / "unfinished").folder / "summary.json").unlink()
    (copied(mixture, tmp_path / "a" / "partial").folder / "clients.csv").unlink()
    (copied(mixture, tmp_path / "a" / "damaged").folder / "metrics.jsonl").write_text("{")
    for path, out, words in [
        ("nowhere", None, "doesn't exist"),
        (".", None, "not a run folder"),
        ("compared", None, "`fedsim compare` again"),
        ("compared/runs", None, "`fedsim compare` again"),
        ("a/unfinished", None, "fedsim resume"),
        ("a/partial", None, "clients.csv is missing"),
        ("a/damaged", None, "metrics.jsonl is damaged"),
        (mixture.folder, tmp_path / "page.pdf", "must end in .html"),
    ]:
        with pytest.raises(fedsim.InputError, match=words):
            report([tmp_path / path], out)


@pytest.mark.slow
def test_in_a_browser(mixture, personal, sweep, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    out = report([run.folder for run in (mixture, personal, sweep[0])], tmp_path / "a.html")
    shutil.rmtree(tmp_path / "a_figures")  # the page stands alone
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    requests, complaints = [], []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=flags)
        tab = browser.new_context(offline=True).new_page()
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: complaints.append(message.text))
        tab.goto(out.as_uri())
        assert tab.locator("script, b").count() == 0
        assert HOSTILE[0] in tab.inner_text("body")
        widths = tab.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) >= 6
        assert min(widths) > 0
        for width, media in ((1200, "screen"), (360, "screen"), (700, "print")):
            tab.set_viewport_size({"width": width, "height": 800})
            tab.emulate_media(media=media)
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            if width == 360:  # no table has to be scrolled sideways
                boxes = "[...document.querySelectorAll('.scroll')]"
                assert tab.evaluate(f"{boxes}.every(box => box.scrollWidth <= box.clientWidth)")
        browser.close()
    assert [url for url in requests if not url.startswith("data:")] == [out.as_uri()]
    assert not complaints
