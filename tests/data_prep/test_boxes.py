"""`shard --boxes`, with MegaDetector's and COCO's files."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from longtail import UserError, shard
from longtail.data_prep.dataset.manifest import Decoding
from longtail.data_prep.images.boxes import Box, frame_name
from longtail.data_prep.images.decode import BadImage, regular_pixels
from longtail.data_prep.sources.box_files import BoxFile
from tests.samples import encoded, picture, write_megadetector, write_tar

RED, BLUE = (250, 0, 0), (0, 0, 250)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bounds_of_red(image):
    rows, columns = np.nonzero(np.asarray(image)[..., 0] > 128)
    return columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF"])
def test_a_box_finds_its_animal_however_the_frame_is_turned(orientation, file_format):
    stored = Image.new("RGB", (240, 160))
    stored.paste(RED, (40, 20, 80, 60))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    data, upright = encoded(stored, file_format, exif=stored.getexif()), ImageOps.exif_transpose(stored)
    pixels = bounds_of_red(upright)
    boxes = [Box(*np.divide(pixels, upright.size * 2), 1, 1), Box(*pixels, 0, 0), Box(*pixels, *upright.size)]
    boxes.append(Box(*np.multiply(pixels, 3), *np.multiply(upright.size, 3)))  # The frames were shrunk since.
    if orientation > 4:
        boxes.append(Box(*bounds_of_red(stored), *stored.size))
    for box in boxes:
        crop = regular_pixels(data, 100, None, Decoding(box_margin=0.1), box)[1]
        assert (crop.shape, bounds_of_red(crop)) == ((48, 48, 3), (4, 4, 40, 40))
    assert regular_pixels(data, 24, None, Decoding(), boxes[0])[1].shape == (24, 24, 3)
    for box, problem in [(Box(*pixels, 500, 100), "its boxes are for 500 × 100"), (Box(300, 0, 9, 9, 0, 0), "outside")]:
        with pytest.raises(BadImage, match=problem):
            regular_pixels(data, 100, None, Decoding(), box)


@given(st.tuples(*[st.integers(1, 300)] * 2), st.tuples(*[st.floats(0, 0.99)] * 2, *[st.floats(1e-4, 1)] * 2))
def test_a_crop_has_its_box_in_the_middle(size, box):
    region = np.reshape(Box(*box, 1, 1).region(size, 1, 0.1), (2, 2))
    assert (region[1] > region[0]).all()
    assert (abs(region.mean(0) - (np.minimum(np.add(box[:2], box[2:]), 1) + box[:2]) / 2 * size) <= 1).all()
    assert (region[0] <= np.multiply(box[:2], size) + 1).all()
    assert (region[1] >= np.minimum(np.add(box[:2], box[2:]), 1) * size - 1).all()
    assert frame_name(Box(*box, 1, 1).crop_name("a#1.jpg")) == "a#1.jpg"


def test_coco_frames_may_hold_two_species_and_stay_in_one_split(capsys):
    images, annotations = [], []
    for number in range(12):
        frame = Image.new("RGB", (96, 48))
        for category, (left, colour) in enumerate([(8, RED), (56, BLUE)], start=1):
            spots = np.random.default_rng([category, number]).integers(0, 2, (8, 8, 1)) * colour
            frame.paste(Image.fromarray(spots.astype(np.uint8)).resize((32, 32)), (left, 8))
            annotations.append({"image_id": number, "category_id": category, "bbox": [left, 8, 32, 32]})
        frame.save(f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 96, "height": 48})
    categories = [{"id": 1, "name": "fox"}, {"id": 2, "name": "jay"}]
    Path("coco.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    made = shard("coco.json", boxes="coco.json", holdout=0.4, out="set", workers=1)
    assert made.manifest.decoding.box_margin == 0.1
    for own in (made, shard(made, holdout=0.25, out="again", workers=1)):
        train, val = map(own.split, ("train", "val"))
        assert len(val) and len(set(train.ids()) | set(val.ids())) == 24
        assert set(map(frame_name, train.sources())).isdisjoint(map(frame_name, val.sources()))
        assert own.manifest.decoding == made.manifest.decoding
    colours = [pixels.mean((0, 1)).argmax() for pixels in train.all_pixels()]
    assert [made.classes[label] for label in train.labels] == ["fox" if at == 0 else "jay" for at in colours]

    document = {"images": images, "annotations": annotations[::4] + annotations[3::4], "categories": categories}
    Path("single.json").write_text(json.dumps(document))
    shard("single.json", out="whole", dry_run=True)
    assert "To crop them: --boxes single.json" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["frames", "frames.tar"])
def test_megadetectors_animals_take_their_frames_label(cli, source):
    animal, other = [0.1, 0.1, 0.4, 0.5], [0.5, 0.2, 0.3, 0.6]
    frames = {
        "fox/1.png": [("1", 0.9, animal), ("1", 0.8, other)],
        "fox/2.png": [("1", 0.9, animal), ("2", 0.9, other), ("1", 0.1, other)],
        "jay/1.png": [("1", 0.3, other)],
        "jay/2.png": [("2", 0.9, other)],
        "jay/3.png": None,
    }
    files = {name: encoded(picture(1, at, (64, 48)), "PNG") for at, name in enumerate([*frames, "jay/4.png"])}
    for name, data in files.items():
        Path("frames", name).parent.mkdir(parents=True, exist_ok=True)
        Path("frames", name).write_bytes(data)
    write_tar(Path("frames.tar"), files)
    write_megadetector("md.json", {"D:\\survey\\" + name.replace("/", "\\"): own for name, own in frames.items()})
    command = ("shard", source, "--boxes", "md.json", "--holdout", 0, "--workers", 1, "--out", "set")
    said = cli(*command, fails="jay/4.png: is not in md.json").err
    assert "jay/3.png: the detector failed on it" in said
    assert "Left out 1 frame without a box: jay (1)" in said
    cli(*command, "--skip-bad")
    names = ["fox/1.png#0.1 0.1 0.4 0.5", "fox/1.png#0.5 0.2 0.3 0.6", "fox/2.png#0.1 0.1 0.4 0.5"]
    assert shard("set", out="copy").split("train").sources() == [*names, "jay/1.png#0.5 0.2 0.3 0.6"]
    assert "2 images in 1 class" in cli(*command, "--box-threshold", 0.85, "--class-depth", 1, "--dry-run").out
    cli("shard", "md.json", "--out", "never", fails="is MegaDetector's output")


def test_boxes_are_never_given_to_another_frame():
    boxes = BoxFile(write_megadetector("md.json", {"1.jpg": [], "b/1.jpg": [("1", 1, [0, 0, 1, 1])], "c/2.jpg": []}))
    assert [len(boxes.detections(path)) for path in ("/x/b/1.jpg", "/x/1.jpg")] == [1, 0]
    with pytest.raises(BadImage, match="is not in"):
        boxes.detections("/x/d/2.jpg")
    with pytest.raises(UserError, match="would both get the boxes"):
        boxes.detections("/x/a/1.jpg")


@pytest.mark.parametrize(
    ("document", "problem"),
    [
        ([{"file": "a.jpg", "detections": []}], "neither MegaDetector's JSON"),
        ({"images": [{"detections": []}]}, "something lacks 'file'"),
        ({"images": [{"file": "a", "detections": [{"category": "1", "conf": 1, "bbox": [5, 5, 9, 9]}]}]}, "fractions"),
        ({"images": [{"id": 1, "file_name": "a"}], "annotations": [{"image_id": 1, "category_id": 1}]}, "has a `bbox`"),
    ],
)
def test_a_file_in_another_format_is_refused(document, problem):
    Path("boxes.json").write_text(json.dumps(document))
    with pytest.raises(UserError, match=problem):
        BoxFile(Path("boxes.json"))
