"""Data sets from torch and Hugging Face as sources, and our tars in timm's reader."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import longtail
from tests.helpers import contents, need_extra
from tests.samples import encoded, fill, picture

NAMES = ["zebra", "ant/bee", 'a "cat", 007']
LABELS = [0, 0, 0, 0, 1, 1, 2]
PICTURES = [picture(label, number) for number, label in enumerate(LABELS)]
EXPECTED = Counter((image.tobytes(), NAMES[label]) for image, label in zip(PICTURES, LABELS, strict=True))


def stored(data, split="train"):
    dataset = longtail.ShardDataset(data, split)
    return Counter((image.tobytes(), dataset.classes[label]) for image, label in dataset)


def shard(source, out, **options):
    return longtail.shard(source, out=out, workers=1, **options)


def test_a_torch_data_set_keeps_its_pixels_and_class_names_and_can_be_sharded_again(tmp_path):
    dataset = TensorDataset(torch.tensor(np.stack(PICTURES)).permute(0, 3, 1, 2), torch.tensor(LABELS))
    dataset.classes = NAMES
    assert stored(shard(Subset(dataset, range(7)), tmp_path / "set", holdout=0)) == EXPECTED
    before = contents(tmp_path)
    shard(Subset(dataset, range(7)), tmp_path / "set", holdout=0)
    assert contents(tmp_path) == before


def test_an_image_folder_gives_its_files_unchanged(tmp_path):
    photos = fill(tmp_path / "photos", {"ant": 3, "bee": 2}, suffix="jpg")
    sets = [shard(source, tmp_path / name, holdout=0) for name, source in [("a", photos), ("b", ImageFolder(photos))]]
    assert stored(sets[0]) == stored(sets[1])
    assert set(sets[0].split("train").ids()) == set(sets[1].split("train").ids())


def test_hugging_face_splits_class_names_and_groups_are_kept(tmp_path):
    need_extra("datasets")
    import datasets

    kinds = {"image": datasets.Image(), "label": datasets.ClassLabel(names=NAMES), "site": datasets.Value("string")}

    def part(pictures, labels, site):
        images = [{"bytes": encoded(image, "PNG"), "path": None} for image in pictures]
        columns = {"image": images, "label": labels, "site": [site] * len(labels)}
        return datasets.Dataset.from_dict(columns, datasets.Features(kinds))

    source = datasets.DatasetDict(
        train=part(PICTURES, LABELS, "north"), validation=part([picture(1, 99)], [1], "south")
    )
    data = shard(source, tmp_path / "set", group_column="site")
    assert stored(data) == EXPECTED
    assert stored(data, "val") == {(picture(1, 99).tobytes(), NAMES[1]): 1}
    assert list(data.split("train").groups()) == ["site"]


def test_images_that_were_already_transformed_are_refused(tmp_path):
    with pytest.raises(longtail.UserError, match="float32 of shape"):
        shard(TensorDataset(torch.rand(4, 3, 8, 8), torch.arange(4)), tmp_path / "set")
    with pytest.raises(longtail.UserError, match="has a transform"):
        shard(ImageFolder(fill(tmp_path / "photos", {"ant": 1}), transforms.RandomCrop(8)), tmp_path / "set")


def test_timm_reads_every_split_of_a_set(tmp_path):
    from timm.data import create_dataset

    shard(fill(tmp_path / "old", {"ant": 3, "bee": 2}), tmp_path / "set", holdout=0)
    data = shard(fill(tmp_path / "new", {"ant": 1, "bee": 2}, first=50), tmp_path / "set", split="test")
    for split, size in [("train", 5), ("test", 3)]:
        theirs = create_dataset("wds/", str(data.folder), split)
        assert len(theirs) == size
        assert Counter((image.tobytes(), data.classes[label]) for image, label in theirs) == stored(data, split)
