"""An older model is read through the set's renames, merges and removals."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longtail import Predictor, UserError, evaluate, export, shard
from longtail.trainer.engine.setup import NetworkBuilder
from longtail.trainer.model.class_mapping import DROPPED, MappedHead
from longtail.trainer.model.files import load_model
from longtail.trainer.model.heads import LinearClassifier
from tests.helpers import need_extra, results, train
from tests.samples import COUNTS, fill, write_csv

pytestmark = pytest.mark.usefixtures("no_reports")


@given(st.lists(st.integers(DROPPED, 2), max_size=6), st.floats(0.3, 3), st.sampled_from([1, 300]))
def test_a_merged_class_has_the_summed_probability(further, temperature, scale):
    torch.manual_seed(0)
    targets = np.array([2, 0, 1, *further])
    head, features = LinearClassifier(4, len(targets)), scale * torch.randn(5, 4)
    own = (head(features, features).logits[:, targets != DROPPED] / temperature).softmax(1)
    expected = torch.stack([own[:, targets[targets != DROPPED] == target].sum(1) for target in range(3)], dim=1)
    output = MappedHead(head, targets, temperature)(features, features)
    torch.testing.assert_close((output.logits / temperature).softmax(1), expected, atol=1e-4, rtol=0)
    assert torch.equal(output.heads[0], output.logits)


@pytest.fixture(scope="module")
def old_run(tiny_set, tmp_path_factory):
    return train("balanced-softmax", tiny_set, tmp_path_factory.mktemp("old"), "epochs=8")


def corrected(source, out, *rounds):
    for number, changes in enumerate(rounds):
        table = write_csv(out.with_name(f"{out.name}-{number}.csv"), [("source", "label"), *changes])
        target = out if number == len(rounds) - 1 else out.with_name(f"{out.name}-{number}")
        source = shard(source, corrections=table, out=target, workers=1)
    return out


def correct_by_name(scores):
    return {row["name"]: row["correct"] for row in scores["per_class"]}


def test_eval_and_the_starting_baseline_add_up_merged_classes(old_run, tiny_set, tmp_path):
    merged = corrected(tiny_set, tmp_path / "merged", [("ant", "bee"), ("cat", "lynx")])
    now = {name: name for name in COUNTS} | {"ant": "bee", "cat": "lynx"}
    expected = dict.fromkeys(now.values(), 0)
    for file in (tiny_set.parent / "source" / "test").glob("*/*"):
        sums = dict.fromkeys(expected, 0)
        for row in Predictor(old_run).predict(file, top_k=len(COUNTS)):
            sums[now[row.label]] += row.probability
        expected[now[file.parent.name]] += max(sums, key=sums.get) == now[file.parent.name]
    assert expected["bee"] > correct_by_name(results(old_run))["bee"]

    found = evaluate(old_run, merged)
    assert (correct_by_name(found), found["left_out"]["unknown_class"]) == (expected, 0)
    assert evaluate(old_run, merged, prior={"ant": 1})["predicted_counts"][0] == found["images"]
    new = results(train("ce", merged, tmp_path / "new", "epochs=1", f"start={old_run}"))
    assert dict(zip(correct_by_name(new), new["correct_at_start"], strict=True)) == expected
    need_extra("onnxscript")
    export(old_run, format="onnx", out=tmp_path / "old.onnx")
    assert correct_by_name(evaluate(tmp_path / "old.onnx", merged)) == expected


def test_swapped_names_apply_only_to_a_model_from_before_the_swap(old_run, tiny_set, tmp_path):
    swapped = corrected(tiny_set, tmp_path / "swapped", [("ant", "spare")], [("bee", "ant")], [("spare", "bee")])
    assert evaluate(old_run, swapped)["top1"] == results(old_run)["top1"]
    new = train("balanced-softmax", swapped, tmp_path / "new", "epochs=4")
    assert evaluate(new, swapped)["per_class"] == results(new)["per_class"]


def test_the_starting_baseline_follows_classes_that_changed_their_order(old_run, tiny_set, tmp_path):
    source = tmp_path / "source"
    fill(source / "train", {"aardvark": 4}, first=900)
    for file in (tiny_set.parent / "source").glob("*/*/*"):
        link = source.joinpath(*file.parts[-3:])
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    shard(source, out=tmp_path / "set", workers=1)
    new, before = results(train("ce", tmp_path / "set", tmp_path / "new", f"start={old_run}")), results(old_run)
    assert list(correct_by_name(new)) == ["aardvark", *COUNTS]
    assert new["correct_at_start"] == [None, *correct_by_name(before).values()]
    assert sum(new["correct_at_start"][1:]) > 6
    with pytest.raises(UserError, match="It lacks 'aardvark'"):
        train("kd", tmp_path / "set", tmp_path / "student", f"teacher={old_run}")


def test_a_teacher_teaches_the_sets_present_classes(old_run, tiny_set, tmp_path, monkeypatch):
    merged = corrected(tiny_set, tmp_path / "merged", [("ant", "fox"), ("cat", "lynx")])
    teachers, build = [], NetworkBuilder.teacher
    monkeypatch.setattr(NetworkBuilder, "teacher", lambda *given: teachers.append(build(*given)) or teachers[-1])
    student = train("kd", merged, tmp_path / "student", f"teacher={old_run}", "epochs=1")
    (network, metadata), pixels = load_model(old_run), torch.randint(256, (3, 3, 16, 16))
    old = dict(zip(metadata.classes, (network(pixels).logits / metadata.temperature).softmax(1).T, strict=True))
    old |= {"fox": old["fox"] + old["ant"], "lynx": old["cat"]}
    teachers[0].autocast = None
    taught = (teachers[0](pixels).logits / metadata.temperature).softmax(1)
    torch.testing.assert_close(taught, torch.stack([old[name] for name in correct_by_name(results(student))], dim=1))
