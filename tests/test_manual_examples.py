"""The tutorial and the worked recipe, run as they are printed."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from longtail.data_prep.dataset.shard_set import ShardSet
from tests.helpers import ROOT, SMALL, need_extra, results
from tests.samples import COUNTS, fill

NO_DOWNLOAD = ("model=timm/test_vit", "pretrained=false", "image_size=32", "lr=0.02")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def commands(block):
    return [shlex.split(line, comments=True)[1:] for line in block.splitlines()]


def label_by_file_name(browser, page):
    browser.open(page)
    for file, proposal in zip(browser.texts(".file"), browser.texts(".verdict"), strict=True):
        name = file.partition("-")[0]
        browser.press(*(["a"] if proposal == f"{name}?" else ["c", f"{name}\n"]))
    browser.press("s")
    browser.saved("labels.csv", to=Path())


@pytest.mark.processes
def test_the_tutorial(cli, browser, tmp_path, monkeypatch, capsys):
    need_extra("onnxruntime")
    monkeypatch.chdir(tmp_path)
    fill(Path("photos"), COUNTS)
    Path("new-photos").mkdir()
    for file in fill(Path("unlabelled"), dict.fromkeys(COUNTS, 2) | {"gnu": 4}, first=200).glob("*/*"):
        shutil.copy(file, f"new-photos/{file.parent.name}-{file.name}")
    for words in (words for block in blocks("tutorial.md", "sh") for words in commands(block)):
        is_first_run = words[0] == "train" and "start=my-run" not in words
        cli(*words, *(NO_DOWNLOAD if is_first_run else ()))
        if words[0] == "suggest":
            label_by_file_name(browser, Path("review.html"))
    exec(blocks("tutorial.md", "python")[0], {})
    deployed = dict(line.split() for line in capsys.readouterr().out.splitlines())
    with Path("answers.csv").open() as file:
        assert deployed == {Path(row["path"]).name: row["label"] for row in csv.DictReader(file)}
    assert len(set(deployed.values())) > 1
    grown = ShardSet("next-set")
    sizes = np.sum([split.counts for split in grown.manifest.splits.values()], axis=0)
    assert dict(zip(grown.classes, sizes, strict=True)) == {name: n + 2 for name, n in COUNTS.items()} | {"gnu": 4}
    assert [right is None for right in results(Path("next-run"))["correct_at_start"]] == [False] * len(COUNTS) + [True]


def test_the_worked_recipe(cli, tiny_set, tmp_path, monkeypatch, no_reports):
    monkeypatch.chdir(tmp_path)
    Path("three-steps.yaml").write_text(blocks("recipes.md", "yaml")[0])
    Path("my-set").symlink_to(tiny_set)
    _, short = commands(next(block for block in blocks("recipes.md", "sh") if "three-steps" in block))
    cli(*short, *SMALL, "batch_size=32")
    assert [stage["epochs"] for stage in results(Path("trial"))["stages"]] == [6, 4, 1]


def test_the_own_loop(tiny_set, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my-set").symlink_to(tiny_set)
    exec(blocks("own-loop.md", "python")[0], names := {})
    assert names["loader"].state_dict()["epoch"] == 1
    assert all(parameter.grad.isfinite().all() for parameter in names["model"].parameters())
