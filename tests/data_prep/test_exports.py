"""Each command of docs/label-files.md, on a small export with the real one's column names."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.sharding import job
from tests.data_prep.readings import write
from tests.helpers import ROOT
from tests.samples import encoded, picture, write_zip

pytestmark = pytest.mark.processes

SECTIONS = re.split("^##+ ", (ROOT / "docs" / "label-files.md").read_text(), flags=re.MULTILINE)
COMMANDS = {
    (section.partition("\n")[0], at): command
    for section in SECTIONS
    for at, command in enumerate(re.findall("```sh\n(.*?)```", section, re.DOTALL))
}


def rows(*lines, separator=","):
    return "".join(line.replace(",", separator) + "\n" for line in lines)


def images(*names):
    return {name: encoded(picture(at, at)) for at, name in enumerate(names)}


def inaturalist():
    write(images("photos/91.jpg", "photos/92.jpg", "photos/93.jpg"))
    lines = [
        "id,user_id,quality_grade,url,image_url,sound_url,species_guess,scientific_name,common_name,taxon_id",
        "92,5,research,https://example.org/o/92,https://example.org/photos/91/medium.jpeg,,frog,Rana dalmatina,Frog,1",
        "93,5,research,https://example.org/o/93,https://example.org/photos/92/medium.jpg?17,,toad,Bufo bufo,Toad,2",
        "94,6,needs_id,https://example.org/o/94,https://example.org/photos/93/medium.jpg,,toad,Bufo,Toads,3",
        "95,6,research,https://example.org/o/95,,https://example.org/1.wav,toad,Bufo bufo,Toad,2",
    ]
    write({"observations-4711.csv": rows(*lines)})
    return {"91.jpg": ("Rana dalmatina", None), "92.jpg": ("Bufo bufo", None)}


def gbif():
    write(images(*(f"photos/{number}/original.jpg" for number in range(4))))
    occurrences = [
        "gbifID,identifier,type,basisOfRecord,occurrenceRemarks,class,genus,species",
        '11,x1,,HUMAN_OBSERVATION,"under beech,Agaricomycetes,Boletus,Boletus edulis',  # its quotes are plain text
        '12,x2,,HUMAN_OBSERVATION,cap of 3",Agaricomycetes,Russula,Russula vesca',
        "13,x3,,HUMAN_OBSERVATION,,Agaricomycetes,Russula,",
    ]
    media = [
        f"{key},StillImage,image/jpeg,https://example.org/{n}/original.jpg" for n, key in enumerate([11, 11, 12, 13])
    ]
    media = ["gbifID,type,format,identifier", *media, "12,Sound,audio/mpeg,https://example.org/1.mp3"]
    files = {"occurrence.txt": rows(*occurrences, separator="\t"), "multimedia.txt": rows(*media, separator="\t")}
    write_zip(Path("download.zip"), files | {"meta.xml": "<archive/>", "rights.txt": "Free to use"})
    kinds = [("Boletus edulis", "11"), ("Boletus edulis", "11"), ("Russula vesca", "12")]
    return {f"{number}/original.jpg": kind for number, kind in enumerate(kinds)}


def camtrap(level):
    write(images(*(f"package/media/{number}.JPG" for number in range(4))))
    times = [f"2026-05-01T1{number}:00:00+02:00" for number in range(4)]
    media = [f"m{n},d{n // 2},{times[n]},media/{n}.JPG,true,image/jpeg" for n in range(4)]
    seen = [
        (0, "animal,Sus scrofa"),
        (1, "blank,"),
        (2, "unknown,"),
        (3, "animal,Sus scrofa"),
        (3, "animal,Meles meles"),
    ]
    observations = [
        f"o{at},d{n // 2},{f'm{n}' if level == 'media' else ''},e{n},"
        f"2026-05-01T{7 + n:02d}:59:00Z,{times[n]},{level},{what}"
        for at, (n, what) in enumerate(seen)
    ]
    titles = "observationID,deploymentID,mediaID,eventID,eventStart,eventEnd,observationLevel,observationType"
    write({"package/media.csv": rows("mediaID,deploymentID,timestamp,filePath,filePublic,fileMediatype", *media)})
    write({"package/observations.csv": rows(f"{titles},scientificName", *observations)})
    return {"media/0.JPG": ("Sus scrofa", "d0"), "media/1.JPG": ("blank", "d0")}


def wildlife_insights():
    write(images(*(f"deployment/7/u{number}.jpg" for number in range(4))))
    kinds = ["0,Mammalia,Martes,americana,Marten", "0,Aves,Fulica,americana,Coot", "1,,,,Blank", "0,Aves,,,Bird"]
    lines = [f"1,c{n % 2},u{n},IMG_1.JPG,gs://bucket/deployment/7/u{n}.jpg,{kind}" for n, kind in enumerate(kinds)]
    titles = "project_id,deployment_id,image_id,filename,location,is_blank,class,genus,species,common_name"
    write({"images.csv": rows(titles, *lines)})
    expected = [("Martes americana", "c0"), ("Fulica americana", "c1"), ("blank", "c0")]
    return {f"deployment/7/u{number}.jpg": kind for number, kind in enumerate(expected)}


def timelapse():
    write(images("north/may/1.JPG", "south/may/1.JPG", "1.JPG", "2.JPG", "3.JPG"))
    lines = [
        "RootFolder,File,RelativePath,DateTime,DeleteFlag,Species",
        r"survey,1.JPG,north\may, 2026-05-01 05:30:00,false,Fox",
        r"survey,1.JPG,south\may, 2026-05-01 05:30:00,false,Hare",
        "survey,1.JPG,, 2026-05-01 05:30:00,False,Hare",
        "survey,2.JPG,, 2026-05-01 05:30:00,true,Hare",
        "survey,3.JPG,, 2026-05-01 05:30:00,false,",
    ]
    write({"TimelapseData.csv": "\ufeff" + rows(*lines)})
    return {
        "north/may/1.JPG": ("Fox", r"north\may"),
        "south/may/1.JPG": ("Hare", r"south\may"),
        "1.JPG": ("Hare", None),
    }


def ecotaxa():
    files = images(*(f"{haul}/{number}.jpg" for haul in "ab" for number in range(2)))
    for haul, kind in (("a", "Calanoida"), ("b", "egg<other")):
        files[f"{haul}/ecotaxa_{haul}.tsv"] = rows(
            '"object_id","object_area","object_annotation_status","object_annotation_category","img_file_name","sample_id"',
            '"[t]","[f]","[t]","[t]","[t]","[t]"',
            f'"{haul}0",1.5,"validated","{kind}","0.jpg","{haul}"',
            f'"{haul}1",2.5,"predicted","detritus","1.jpg","{haul}"',
            separator="\t",
        )
    write_zip(Path("export.zip"), files)
    return {"a/0.jpg": ("Calanoida", "a"), "b/0.jpg": ("egg<other", "b")}


def via():
    write(images("a.jpg", "b.jpg"))
    trees = {"a.jpg": "elm", "b.jpg": "oak"}
    lines = [f'{name},9,"{{""tree"":""{tree}"",""wet"":""no""}}",0,0,{{}},{{}}' for name, tree in trees.items()]
    titles = "filename,file_size,file_attributes,region_count,region_id,region_shape_attributes,region_attributes"
    regions = {
        tree: [{"shape_attributes": {"name": "rect"}, "region_attributes": {"tree": tree}}] for tree in trees.values()
    }
    files = {
        f"{n}9": {"filename": n, "size": 9, "regions": regions[t] * 2, "file_attributes": {}} for n, t in trees.items()
    }
    write({"via.csv": rows(titles, *lines), "via.json": json.dumps(files)})
    return {name: (tree, None) for name, tree in trees.items()}


def labelbox():
    write(images("a.jpg", "b.jpg", "c.jpg"))

    def record(name, *answers):
        questions = [{"name": "boat", "radio_answer": {"name": answer, "value": answer.lower()}} for answer in answers]
        labels = [{"label_kind": "Default", "annotations": {"objects": [], "classifications": questions}}]
        data_row = {"id": "r1", "external_id": name, "row_data": "https://example.org/f00"}
        return json.dumps({"data_row": data_row, "projects": {"cl9x": {"name": "Boats", "labels": labels}}})

    write({"export.ndjson": "\n".join([record("a.jpg", "Barge"), record("b.jpg", "Canoe"), record("c.jpg")])})
    return {"a.jpg": ("Barge", None), "b.jpg": ("Canoe", None)}


def chest_x_ray_14():
    findings = ["Mass", "No Finding", "Mass|Edema", "Mass"]
    write(images(*(f"images_001/images/{number}_000.png" for number in range(4))))
    lines = [f"{n}_000.png,{finding},0,{n + 1},57,PA,2682,2749,0.143,0.143" for n, finding in enumerate(findings)]
    titles = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,View Position,OriginalImage[Width,Height]"
    write({"Data_Entry_2017.csv": rows(f"{titles},OriginalImagePixelSpacing[x,y],", *lines)})
    write({"test_list.txt": "3_000.png\n2_000.png\n"})
    expected = {0: ("Mass", "1"), 1: ("No Finding", "2"), 3: ("Mass", "4", "test")}
    return {f"images_001/images/{number}_000.png": kind for number, kind in expected.items()}


def chexpert():
    paths = [f"train/patient0000{number}/study1/view1_frontal.jpg" for number in range(3)]
    write(images(*paths))
    lines = [f"CheXpert-v1.0/{p},Male,68,Frontal,,{mark}" for p, mark in zip(paths, ["1.0", "", "-1.0"], strict=True)]
    write({"train.csv": rows("Path,Sex,Age,Frontal/Lateral,No Finding,Pleural Effusion", *lines)})
    return {paths[0]: ("effusion", "patient00000"), paths[1]: ("none found", "patient00001")}


def folders(top, expected, **files):
    write(images(*(f"{top}/{name}" for name in expected)) | files)
    return expected


EXPORTS = {
    ("iNaturalist", 0): inaturalist,
    ("GBIF Darwin Core", 0): gbif,
    ("Camtrap DP", 0): lambda: camtrap("media"),
    ("Camtrap DP", 1): lambda: camtrap("event"),
    ("Wildlife Insights", 0): wildlife_insights,
    ("Timelapse", 0): timelapse,
    ("EcoTaxa", 0): ecotaxa,
    ("VIA", 0): via,
    ("VIA", 1): via,
    ("Labelbox", 0): labelbox,
    ("Chest X-rays", 0): chest_x_ray_14,
    ("Chest X-rays", 1): chexpert,
    ("Folders", 0): lambda: folders(
        "images",
        {"train/7/a.jpg": ("Acer", None, "train"), "train/9/b.jpg": ("Ulmus", None, "train")}
        | {"test/7/c.jpg": ("Acer", None, "test")},
        **{"names.json": '{"7": "Acer", "8": "Betula", "9": "Ulmus"}'},
    ),
    ("Folders", 1): lambda: folders(
        "animals", {f"{genus}/americana/1.jpg": (f"{genus} americana", None) for genus in ("Martes", "Fulica")}
    ),
    ("Folders", 3): lambda: folders(
        "data",
        {f"train/{kind}/{kind}_0.jpg": (kind, None, "train") for kind in ("n01", "n02")}
        | {"val/v0.jpg": ("n02", None, "val")},
        **{"data/val_solution.csv": rows("ImageId,PredictionString", "v0,n02 4 5 60 70")},
    ),
    ("Folders", 2): lambda: folders("pets", {"shiba_inu_17.jpg": ("shiba_inu", None), "pug_2.jpg": ("pug", None)}),
}


@pytest.mark.parametrize("key", COMMANDS, ids=str)
def test_a_ready_command_gives_the_right_images_labels_groups_and_splits(key, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = EXPORTS[key]()
    script = f'longtail() {{ printf "%s\\0" "$@"; }}; {COMMANDS[key]}'
    words = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.split("\0")[:-1]
    catalogs, build_set = [], job.build_set
    monkeypatch.setattr(job, "build_set", lambda catalog, *rest: catalogs.append(catalog) or build_set(catalog, *rest))
    cli(*words, "--workers", 1)
    read = {e.source: (e.label, e.group, *filter(None, [e.split])) for e in catalogs[0].entries}
    assert read == expected
    assert sum(split.images for split in ShardSet("my-set").manifest.splits.values()) == len(expected)
