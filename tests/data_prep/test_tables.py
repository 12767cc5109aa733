"""Label files shaped like those that people have. Each says the same of the same twelve images."""

import json

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from longtail.common.errors import UserError
from longtail.data_prep.sources.tables.table import read_rows
from tests.data_prep.readings import Reading, write

KINDS = ["owl", "owl", "red kite", "jay"] * 3
IMAGES = [f"shots/{number:03d}.jpg" for number in range(1, 13)]
LABELS = dict(zip(IMAGES, KINDS, strict=True))
SPLITS = ["train"] * 8 + ["test"] * 4


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(IMAGES)


def table(header, row, name="a.csv", **more):
    """`row` is formatted with each image's values, and with those of the lists in `more`."""
    lines = [header] if header else []
    for n, (path, kind) in enumerate(LABELS.items()):
        values = {"n": n, "path": path, "file": path[6:], "id": path[6:9], "number": n + 1, "kind": kind}
        lines.append(row.format(**values, **{key: cells[n % len(cells)] for key, cells in more.items()}))
    write({name: "\n".join(lines) + "\n"})
    return name


SAME_LABELS = {
    "unknown titles": ("Bilddatei;Vogel;", "{path};{kind};"),
    "label first": ("Vogel,Bilddatei", "{kind},{path}"),
    "ids": ("id,breed", "{id},{kind}"),
    "ids without their zeros": ("id,breed", "{number},{kind}"),
    "ids as floats, after pandas's index": (",id,breed", "{n},{number}.0,{kind}"),
    "bare names": ("image_id,target", "{file},{kind}"),
    "capitals": ("image_id,target", "SHOTS/{id}.JPG,{kind}"),
    "a leading slash": ("path,label", "/{path},{kind}"),
    "another machine's paths": ("path,label", "D:\\work\\shots\\{file},{kind}"),
    "urls": ("image_url,label", "https://example.org/shots/{file}?size=2,{kind}"),
    "ids beside names": ("image,class_id,class_name", "{path},{code},{kind}"),
    "a taxonomy": ("path,phylum,class,order,scientific_name", "{path},Chordata,Aves,o{code},{kind}"),
    "class above species": ("file,class,species", "{path},{coarse},{kind}"),
    "an observation export": (
        "id,observed_on,user_id,image_url,species_guess,scientific_name,common_name,iconic_taxon_name,taxon_id",
        "{id},2026-01-0{code},{n},https://example.org/{n}/medium.jpg,bird,{kind},a {kind},Aves,4{code}",
    ),
    "skin lesions": ("image_id,dx,dx_type,age,sex", "{id},{kind},{other},{n}.5,{other}"),
    "boxes": ("filename,width,height,class,xmin,ymin", "{path},64,48,{kind},{n},{code}"),
    "one-hot": ("image,owl,red kite,jay,UNK", "{id},{hot},0.0"),
    "one-hot beside a size": ("image,width,owl,red kite,jay", "{path},64,{hot}"),
    "two flags beside a target": ("path,target,male,female", "{path},{kind},{flags}"),
    "a status": ("path,label,status", "{path},{kind},valid"),
    "a list in a cell": ("path,labels", "{path},['{kind}']"),
    "a title that looks like a header": ("Exported by,Ann\n\nFoto,Vogel", "{path},{kind}"),
    "no header": ("", "{number},{path},{kind},{n}"),
    "no header, under a title": ("Birds of 2026", "{id},{kind}"),
}
MORE = {
    "code": [1, 1, 2, 3],
    "coarse": ["night", "night", "day", "day"],
    "other": "pqq",
    "flags": ["1,0", "0,1"],
    "hot": ["1,0,0", "1.0,0.0,0.0", "FALSE,TRUE,FALSE", ",,x"],
}


@pytest.mark.parametrize(("header", "row"), SAME_LABELS.values(), ids=SAME_LABELS)
def test_columns_are_found_by_their_values(header, row):
    reading = Reading(table(header, row, **MORE))
    assert (reading.labels, reading.rejected, set(reading.splits.values())) == (LABELS, {}, {None})


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{path} {kind}"),
        ("# made by a script", "{id} {kind}"),
        ("", "{path}\t{kind}\t{n}\t7\t3{code}\t40"),
        ("", "{path} {kind} {n} 7 3{code} 40"),
        ("", "{path} {kind} 0.9{code}"),
        ("", "{path},{kind}"),
        ("image bird", '"{path}" {kind}'),
    ],
)
def test_a_list_may_have_more_columns(header, row):
    assert Reading(table(header, row, "a.txt", **MORE)).labels == LABELS


