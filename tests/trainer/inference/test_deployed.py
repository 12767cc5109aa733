"""Models where they are deployed: as exported files, and in a web server that forks."""

import json
import os
import socket
import subprocess
import sys
from urllib.request import urlopen

import numpy as np
import pytest
import torch

import longtail
from tests.helpers import need_extra, train

APP = """
import json, longtail

predictors = [longtail.Predictor(model) for model in {models!r}]
answer = lambda image: [each.predict([image] * 8)[0].probability for each in predictors]
answer({warm_up!r})  # This starts the threads that a fork leaves behind.


def app(request, start):
    start("200 OK", [])
    return [json.dumps(answer(request["wsgi.input"].read())).encode()]
"""


@pytest.fixture(scope="module")
def models(photo_set, tmp_path_factory):
    need_extra("onnxruntime")
    folder = tmp_path_factory.mktemp("deployed")
    run = train("ldam", photo_set, folder / "run", "image_size=32")
    for kind in ("onnx", "pt2"):
        longtail.export(run, format=kind, out=folder / f"model.{kind}", confidence=0.5)
    return {"run": run, "onnx": folder / "model.onnx", "pt2": folder / "model.pt2"}


@pytest.fixture
def photos(photo_set):
    return sorted(photo_set.parent.glob("source/test/*/*"))


@pytest.mark.parametrize("kind", ["onnx", "pt2"])
def test_an_export_predicts_as_its_run_does(models, photos, kind):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    expected, found = (
        longtail.Predictor(models[name], confidence=0.5 if name == "run" else None).predict([*photos, noise])
        for name in ("run", kind)
    )
    assert {row.unfamiliar for row in expected} == {True, False}
    for row, wanted in zip(found, expected, strict=True):
        assert row._asdict() == wanted._asdict() | {"probability": pytest.approx(wanted.probability, abs=1e-4)}


def test_an_export_writes_a_file_that_no_other_model_continues(models, photos, tmp_path, cli):
    cli("predict", models["onnx"], *photos, "--out", tmp_path / "rows.csv")
    assert len((tmp_path / "rows.csv").read_text().splitlines()) == 1 + len(photos)
    cli("predict", models["pt2"], *photos, "--out", tmp_path / "rows.csv", fails="another model")
    cli("predict", models["onnx"], *photos, "--precision", "half", fails="no effect")
    cli("embed", models["onnx"], *photos, "--out", tmp_path / "features.parquet", fails="gives no features")


def test_a_pt2_file_is_tied_to_no_device(models):
    program = torch.export.load(models["pt2"])
    assert not [node for node in program.graph.nodes if "device" in node.kwargs]
    assert not [name for name in program.constants if name not in dict(program.module().named_buffers())]


@pytest.mark.processes
def test_gunicorn_answers_with_models_that_were_loaded_before_it_forked(models, photos, tmp_path):
    need_extra("gunicorn")
    (tmp_path / "app.py").write_text(APP.format(models=list(map(str, models.values())), warm_up=str(photos[0])))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", "--timeout=60", f"--bind=fd://{listener.fileno()}"]
        environment = os.environ | {"OMP_NUM_THREADS": "2", "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        server = subprocess.Popen([*command, "app:app"], cwd=tmp_path, env=environment, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        answers = json.load(urlopen(url, photos[1].read_bytes(), timeout=300))
    finally:
        server.terminate()
        server.wait(60)
    assert answers == pytest.approx([longtail.Predictor(models["run"]).predict(photos[1])[0].probability] * 3, abs=1e-4)
