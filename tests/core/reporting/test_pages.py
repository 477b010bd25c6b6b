import html.parser
import re

import numpy as np
import pytest

from core import report
from core.errors import UserError
from core.files import write_json
from core.reporting import chart
from core.reporting.comparison import Outcome, ranked
from core.reporting.results import format_results
from core.reporting.studies import Study
from core.storage import Workdir
from projects.classification.main import PROJECT
from tests.helpers import write_image_folder

HOSTILE = '<img src=x onerror="alert(1)">&amp;'


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.texts = []
        self.attributes = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.curves
def test_names_stay_text_and_pages_load_nothing(cli, tmp_path):
    root = write_image_folder(tmp_path / HOSTILE)
    for split in ("train", "test"):
        (root / split / "red").rename(root / split / HOSTILE)
    flags = (
        "--config=folder",
        f"--config.data.root={root}",
        "--config.model.name=convnet",
        "--config.data.workers=0",
    )
    for name, rate in ((HOSTILE, 0), ("b", 0.02)):
        cli(PROJECT, *flags, f"--config.optim.lr={rate}", f"--workdir=runs/{name}")
    assert report.main(["runs"]) == 0
    single = Page(tmp_path / "runs" / HOSTILE / "report.html")
    both = Page(tmp_path / "comparison.html")
    for page in (single, both):
        assert HOSTILE in page.texts and {"train/loss", "optim.lr"} <= set(page.texts)
        assert all(x.startswith("data:") for name, x in page.attributes if name in ("src", "href", "onerror"))
    assert {"The worst mistakes on test", "data_fingerprint", "Changes from folder"} <= set(single.texts)
    assert {"test", "top1"} <= set(single.texts) and "test/top1" in both.texts
    assert "optim.name" not in single.texts


def test_a_folder_without_runs_is_refused(tmp_path, capsys):
    assert report.main([str(tmp_path)]) == 2 and str(tmp_path) in capsys.readouterr().err


def test_runs_that_differ_in_a_key_which_the_baseline_lacks_are_not_averaged(tmp_path):
    runs = {}
    for recipe, own, score in (("demo", {}, 50), ("mine.py", {"l1": 0.1}, 90), ("mine.py", {"l1": 9}, 10)):
        run = runs[str(score)] = Workdir(tmp_path / str(score))
        run.describe("toy", recipe, {"seed": 0, "train": {"epochs": 1} | own}, {})
        write_json(run.summary_file, {"step": 1, "finished": True, "metrics": {"test/top1": score}})
    header, *rows = Study.of(runs).table(as_numbers=True)
    assert header[:2] == ["config", "train.l1"]
    assert [(row[1], row[-2]) for row in rows] == [(None, 50), (0.1, 90), (9, 10)]
    assert report.main([str(tmp_path), f"--output={tmp_path / 'page.html'}"]) == 0


def test_runs_of_one_seed_or_with_other_flags_are_not_averaged(tmp_path):
    runs = {}
    for label, seed, flag in (("a", 0, "x"), ("b", 0, "x"), ("c", 1, "y"), ("d", 2, "y")):
        run = runs[label] = Workdir(tmp_path / label)
        run.describe("toy", "demo", {"seed": seed, "train": {"epochs": 1}}, {})
        write_json(run.run_file, run.description() | {"flags": {"width": flag}})
        write_json(run.summary_file, {"step": 1, "finished": True, "metrics": {"test/top1": seed}})
    header, *rows = Study.of(runs).table(as_numbers=True)
    assert header[:3] == ["--width", "run", "finished"]
    assert [row[:3] for row in rows] == [["x", "a", 1], ["x", "b", 1], ["y", "", 2]]


def stored(folder, runs):
    """Finished runs as files, from each label's recipe, config, flags and score."""
    for label, (recipe, config, flags, score) in runs.items():
        run = Workdir(folder / label)
        run.describe("toy", recipe, {"seed": 0, "train": {}} | config, {}, flags=flags)
        goal = {"metric": "top1", "higher_is_better": True}
        write_json(
            run.summary_file, {"step": 1, "finished": True, "metrics": {"val/top1": score}, "goal": goal}
        )
    return Study.of({label: Workdir(folder / label) for label in runs})


def test_a_flag_or_a_key_that_only_some_runs_have_sets_them_apart(tmp_path):
    flagged = {"a": ("demo", {}, {}, 1), "b": ("demo", {"seed": 1}, {"width": "x"}, 2)}
    assert stored(tmp_path, flagged).keys == ["--width"]
    own = [{}, {"seed": 1, "l1": 0.1}, {"seed": 2, "l1": 9}]
    assert stored(tmp_path, {str(n): ("python", x, {}, n) for n, x in enumerate(own)}).keys == ["l1"]