@pytest.mark.parametrize("row", ["{path} {code}", "{code} {path}", "{n}\t{code}.000000\t{path}", "{id} {code} 9{n} 50"])
def test_integers_in_a_list_are_ids(row):
    reading = Reading(table("", row, "a.lst", **MORE))
    assert (reading.classes, list(reading.labels.values())) == (list("0123"), list("1123") * 3)


def test_a_name_may_end_in_a_number():
    assert Reading(table("", "{path} Boeing 7{code}7", "a.txt", **MORE)).classes[0] == "Boeing 717"


@pytest.mark.parametrize("rest", ["Boeing 7{code}7 800", "Boeing 7{code}7 {part}", "Boeing 717 {code}00 {part}"])
def test_numbers_that_may_end_a_name_or_be_columns_are_refused_until_tabs_say(rest):
    more = MORE | {"part": SPLITS}
    with pytest.raises(UserError, match=r"a\.txt: 'Boeing 717[ 0-9]*' may be one class, or the class 'Boeing' and"):
        Reading(table("", "{path} " + rest, "a.txt", **more))
    assert (
        len(set(Reading(table("", "{path}\t" + rest.replace(" {part}", "\t{part}"), "a.txt", **more)).labels.values()))
        == 3
    )


@pytest.mark.parametrize("row", ["{path} {kind} {size}", "{path} {kind} {code} {part}"])
def test_numbers_that_classes_share_or_that_part_no_class_are_columns(row):
    sizes = ["640 480"] * 8 + ["480 640"] * 4
    assert Reading(table("", row, "a.txt", **MORE | {"size": sizes, "part": SPLITS})).labels == LABELS


@pytest.mark.parametrize(
    ("title", "train", "test"),
    [
        ("data set", "train", "test"),
        ("Usage", "Training", "PublicTest"),
        ("part", "train_2019", "TEST"),
        ("is_training_image", "1", "0"),
        ("is_test", "False", "True"),
        ("test", "no", "yes"),
    ],
)
def test_a_split_column_may_have_any_title(title, train, test):
    reading = Reading(table(f"path,Vogel,{title}", "{path},{kind},{part}", part=[train] * 8 + [test] * 4))
    assert (list(reading.splits.values()), reading.labels) == (SPLITS, LABELS)
    assert set(Reading("a.csv", split_column="none", label_column="2").splits.values()) == {None}


def test_a_column_called_split_keeps_its_own_names():
    names = ["train", "train", "test_day", "test_night"]
    assert list(Reading(table("path,label,split", "{path},{kind},{x}", x=names)).splits.values()) == names * 3


def test_a_class_called_train_is_no_split():
    rows = ["1,0,0,0", "0,1,0,0", "0,0,1,0", "0,0,0,1"]
    for name in (
        table("path,bus,car,train,van", "{path},{x}", x=rows),
        table("path,what", "{path},{x}", "b.csv", x=["bus", "car", "train", "van"]),
    ):
        reading = Reading(name)
        assert (reading.classes, set(reading.splits.values())) == (["bus", "car", "train", "van"], {None})


def test_group_like_columns_tie_rows_together():
    table(
        "path,label,lesion_id,Patient ID,site",
        "{path},{kind},{a},{b},{c}",
        a="aabbccddeeff",
        b=[1, "NA", 1, 1, 2, *[-1] * 7],
        c="xy",
    )
    reading = Reading("a.csv")
    groups = list(reading.groups.values())
    assert [groups.index(group) for group in groups] == [0, 0, 0, 0, 4, 4, 6, 6, 8, 8, 10, 10]
    assert "'site' may be a group" in reading.printed
    assert list(Reading("a.csv", group_column="site").groups.values()) == list("xy" * 6)
    assert set(Reading("a.csv", group_column="none").groups.values()) == {None}


def test_a_column_that_repeats_the_label_is_no_group():
    assert set(Reading(table("path,label,subject_id", "{path},{kind},{code}", **MORE)).groups.values()) == {None}


@pytest.mark.parametrize("mark", ["", "NA", "#N/A", "nan", "NULL", "#REF!", "#DIV/0!", "n/a", "?", "-", "[]"])
def test_a_missing_value_is_no_class(mark):
    reading = Reading(table("path,label", "{path},{x}", x=["owl", "jay", mark]))
    assert (reading.classes, list(reading.rejected)) == (["jay", "owl"], IMAGES[2::3])
    assert reading.rejected[IMAGES[2]].startswith("line 4 has no label")


