"""`predict`, `eval` and every export agree, with a temperature, a prior and a taxonomy."""

import json

import numpy as np
import pytest
import torch
from scipy.special import softmax

from longtail import Predictor, UserError, evaluate
from tests.helpers import need_extra, results
from tests.samples import ANIMALS
from tests.trainer.inference.views import probabilities_of, view_of

FAMILIES = {name: kind for name, kind, _ in ANIMALS[1:]}


@pytest.fixture(scope="module")
def options(photo_run, photos, tmp_path_factory):
    """With a confidence in a wide gap between the probabilities, at which there are answers of each kind."""
    ranks = tmp_path_factory.mktemp("ranks") / "ranks.csv"
    ranks.write_text("animal,kind\n" + "".join(f"{name},{kind}\n" for name, kind in FAMILIES.items()))
    plain = Predictor(photo_run, "balanced", taxonomy=ranks, confidence=0.5)
    assert plain.metadata.temperature != 1
    probabilities = probabilities_of(plain, np.stack([view_of(plain, file.read_bytes()) for file in photos]))
    (own, _), (summed, _) = plain.readout.best_by_rank(probabilities)
    values = torch.cat([own, summed]).sort().values
    middles = ((values[1:] + values[:-1]) / 2)[values.diff().argsort(descending=True)].tolist()
    confidence = next(at for at in middles if own.max() > at > summed.min() and ((own < at) & (summed > at)).any())
    return {"prior": "balanced", "taxonomy": ranks, "confidence": confidence}


def words(options):
    return [word for name, value in options.items() for word in (f"--{name}", value)]


def test_eval_counts_the_answers_that_predict_gives(photo_run, photo_set, photos, options):
    rows = Predictor(photo_run, **options).predict(photos)
    assert {row.rank for row in rows} == {"animal", "kind", "none"}
    (scores,) = evaluate(photo_run, photo_set, **options)["answers"]
    for rank, found in scores["ranks"].items():
        pairs = [(row.label, file.parent.name) for row, file in zip(rows, photos, strict=True) if row.rank == rank]
        right = [label in (name, FAMILIES[name]) for label, name in pairs]
        assert (found["images"], found["accuracy"]) == (len(right), pytest.approx(100 * np.mean(right)))


@pytest.mark.parametrize("kind", ["onnx", "pt2", "safetensors"])
def test_an_export_gives_what_predict_does(cli, photo_run, photos, options, tmp_path, kind):
    predictor, file = Predictor(photo_run, **options), tmp_path / f"model.{kind}"
    rows, views = predictor.predict(photos), np.stack([view_of(predictor, photo.read_bytes()) for photo in photos])
    images = predictor.network.normalised(torch.from_numpy(views).permute(0, 3, 1, 2)).contiguous()
    if kind == "onnx":
        need_extra("onnxscript")
    cli("export", photo_run, "--format", kind, "--out", file, *words(options))
    if kind == "safetensors":
        exported = Predictor(file)
        found, probabilities = [row._asdict() for row in exported.predict(photos)], probabilities_of(exported, views)
    else:
        outputs, answers = (run_onnx if kind == "onnx" else run_pt2)(file, images)
        pairs = zip(outputs["answer"], outputs["probability"], strict=True)
        found, probabilities = [answers[at] | {"probability": p} for at, p in pairs], softmax(outputs["logits"], 1)
    np.testing.assert_allclose(probabilities, probabilities_of(predictor, views), atol=1e-5)
    assert [(row["label"], row["rank"]) for row in found] == [(row.label, row.rank) for row in rows]
    assert [row["probability"] for row in found] == pytest.approx([row.probability for row in rows], abs=1e-5)


def run_onnx(file, images):
    import onnxruntime

    session = onnxruntime.InferenceSession(file)
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, {"images": images.numpy()}), strict=True))
    return outputs, json.loads(session.get_modelmeta().custom_metadata_map["answers"])


def run_pt2(file, images):
    files = {"longtail.json": ""}
    outputs = torch.export.load(file, extra_files=files).module()(images)
    return {name: values.numpy() for name, values in outputs.items()}, json.loads(files["longtail.json"])["answers"]


def test_options_that_would_have_no_effect_are_refused(photo_run, photos, options):
    with pytest.raises(UserError, match="needs --confidence"):
        Predictor(photo_run, taxonomy=options["taxonomy"])
    with pytest.raises(UserError, match="one answer"):
        Predictor(photo_run, confidence=0.5).predict(photos, top_k=2)


def test_a_sets_taxonomy_goes_on_into_its_runs_and_models(cli, ranked_run, photo_run, photo_set, photos, options):
    assert results(ranked_run)["taxonomy"] == evaluate(photo_run, photo_set, taxonomy=options["taxonomy"])["taxonomy"]
    assert list(results(ranked_run)["taxonomy"]) == ["kind"]
    cli("export", ranked_run, "--format", "safetensors", "--out", file := options["taxonomy"].with_name("exported"))
    expected = [(row.label, row.rank) for row in Predictor(photo_run, **options).predict(photos)]
    for model in (ranked_run, file):
        rows = Predictor(model, "balanced", confidence=options["confidence"]).predict(photos)
        assert [(row.label, row.rank) for row in rows] == expected
