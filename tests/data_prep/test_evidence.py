"""Labels are read on evidence. Where it is weak, the refusal names an option that gives the right labels."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import longtail
from longtail.common.errors import UserError
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.sources.tables import table as tables
from tests.data_prep.readings import Reading, write
from tests.data_prep.set_server import serving
from tests.data_prep.test_tables import IMAGES, KINDS, LABELS, MORE, images, table  # noqa: F401 (a fixture)
from tests.samples import fill


def refused(*sources, **options):
    with pytest.raises(UserError) as error:
        Reading(*sources, **options)
    return str(error.value)


@pytest.mark.parametrize(
    ("header", "row", "title"),
    [
        ("path,Finding Labels,Spacing[x,y]", "{path},{kind},0.{code},0.{code}", "Finding Labels"),
        ("path,Vogel,x,y", "{path},{kind},{code},{code}", "Vogel"),
        ("path,Vogel,date", "{path},{kind},2026-01-0{code}", "Vogel"),
        ("path,region_id,attributes", '{path},0,"{{""bird"": ""{kind}""}}"', "attributes.bird"),
        ("path,species,Vogel", "{path},,{kind}", "Vogel"),
        ("path,Art,Vogel", "{path},,{kind}", "Vogel"),
    ],
)
def test_a_weak_guess_is_refused_with_the_columns_listed(header, row, title):
    message = refused(table(header, row, **MORE))
    assert f"'{title}': 3 values, such as 'owl' and 'red kite'" in message
    assert "--label-column" in message and "--query" in message
    assert Reading("a.csv", label_column=title).labels == LABELS


def test_of_many_columns_the_likely_ones_are_listed():
    header = ",".join(["path", *(f"text{number}" for number in range(40)), "object_annotation_category"])
    message = refused(table(header, "{path}," + "{other}," * 40 + "{kind}", **MORE))
    assert message.splitlines()[1].startswith("  'object_annotation_category': 3 values")


def test_epithets_that_two_genera_share_are_not_merged():
    assert Reading(table("path,genus,species", "{path},G{code},{kind}", **MORE)).labels == LABELS
    assert "'genus' and 'species'" in refused(table("path,genus,species", "{path},G{other},{kind}", **MORE))
    assert Reading("a.csv", label_column="species").labels == LABELS


def test_equal_folder_names_merge_only_under_parents_that_all_share_classes():
    write([f"d/{name}/1.jpg" for name in ("Martes/americana", "Martes/foina", "Fulica/americana", "Vulpes/vulpes")])
    assert "Fulica/americana and Martes/americana would merge" in refused("d", class_depth=-1)
    write([f"e/{site}/{kind}/1.jpg" for site in ("north", "south") for kind in ("fox", "owl")])
    assert Reading("e", class_depth=2).classes == ["fox", "owl"]


@pytest.mark.parametrize(("title", "in_each_folder"), [("Art", True), ("label", True), ("Art,Ort", False)])
def test_sample_folders_are_no_classes_where_a_table_says_more(title, in_each_folder):
    labels = {f"{haul}/{n}.jpg": kind for haul in ("north", "south") for n, kind in enumerate(KINDS)}
    write([f"d/{image}" for image in labels])
    rest = ",x" * title.count(",")
    if in_each_folder:
        text = f"file,{title}\n" + "".join(f"{n}.jpg,{kind}\n" for n, kind in enumerate(KINDS))
        write({"d/north/n.txt": text, "d/south/s.txt": text})
    else:
        write({"d/a.csv": f"file,{title}\n" + "".join(f"{image},{kind}{rest}\n" for image, kind in labels.items())})
    message = refused("d")
    assert "--label-column" in message and "--class-depth 1" in message
    assert Reading("d", label_column=title.partition(",")[0]).labels == labels
    assert Reading("d", class_depth=1).classes == ["north", "south"]


def test_a_table_in_each_patients_folder_is_judged_with_the_others():
    for patient, kind in enumerate(KINDS):
        write({f"d/p{patient}/a.csv": f"file,label\n0.jpg,{kind}\n1.jpg,{kind}"})
        write([f"d/p{patient}/0.jpg", f"d/p{patient}/1.jpg"])
    assert "gives 3 labels to 12 class folders" in refused("d")


def test_a_table_of_the_images_that_cannot_be_read_is_not_passed_over():
    write({"d/north/0.jpg": "", "d/south/0.jpg": "", "d/notes.txt": "Gr\xfc\xdfe".encode("latin-1")})
    assert Reading("d").classes == ["north", "south"]
    write({"d/a.csv": "file,label\nnorth/0.jpg,owl\nsouth/0.jpg,jay".encode("utf-16")})
    assert "not UTF-8" in refused("d")
    assert Reading("d", class_depth=1).classes == ["north", "south"]


def test_one_class_is_refused_until_it_is_confirmed():
    assert "only one class: 'owl'" in refused(table("path,label", "{path},owl"))
    assert Reading("a.csv", label_column="label").classes == Reading("a.csv", split="test").classes == ["owl"]


@pytest.mark.parametrize(
    ("cells", "message", "option"),
    [
        (["owl", "owl."], "a final point", {"keep_case": True}),
        (["owl", "ｏｗｌ"], "letter case or form", {"keep_case": True}),
        (["1.001", "1.002"], "thousands or decimals", {"label_column": "label"}),
    ],
)
def test_labels_that_may_be_spelt_wrongly_are_refused_until_confirmed(cells, message, option):
    assert message in refused(table("path,label", "{path},{x}", x=cells))
    assert Reading("a.csv", **option).classes == cells


def test_urls_are_named_as_the_column_tried_and_as_not_fetched():
    message = refused(table("id,image_url,species", "9{id},https://me:secret@example.org/{n}/a.jpg?key=secret,{kind}"))
    assert all(part in message for part in ("'image_url'", "not fetched", "--path-column", "--root", "--query"))
    assert "secret" not in message


ORDINARY = {
    "stale names beside URLs": ("filename,location,species", "IMG_{n}.JPG,gs://bucket/{path},{kind}"),
    "a row of types": ("file,label,area\n[t],[t],[f]", "{path},{kind},{n}"),
    "a partition of diseases": ("path,label,three_partition_label", "{path},{kind},{coarse}"),
    "a numbered partition": ("path,label,soil_partition", "{path},{kind},{code}"),
    "JSON lines": (
        "",
        '{{"source-ref": "s3://bucket/{path}", "job": {code}, "job-metadata": {{"class-name": "{kind}"}}}}',
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_exports_need_no_option(name):
    reading = Reading(table(*ORDINARY[name], "a.manifest" if "JSON" in name else "a.csv", **MORE))
    assert (reading.labels, set(reading.splits.values())) == (LABELS, {None})


def test_titles_given_as_options_pick_the_header():
    table("Bild,Art\nfile,label\n[t],[t]", "{path},{kind}")
    reading = Reading("a.csv", path_column="file", label_column="label")
    assert reading.labels == LABELS
    table("Bild,Art\ntext,text", "{path},{kind}")
    assert Reading("a.csv", path_column="Bild", label_column="Art").labels.items() >= LABELS.items()


def test_a_folder_of_two_levels_in_a_cell_tells_files_of_one_name_apart():
    labels = {f"cam{camera}/{month}/1.jpg": f"{month}{camera % 2}" for camera in range(15) for month in ("may", "june")}
    write(list(labels))
    folders = {image: image[:-6].replace("/", "\\") for image in labels}
    write({"a.csv": "File,Where,Species\n" + "".join(f"1.jpg,{folders[i]},{kind}\n" for i, kind in labels.items())})
    assert Reading("a.csv").labels == labels


def test_lines_may_leave_their_split_out():
    reading = Reading(table("", "{x}{path},{kind}", x=["", "training,", "training,", "test,", "training,"]))
    assert (reading.labels, list(reading.splits.values())[:4]) == (LABELS, [None, "train", "train", "test"])


def test_cocos_images_and_categories_may_name_their_ids_as_the_annotations_do():
    document = {
        "images": [{"image_id": f"i{at}", "file_name": path} for at, path in enumerate(IMAGES)],
        "annotations": [{"image_id": f"i{at}", "category_id": KINDS.index(kind)} for at, kind in enumerate(KINDS)],
        "categories": [{"category_id": KINDS.index(kind), "name": kind} for kind in KINDS],
    }
    write({"a.json": json.dumps(document)})
    assert Reading("a.json").labels == LABELS
    assert Reading("a.json", query="SELECT file_name AS path, category_name AS label FROM a").labels == LABELS
    write({"a.json": json.dumps(document).replace('"name": "owl"', '"name": null')})
    assert "the id '0' has no 'name'" in refused("a.json")


@pytest.mark.parametrize(("second", "is_said"), [("test_hard", True), ("test2", False)])
def test_two_test_files_do_not_merge_unsaid(second, is_said):
    parts = {"train": IMAGES[:4], "test": IMAGES[4:8], second: IMAGES[8:]}
    write({f"{name}.csv": "".join(f"{path},{LABELS[path]}\n" for path in own) for name, own in parts.items()})
    for sources in ([f"{name}.csv" for name in parts], ["."]):
        assert ("are merged into one split, test" in Reading(*sources).printed) == is_said


def test_a_patient_in_the_paths_is_pointed_out():
    write([f"d/{kind}/patient{number}/1.jpg" for number, kind in enumerate(KINDS)])
    assert "' in the paths may be a group" in Reading("d").printed
    assert "may be a group" not in Reading(table("path,label", "{path},{kind}")).printed


def test_a_query_takes_cells_as_they_are_written():
    cells = ["1.10", "1.1", "yes", "it's; DROP TABLE a"]
    table('path,"a ""b""",a "B"', "{path},{x},{n}", "my table.txt", x=cells)
    reading = Reading("my table.txt", query='SELECT path, "a ""b""" AS label FROM "my table"')
    assert list(reading.labels.values()) == cells * 3


