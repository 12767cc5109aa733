"""The commands of the README and of docs/inaturalist.md, run as they are printed. Only their sizes are made smaller."""

import json
import re
import shlex
from pathlib import Path

import pytest
from braceexpand import braceexpand

from tests.helpers import ACCELERATE, ROOT, SMALL, need_extra, results, run_process
from tests.samples import COUNTS, encoded, fill, photo_size, picture, write_tar

pytestmark = pytest.mark.processes

SMALLER_OPTIONS = {"--num_processes": "2", "--gpus-per-node": "0"}
SMALLER_RUN = (*SMALL, "pretrained=false", "epochs=1")
CLASS_SIZES = (14, 9, 5, 3)


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if not line.startswith("make ")]


def photo(label, number):
    return encoded(picture(label, number, photo_size(number)))


def miniature_inaturalist(folder):
    folder.mkdir()
    categories = [{"id": label, "name": f"Genus species{label}"} for label in range(len(CLASS_SIZES))]
    write_tar(folder / "categories.json.tar.gz", {"categories.json": json.dumps(categories).encode()})
    photos = {}
    for split, sizes in {"train": CLASS_SIZES, "val": [2] * len(CLASS_SIZES)}.items():
        document = {"images": [], "annotations": [], "categories": categories}
        for label in (label for label, size in enumerate(sizes) for _ in range(size)):
            number = len(photos)
            photos[name := f"train_val2018/Aves/{label}/{number:032x}.jpg"] = photo(label, number)
            document["images"].append({"id": number, "file_name": name})
            document["annotations"].append({"id": number, "image_id": number, "category_id": label})
        write_tar(folder / f"{split}2018.json.tar.gz", {f"{split}2018.json": json.dumps(document).encode()})
    write_tar(folder / "train_val2018.tar.gz", photos)
    return folder


def miniature_imagenet(folder):
    folder.mkdir()
    lists, class_tars, test_photos = {"train": [], "val": [], "test": []}, {}, {}
    for label, size in enumerate(CLASS_SIZES):
        wnid, test_name = f"n{label:08d}", f"ILSVRC2012_val_{label:08d}.JPEG"
        photos = {f"{wnid}_{number}.JPEG": photo(label, number) for number in range(size + 2)}
        class_tars[f"{wnid}.tar"] = write_tar(folder.with_name("class.tar"), photos).read_bytes()
        for number, name in enumerate(photos):
            lists["train" if number < size else "val"].append(f"train/{wnid}/{name} {label}")
        test_photos[test_name] = photo(label, 100)
        lists["test"].append(f"val/{wnid}/{test_name} {label}")
    write_tar(folder / "ILSVRC2012_img_train.tar", class_tars)
    write_tar(folder / "ILSVRC2012_img_val.tar", test_photos)
    for split, lines in lists.items():
        (folder / f"ImageNet_LT_{split}.txt").write_text("\n".join(lines))


@pytest.fixture
def run(cli, slurm, login_node, tmp_path, monkeypatch):
    """Runs one printed command: `submit` on a real SLURM, and `accelerate launch` with real processes."""
    monkeypatch.chdir(tmp_path)

    def run_one(printed):
        program, *words = (
            SMALLER_OPTIONS.get(before, word) for before, word in zip(["", *printed], printed, strict=False)
        )
        if words[0] in ("launch", "train", "compare", "submit"):
            has_limit = any(word.startswith("minutes=") for word in words)
            words += [*SMALLER_RUN[:-1], "minutes=0.25"] if has_limit else SMALLER_RUN
        if program == "accelerate":
            done = run_process(*ACCELERATE, *words[1:])
            assert done.returncode == 0, done.stderr
            return done.stdout
        assert program == "longtail"
        if words[0] != "submit":
            return cli(*words).out
        with login_node():
            job_id = re.search(r"job (\d+)", cli(*words).out)[1]
        assert slurm.wait_until_over(job_id)["JobState"] == "COMPLETED"
        return job_id

    return run_one


def test_the_readme(run):
    need_extra("onnxruntime")
    miniature_inaturalist(Path("inat2018"))
    fill(Path("photos"), COUNTS, suffix="jpg", size=photo_size)
    fill(Path("new-photos"), {"ant": 2}, first=500, suffix="jpg", size=photo_size)
    fill(Path("june-photos"), {"ant": 2, "gnu": 3}, first=600, suffix="jpg", size=photo_size)
    printed = {words[1]: run(words) for words in commands("README.md")}
    assert [results(Path(name))["world_size"] for name in ("inat-run", "inat-job")] == [2, 2]
    assert "new-photos/ant/0501.jpg" in printed["predict"]
    scope = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], scope)
    assert scope["label"] in COUNTS


def test_inaturalist_and_imagenet_lt_from_download_to_score(run):
    download, *rest = commands("docs/inaturalist.md")
    folder = miniature_inaturalist(Path(download[download.index("--output-dir") + 1]))
    assert {url.rpartition("/")[2] for url in braceexpand(download[-1])} == {file.name for file in folder.iterdir()}
    miniature_imagenet(Path("imagenet"))
    printed = {words[1]: run(words) for words in rest}
    for name, preset, split in (("inat", "inat2018", "val"), ("imagenet", "imagenet-lt", "test")):
        for recipe in ("tricks", "graded"):
            found = results(Path(f"{name}-{recipe}"))
            assert (found["preset"], found["split"]) == (preset, split)
    assert "inat-tricks" in printed["report"] and "inat-graded" in printed["report"]


def test_the_files_to_read_first_are_few_and_short():
    section = (ROOT / "README.md").read_text().partition("## Read the code")[2].partition("\n## ")[0]
    files = re.findall(r"\]\((.*?)\)", section)
    assert 8 <= len(files) <= 12
    assert sum(len((ROOT / file).read_text().splitlines()) for file in files) < 2300
