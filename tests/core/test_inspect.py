"""What a user is told of the data: before training, in the summary, and by --mode=inspect."""

import base64
import html.parser
import shutil

import pytest
import torch

from core.data.images import decode_image, resize
from tests.helpers import read_json, write_image_folder
from tests.projects.registry import PROJECTS

PROJECT = PROJECTS["classification"]
QUICK = (
    "--config=folder",
    "--config.model.name=convnet",
    "--config.data.workers=0",
    "--config.data.root=data",
    "--config.train.epochs=1",
)
FACTS = (
    "Layout: a folder for each of the classes in",
    "Examples: 6 train, 7 test.",
    "Classes: <b> (2), blue (2), green (2); 3 in all.",
    "An example: image uint8 [3, 24, 24], label int64 [].",
    "Passed over: 1 files of other kinds; 1 training copies of scored examples.",
)


class Page(html.parser.HTMLParser):
    """A page's tags, pictures and pieces of text."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.pictures = []
        self.texts = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.pictures.append(decode_image(base64.b64decode(dict(attributes)["src"].partition(",")[2])))

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data.strip())


@pytest.fixture
def data(tmp_path):
    root = write_image_folder(tmp_path / "data", count=2)
    shutil.copy(root / "train/red/0.png", root / "test/red/copy.png")
    shutil.copy(root / "train/red/1.png", root / "train/red/2.png")
    (root / "test/blue/<i>.dcm").touch()
    for split in ("train", "test"):
        (root / split / "red").rename(root / split / "<b>")
    return root


def test_training_says_what_it_read_and_what_it_passed_over(cli, tmp_path, data):
    cli(PROJECT, *QUICK, "--workdir=run")
    before_training = (tmp_path / "run/log.txt").read_text().partition("Training in")[0]
    for text in (*FACTS, "<b>/0.png", "<i>.dcm"):
        assert text in before_training
    cli(PROJECT, "--workdir=run", "--mode=eval")
    for name in ("summary.json", "eval.json"):
        assert list(read_json(tmp_path / "run" / name)["passed_over"].values()) == [
            {"count": 1, "names": [str(data / "test/blue/<i>.dcm")]},
            {"count": 1, "names": [str(data / "train/<b>/0.png")]},
        ]


def test_inspect_prints_the_same_and_draws_what_the_model_sees(cli, tmp_path, data):
    always_mirrored = ("--config.augment.flip=1", "--config.augment.crop=0")
    printed = cli(PROJECT, *QUICK, *always_mirrored, "--mode=inspect", "--workdir=look").out
    assert all(text in printed for text in FACTS)
    assert {path.name for path in (tmp_path / "look").iterdir()} == {"inspect.html", "manifest.csv"}

    page = Page(tmp_path / "look/inspect.html")
    assert not page.tags & {"b", "i"}
    assert "class train test <b> 2 3 blue 2 2 green 2 2" in " ".join(page.texts)
    assert any("training copies" in text for text in page.texts)
    expected = [resize(decode_image(path), 24, 24) for path in sorted(data.glob("train/*/*.png"))[1:]]
    assert torch.equal(torch.stack(page.pictures), torch.stack(expected + [x.flip(-1) for x in expected]))
    cli(PROJECT, *QUICK, "--workdir=look")


@pytest.mark.parametrize("name", PROJECTS)
def test_every_project_can_be_inspected(cli, tmp_path, name):
    assert "Examples: " in cli(PROJECTS[name], "--config=smoke", "--mode=inspect", "--workdir=look").out
    pictures = Page(tmp_path / "look/inspect.html").pictures
    assert len(pictures) >= 16 and all(x.min() < x.max() for x in pictures[:16])