def test_a_query_reads_a_table_without_titles_from_its_first_line():
    write({"names.txt": "1 owl\n2 red kite\n3 jay\n"})
    table("Birds, 2026\n\nfile,code", "{path},{code}", **MORE)
    query = "SELECT file AS path, column2 AS label FROM a JOIN names ON code = column1"
    assert Reading("a.csv", "names.txt", query=query).labels == LABELS


def test_a_query_keeps_a_first_row_that_is_mostly_empty_and_a_folder_apart_from_its_table():
    write({"shots.csv": "id,a,b,c,d,kind\n" + "".join(f"{path[6:9]},,,,,{kind}\n" for path, kind in LABELS.items())})
    query = "SELECT path, kind AS label FROM shots JOIN shots_folder ON path = id || '.jpg'"
    assert list(Reading("shots", "shots.csv", query=query).labels.values()) == KINDS


def test_json_values_lose_their_quotes_and_a_split_that_is_left_out_is_kept():
    write({"a.jsonl": "".join(json.dumps({"f": p, "m": {"k": k}, "split": "test"}) + "\n" for p, k in LABELS.items())})
    reading = Reading("a.jsonl", query="SELECT f AS path, m -> 'k' AS label FROM a")
    assert reading.labels == LABELS
    assert set(reading.splits.values()) == {"test"}


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT path, kind AS label FROM a", '"a": path and Vogel'),
        ("SELECT path FROM a", "one column `label`"),
        ("SELECT path, Vogel AS label FROM a WHERE Vogel = 'emu'", "has no rows"),
        ("SELECT path, Vogel AS label FROM a WHERE Vogel > 1", "every cell is text"),
        ("SELECT path, Vogel AS label FROM read_csv('a.csv')", "disabled by configuration"),
        ("COPY a TO 'copy.csv'", "disabled by configuration"),
        ("SET enable_external_access = true", "Cannot change"),
        ("-- nothing", "The tables for --query"),
    ],
)
def test_a_faulty_query_is_refused_and_reaches_no_file(query, message):
    assert message in refused(table("path,Vogel", "{path},{kind}"), query=query)
    assert not Path("copy.csv").exists()


