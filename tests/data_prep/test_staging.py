import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pytest
from moto.server import ThreadedMotoServer

from longtail.common.errors import UserError
from longtail.data_prep.shard_set import ShardSet
from longtail.data_prep.staging import open_set
from tests.helpers import LONGTAIL, SMALL, results, run_process


@pytest.fixture
def served(tiny_set, tmp_path):
    """A copy of the set behind HTTP: its folder, its URL and the paths that were asked for."""
    folder, asked = shutil.copytree(tiny_set, tmp_path / "served" / "set"), []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            super().do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}/set", asked
        server.shutdown()


def test_two_processes_of_a_node_fetch_each_file_once(served, tmp_path):
    _, url, asked = served
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    with ThreadPoolExecutor(2) as pool:
        answers = list(
            pool.map(lambda _: run_process(*LONGTAIL, "inspect", url, "--verify", env=environment), range(2))
        )
    assert [answer.returncode for answer in answers] == [0, 0], answers
    assert asked.count("/set/train-000000.tar") == 1


def test_training_from_a_url(cli, served, tmp_path):
    folder, url, _ = served
    cli("train", "ce", "--data", url, "--cache", tmp_path / "cache", "--out", tmp_path / "run", *SMALL, "epochs=1")
    assert results(tmp_path / "run")["fingerprint"] == ShardSet(folder).manifest.fingerprint


def test_a_damaged_download_is_named_and_never_kept(served, tmp_path):
    folder, url, _ = served
    shard = folder / "val-000000.tar"
    whole = shard.read_bytes()
    shard.write_bytes(whole[::-1])
    with pytest.raises(UserError, match=r"val-000000\.tar") as refusal:
        open_set(url.replace("//", "//me:secret@"), tmp_path / "cache")
    assert "secret" not in str(refusal.value)
    shard.write_bytes(whole)
    assert not open_set(url, tmp_path / "cache").damaged_files()


def test_a_manifest_cannot_lead_a_copy_out_of_the_cache(served, tmp_path):
    folder, url, _ = served
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["splits"]["train"]["shards"][0]["name"] = "../../escape"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="damaged"):
        open_set(url, tmp_path / "cache")


def test_without_room_a_job_reads_the_set_in_place(tiny_set, tmp_path, monkeypatch):
    monkeypatch.setattr("longtail.data_prep.staging.FREE_SHARE", 0)
    assert open_set(str(tiny_set), tmp_path, only_if_room=True).folder == tiny_set
    with pytest.raises(UserError, match="no room"):
        open_set(str(tiny_set), tmp_path)


def test_a_set_on_s3(tiny_set, tmp_path, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        settings = {
            "ACCESS_KEY_ID": "x",
            "SECRET_ACCESS_KEY": "x",
            "ENDPOINT_URL": endpoint,
            "DEFAULT_REGION": "us-east-1",
        }
        for name, value in (settings | {"EC2_METADATA_DISABLED": "true"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        client = boto3.client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="sets")
        for file in tiny_set.iterdir():
            client.upload_file(str(file), "sets", f"tiny/{file.name}")
        copy = open_set("s3://sets/tiny", tmp_path)
    finally:
        server.stop()
    assert copy.split("train").read(3) == ShardSet(tiny_set).split("train").read(3)