@pytest.mark.parametrize("cell", ["owl;jay", "owl|wren", '"owl, jay"', "\"['owl', 'wren']\""])
def test_several_labels_in_a_cell_are_a_reject(cell):
    reading = Reading(table("path,label", "{path},{x}", x=["owl", "jay", cell]))
    assert (reading.classes, list(reading.rejected)) == (["jay", "owl"], IMAGES[2::3])


def test_a_name_made_of_other_names_is_kept_and_remarked_on():
    reading = Reading(table("path,label", "{path},{x}", x=["tiger", "shark", "tiger shark", '"crane, the bird"']))
    assert len(reading.classes) == 4
    assert "'tiger shark' is made of other classes' names" in reading.printed


@pytest.mark.parametrize("spelling", ["1 001", "1,001", "1.001", "1.001E+03", "1001,0"])
def test_a_spreadsheets_number_format_makes_no_class(spelling):
    assert Reading(table("path;label", "{path};{x}", x=["7", spelling, "1001"])).classes == ["7", "1001"]


def test_a_first_row_whose_image_is_missing_is_no_header():
    write({"a.csv": "Foto,Vogel\n(id),(name)\n000,wren\n001,owl\n002,owl"})
    assert Reading("a.csv").labels == {"000": "wren", IMAGES[0]: "owl", IMAGES[1]: "owl"}


def test_one_number_spelt_in_several_ways_is_one_class():
    assert Reading(table("path,label", "{path},{x}", x=["1", "1.0", "10", "10.0", "2"])).classes == ["1", "2", "10"]


@pytest.mark.parametrize(
    ("header", "row", "options", "message"),
    [
        (
            "path,Vogel,Ort",
            "{path},{kind},{other}",
            {},
            "'Vogel': 3 values, such as 'owl' and 'red kite'.*'Ort': 2.*--label-column",
        ),
        (
            "path,diagnosis,target",
            "{path},{kind},{other}",
            {},
            "each be the label.*'diagnosis'.*'target'.*--label-column",
        ),
        (
            "path,order,class,latin",
            "{path},o,{coarse},{kind}",
            {},
            "each be the label.*'latin'.*'class'.*--label-column",
        ),
        ("left,right,label", "{path},shots/{turn}.jpg,{kind}", {}, "each be the path.*'left'.*'right'.*--path-column"),
        ("path,width", "{path},{n}", {}, "no column of labels.*'width': 12 values"),
        ("path,serial", "{path},s{n}", {}, "12 training images would be in 12 classes.*--label-column 'serial'"),
        ("path,label,split", "{path},{kind},{code}", {}, "do not say which images are for training"),
        ("path,label,split", "{path},{part},{part}", {}, "test shares no class with train"),
        ("path,label,Teil", "{path},{kind},{odd}", {}, "'Teil' holds 'Probe' and 'train', and may give the splits"),
        ("path,label,partition", "{path},{kind},{code}", {}, "'partition' holds '1', '2' and '3', and may give"),
        ("path,a,b,c", "{path},1,1,0", {}, "a column for each class"),
        ("path,label", "{path},{kind}", {"label_column": "bird"}, "no column 'bird' for --label-column"),
        ("path,label", "{path},{kind}", {"class_depth": 2}, "--class-depth would have no effect"),
        ("path,label", "x{id}.jpg,{kind}", {"root": "shots"}, "holds other images, such as 001.jpg.*'path'.*--root"),
        ("path,label", "{other}/001.jpg,{kind}", {"root": "shots"}, "would both be shots/001.jpg"),
        ("path,label,note", '{path},{kind},"{n} inch', {}, "quotation mark"),
    ],
)
def test_two_readings_or_none_are_refused(header, row, options, message):
    turn = [path[6:9] for path in IMAGES[::-1]]
    with pytest.raises(UserError, match=f"(?s){message}"):
        Reading(table(header, row, **MORE, part=SPLITS, turn=turn, odd=["train", "Probe"]), **options)


def test_options_settle_what_is_ambiguous():
    table("left,right,Vogel,Ort", "shots/{turn}.jpg,{path},{kind},{other}", turn=[p[6:9] for p in IMAGES[::-1]], **MORE)
    assert Reading("a.csv", path_column="Right", label_column="3").labels == LABELS
    assert len(Reading(table("path,serial", "{path},s{n}"), label_column="serial").classes) == 12


def test_an_id_in_two_folders_needs_a_hint():
    write([path.replace("shots", "masks") for path in IMAGES])
    with pytest.raises(
        UserError, match=r"line 2, column 'id': '001' could be any of masks/001\.jpg and shots/001\.jpg"
    ):
        Reading(table("id,label", "{id},{kind}"))
    assert list(Reading("a.csv", root="shots").labels.values()) == KINDS
    assert Reading(table("id,label,folder", "{id},{kind},shots")).labels == LABELS