def test_data_frames_are_sources_and_a_set_grows_by_a_query():
    import pandas

    fill(Path("p"), {"ant": 3, "bee": 3})
    paths = sorted(Path("p").glob("*/*.png"))
    frame = pandas.DataFrame({"Tier": pandas.Categorical([p.parent.name for p in paths[:5]] + [None])}, index=paths)
    made = longtail.shard(frame, out="one", holdout=0, skip_bad=True, workers=1)
    assert (made.classes, made.manifest.splits["train"].counts) == (["ant", "bee"], [3, 2])
    files, names = pandas.DataFrame({"path": paths[5:], "code": [7]}), pandas.DataFrame({"code": [7], "label": ["bee"]})
    grown = longtail.shard(made, files, names, query="FROM frame JOIN frame2 USING (code)", out="two", workers=1)
    assert grown.manifest.splits["train"].counts == [3, 3]


@pytest.mark.parametrize("option", ["--out", "--root"])
def test_a_url_never_becomes_a_local_folder(cli, option):
    table("path,label", "{path},{kind}")
    answer = cli("shard", "a.csv", "--out", "set", option, "https://me:secret@127.0.0.1/set", fails="such as s3://")
    assert "secret" not in answer.err and not list(Path().glob("https*"))


def test_a_remote_set_is_a_source_and_its_secrets_stay_unsaid(cli):
    made = longtail.shard(fill(Path("may"), {"ant": 2, "bee": 2}), out="old", holdout=0, workers=1)
    fill(Path("june"), {"ant": 1}, first=10)
    with serving(made.folder) as server:
        url, server.query = server.url.replace("://", "://me:secret@"), "key=secret"
        answers = [cli("shard", f"{url}?key=secret", "june", "--out", "new", "--workers", 1)]
        answers.append(cli("shard", f"{url}/a.csv?key=secret", "--out", "other", fails="download any other source"))
    assert ShardSet("new").manifest.splits["train"].counts == [3, 2]
    assert "secret" not in f"{answers}{Path('new/manifest.json').read_text()}"


@given(st.lists(st.lists(st.text(max_size=3), min_size=1, max_size=4), min_size=1, max_size=12))
def test_columns_give_back_their_rows(rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "ROWS_PER_CHUNK", 3)
        columns = tables.columns_of("a", rows)
        filled = [[*row, "", "", ""][: len(columns)] for row in rows]
        assert [list(row) for row in zip(*columns, strict=True)] == filled
        assert [[column[at] for column in columns] for at in range(len(rows))] == filled