def test_config_files_of_one_name_are_two_methods_if_their_values_differ(tmp_path):
    runs = {name: (f"{name}/config.py", {"l1": l1}, {}, l1) for name, l1 in (("erm", 0), ("irm", 1))}
    assert [row[0] for row in stored(tmp_path, runs).table("config")[1:]] == [
        "erm/config.py",
        "irm/config.py",
    ]
    runs = {"a": ("my.py", {}, {}, 1), "b": ("/home/my.py", {"seed": 1}, {}, 2)}
    assert "config" not in stored(tmp_path, runs).keys


def test_the_best_setting_is_never_the_best_seed_of_runs_that_were_repeated(tmp_path):
    def study(separator):
        runs = {f"{x}{separator}{n}": ("erm", {"seed": n}, {}, 10 * n) for x in "ab" for n in (0, 1)}
        return stored(tmp_path, runs | {"c": ("irm", {}, {}, 3)})

    assert study("/").table("config", as_numbers=True)[1][:5] == ["erm", "a", 2, 2, 5]
    assert study("-").default_method == ""
    with pytest.raises(UserError, match="same config and seed"):
        study("-").table("config")


def test_a_page_shows_settings_in_full(tmp_path):
    stored(tmp_path, {f"{x}": (f"cifar10_resnet{x}", {}, {}, x) for x in (20, 56)})
    stored(tmp_path, {"other": ("cifar10_resnet20", {"decay": 0.99999}, {}, 1)})
    stored(tmp_path, {"third": ("cifar10_resnet20", {"decay": 0.9}, {}, 1)})
    assert report.main([str(tmp_path), f"--output={tmp_path / 'page.html'}"]) == 0
    texts = Page(tmp_path / "page.html").texts
    assert "config: (1) cifar10_resnet20, (2) cifar10_resnet56" in texts
    assert "0.99999" in texts[: texts.index("Scores")]


def test_only_validation_ranks_and_in_the_goals_direction():
    def outcome(rate, **metrics):
        named = {f"{split}/error": value for split, value in metrics.items()}
        return Outcome(
            {"lr": rate},
            {"finished": True, "metrics": named, "goal": {"metric": "error", "higher_is_better": False}},
        )

    def order(*outcomes):
        return [setting.values["lr"] for setting in ranked(outcomes)]

    assert order(outcome(1, val=5, test=1), outcome(2, val=3, test=9)) == [2, 1]
    assert order(outcome(1, test=9), outcome(2, test=1)) == [1, 2]


@pytest.mark.parametrize(
    "points", [[], [(1, np.nan)], [(1, 0)], [(1, 5), (2, 5)], [(x, 1e38 * x) for x in range(9000)]]
)
def test_charts_of_awkward_series_are_finite_and_small(points):
    drawn = chart("title", {"a": points, "b": []}, "x")
    assert "nan" not in drawn and len(drawn) < 20_000


def test_a_chart_does_not_depend_on_those_before_it():
    small = {"a": [(0, 1), (10, 2)]}
    first = chart("title", small, "x")
    other = chart("title", {"a": [(0, -5e8), (1e6, 7e8)]}, "x")
    assert chart("title", small, "x") == first
    assert ">5e+08<" in other and ">5e+08<" not in first


def test_a_point_lies_on_the_grid_lines_of_its_values():
    drawn = chart("title", {"a": [(0, 0.13), (40, 0.5), (93, 0.92), (20, 0.4)]}, "x", lines=False)
    [x] = re.findall(r'<text x="([\d.]+)"[^>]*>20<', drawn)
    [y] = re.findall(r'y="([\d.]+)"[^>]*>0\.4<', drawn)
    assert f'<circle cx="{x}" cy="{y}"' in drawn


def test_results_are_a_table_of_splits_and_groups_by_metric():
    metrics = {
        "val/top1": 50.0,
        "test/a/top1": 7.5,
        "test/top1": None,
        "test/worst": 7.5,
        "test/a/count": 1200,
    }
    assert format_results(metrics).splitlines() == [
        "        top1  count",
        "val       50",
        "test     n/a",
        "test/a   7.5  1,200",
        "",
        "      worst",
        "test    7.5",
    ]


def test_many_metrics_and_groups_fit_the_console_with_each_value_in_its_place():
    metrics = {
        f"test/group{row}/metric_{column}": 30 * row + column for row in range(30) for column in range(30)
    }
    text = format_results(metrics)
    found = {}
    for block in text.split("\n\n"):
        header, *rows = map(str.split, block.splitlines())
        for row, *cells in rows:
            found |= {f"{row}/{name}": int(cell) for name, cell in zip(header, cells, strict=True)}
    assert found == metrics and max(map(len, text.splitlines())) <= 110