def test_a_missing_image_is_not_replaced_by_its_namesake():
    write(["thumbnails/013.jpg", "test/014.jpg"])
    write({"a.csv": "path,label\n013.jpg,owl\n" + "".join(f"{path},{kind}\n" for path, kind in LABELS.items())})
    assert "013.jpg" in Reading("a.csv").labels
    write({"train.csv": "id,label\n014,owl\n" + "".join(f"{path[6:9]},{kind}\n" for path, kind in LABELS.items())})
    assert Reading("train.csv").labels == LABELS | {"014": "owl"}


RECORDS = [{"file": path, "meta": {"species": kind, "width": 4}} for path, kind in LABELS.items()]
JSON_FILES = {
    "a.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "records.json": json.dumps({"version": 1, "tags": ["a"], "data": RECORDS}),
    "by-image.json": json.dumps(LABELS),
    "by-class.json": json.dumps({kind: [p[:-4] for p in LABELS if LABELS[p] == kind] for kind in KINDS}),
    "pairs.json": json.dumps({"labels": list(LABELS.items())}),
    "lists.json": json.dumps([{"image": f"/data/upload/{path}", "labels": [kind]} for path, kind in LABELS.items()]),
    "coco.json": json.dumps(
        {
            "images": [{"id": at, "file_name": path[6:]} for at, path in enumerate(IMAGES)],
            "annotations": [{"image_id": str(at), "category_id": f"n{kind}"} for at, kind in enumerate(KINDS)],
            "categories": [{"id": f"n{kind}", "name": kind} for kind in KINDS],
        }
    ),
}


@pytest.mark.parametrize("name", JSON_FILES)
def test_json_of_many_shapes(name):
    write({name: JSON_FILES[name]})
    assert Reading(name).labels == LABELS


def test_camera_traps_are_grouped_by_sequence_and_two_species_are_a_reject():
    annotations = [{"id": at, "image_id": f"i{at}", "category_id": at // 3 % 2} for at in range(11)]
    document = {
        "images": [{"id": f"i{n}", "file_name": p, "seq_id": n // 3, "location": n // 4} for n, p in enumerate(IMAGES)],
        "annotations": [*annotations, annotations[1], {"image_id": "i0", "category_id": 1}],
        "categories": [{"id": 0, "name": "empty"}, {"id": 1, "name": "lynx"}],
    }
    write({"a.json": json.dumps(document)})
    reading = Reading("a.json")
    assert list(reading.groups.values()) == list("0011122233")
    assert reading.rejected == {
        IMAGES[0]: "has several labels: 'empty' at annotations[0] and 'lynx' at annotations[12]",
        IMAGES[11]: "images[11] has no label in a.json",
    }
    assert "'location' may be a group" in reading.printed


def workbook(sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    return "a.xlsx"


def test_a_workbook_with_a_cover_sheet_a_title_and_a_total():
    rows = [[None, number, kind] for number, kind in enumerate(KINDS, start=1)]
    name = workbook(
        {"About": [["Birds", 2026]], "Data": [["Survey"], [], [None, "No", "Bird"], *rows, [None, "Total", 12]]}
    )
    reading = Reading(name)
    assert (reading.labels, reading.rejected) == (LABELS, {})
    assert read_rows(reading.catalog.entries[0].origin.locate(name)) == [["Birds", "2026"]]


def test_sheets_may_be_splits():
    header, rows = ("path", "label"), list(LABELS.items())
    reading = Reading(workbook({"Train": [header, *rows[:8]], "Test": [header, *rows[8:]]}))
    assert list(reading.splits.values()) == SPLITS
    with pytest.raises(UserError, match="'May' and 'June' each name images"):
        Reading(workbook({"May": [header, *rows[:8]], "June": [header, *rows[8:]]}))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.permutations(range(4)), st.sampled_from(",;\t|"), st.permutations(range(12)), st.booleans())
def test_the_order_of_rows_and_columns_makes_no_difference(columns, separator, order, has_title):
    rows = [("Foto", "Breed", "Teil", "Nr"), *((IMAGES[n], KINDS[n], SPLITS[n], str(n)) for n in order)]
    lines = [separator.join(row[at] for at in columns) for row in rows]
    write({"a.csv": "Birds, all of them\n" * has_title + "\n".join(lines)})
    reading = Reading("a.csv")
    assert (reading.labels, reading.splits) == (LABELS, dict(zip(IMAGES, SPLITS, strict=True)))
