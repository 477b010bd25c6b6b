"""A study's table, as Markdown, LaTeX, CSV and a page."""

import csv

import pytest

from core import report
from core.files import write_json
from core.reporting.studies import lined_up
from core.storage import Workdir
from tests.toy_project import PROJECT as TOY

HOSTILE = "=a|b_c%&<i>\\$"


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Two methods' runs, as files. The first's best rate on validation is not its best on test."""
    monkeypatch.chdir(tmp_path)
    scores = {("erm", 0.1): (90, [74.2, 72.4, 76.0]), ("erm", 0.2): (80, [99, 99, 99])}
    scores |= {(HOSTILE, 0.1): (10, [1, 1, 1]), (HOSTILE, 0.2): (20, [3.82, 13.82, 23.82])}
    for number, ((method, rate), (val, tests)) in enumerate(scores.items()):
        for seed, test in enumerate(tests):
            run = Workdir(tmp_path / "runs" / f"{number}-{seed}")
            config = {"seed": seed, "train": {}, "optim": {"lr": rate}, "model": {"width": len(method)}}
            run.describe("toy", method, config, {})
            goal = {"metric": "top1", "higher_is_better": True}
            summary = {
                "step": 1,
                "finished": True,
                "metrics": {"val/top1": val, "test/top1": test},
                "goal": goal,
            }
            write_json(run.summary_file, summary)

    def written(name, *flags):
        assert report.main(["runs", f"--output={name}", *flags]) == 0
        return (tmp_path / name).read_text()

    return written


def test_each_methods_best_setting_in_every_format(study):
    header, *rows = csv.reader(study("t.csv", "--best_of=config").splitlines())
    assert header[:5] == ["config", "optim.lr", "finished", "runs", "val/top1"]
    assert [row[:2] for row in rows] == [["erm", "0.1"], [f"'{HOSTILE}", "0.2"]]
    assert [float(x) for row in rows for x in row[-2:]] == pytest.approx([74.2, 1.8, 13.82, 10])

    flags = ("--best_of=config", "--metrics=test/top1")
    assert study("t.md", *flags).splitlines()[2:] == [
        "| erm | 0.1 | 3/3 | 74.20 ± \u20071.80 |",
        r"| =a\|b\_c%\&\<i\>\\\$ | 0.2 | 3/3 | 13.82 ± 10.00 |",
    ]
    assert study("t.tex", *flags).splitlines()[4:6] == [
        r"erm & 0.1 & 3/3 & 74.20 $\pm$ \phantom{0}1.80 \\",
        r"=a\textbar{}b\_c\%\&\textless{}i\textgreater{}\textbackslash{}\$"
        r" & 0.2 & 3/3 & 13.82 $\pm$ 10.00 \\",
    ]
    page = study("t.html")
    assert "The best setting of each config" in page and "<i>" not in page
    assert page.count('class="x-label">optim.lr<') == page.count('class="x-label">config: (1) erm') == 2
    assert len(study("all.md").splitlines()) == 6


def test_a_report_finds_a_sweep_among_runs_and_gives_its_own_table(cli, tmp_path):
    flags = ("--config.train.steps=1", "--sweep=eval.every=1,2;seed=0,1", "--output=own.md")
    cli(TOY, "--mode=sweep", "--workdir=runs/grid", *flags)
    assert report.main(["runs", "--output=all.md"]) == 0
    assert (tmp_path / "all.md").read_text() == (tmp_path / "own.md").read_text()


def test_test_data_never_chooses_a_methods_setting(study, tmp_path, capsys):
    for file in tmp_path.glob("runs/*/summary.json"):
        file.write_text(file.read_text().replace("val/top1", "testB/top1"))
    assert report.main(["runs", "--output=t.md", "--best_of=config"]) == 2
    assert "Test data must not choose" in capsys.readouterr().err
    assert report.main(["runs", "--output=t.xlsx"]) == 2


@pytest.mark.parametrize("scale", [1e-12, 1e-3, 1, 1e4, 1e15])
def test_digits_line_up(scale):
    column = [(74.2, 1.8), (73.82, 11.0), (5.0, None), (None, None)]
    cells = lined_up([tuple(x and x * scale for x in pair) for pair in column])
    assert len({len(cell) for cell in cells}) == 1 and len({cell.find(".") for cell in cells[:3]}) == 1
    assert float(cells[1].split("±")[0].strip()) == pytest.approx(73.82 * scale, rel=1e-4, abs=0)
