"""Range reads from a real S3 server, when its signed URLs or the client's credentials fail."""

import fsspec
import pytest
import xxhash
from s3fs import S3FileSystem

from longtail.common.errors import UserError
from longtail.data_prep.storage import retries, storage
from longtail.data_prep.storage.storage import ByteRange, Storage
from tests.data_prep.set_server import s3_on_loopback

pytestmark = pytest.mark.processes
PART = ByteRange("file", 2, 3, xxhash.xxh3_64_intdigest(b"234"))


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.0001)
    with s3_on_loopback(monkeypatch) as client:
        client.put_object(Bucket="sets", Key="private/file", Body=b"0123456789")
        yield client


def read_part(store):
    return store.read_ranges([PART]).result(60)[PART]


def test_an_expired_signed_url_is_renewed(client, monkeypatch):
    asked, expired = [], set()

    def refuse(request):
        asked.append(request.args.get("X-Amz-Signature"))
        return "AccessDenied" if asked[-1] in expired else None

    client.refuse, store = refuse, Storage("s3://sets/private")
    read_part(store)
    (old,) = asked
    expired.add(old)
    monkeypatch.setattr(storage, "SIGNATURE_SECONDS", 3600)  # Within one second, signing again would give the same URL.
    assert [read_part(store) for _ in range(3)] == [b"234"] * 3
    assert asked[-1] not in (None, old) and asked[1:] == [old, None, asked[-1], asked[-1]]


@pytest.mark.parametrize("has_read_before", [True, False])
def test_a_missed_look_up_of_credentials_is_repeated(client, monkeypatch, has_read_before):
    store, anonymous = Storage("s3://sets/private"), []
    if has_read_before:
        store.read("file")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    S3FileSystem.clear_instance_cache()  # A forked loader worker also starts without a client.

    def restore_credentials(message):
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "x")

    monkeypatch.setattr(retries, "say", restore_credentials)
    client.refuse = lambda request: anonymous.append(not (request.authorization or request.args))
    assert read_part(store) == b"234"
    assert any(anonymous) != has_read_before


def test_expired_credentials_are_looked_up_again(client):
    codes = ["ExpiredToken"] * 3
    store = Storage("s3://sets/private")
    store.read("file")
    client.refuse = lambda request: codes.pop() if codes else None
    assert store.read("file", 2, 5) == b"234"


def test_a_requester_pays_bucket_names_its_setting_and_then_refuses_no_read(client, monkeypatch):
    refused = []

    def refuse(request):
        if request.headers.get("x-amz-request-payer") != "requester":
            refused.append(request.path)
            return "AccessDenied"

    client.refuse = refuse
    with pytest.raises(UserError, match="FSSPEC_S3_REQUESTER_PAYS=true"):
        read_part(Storage("s3://sets/private"))
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    monkeypatch.setenv("FSSPEC_S3_REQUESTER_PAYS", "true")
    fsspec.config.set_conf_env(fsspec.config.conf)  # fsspec does this when it is imported.
    refused.clear()
    assert read_part(Storage("s3://sets/private")) == b"234"
    assert not refused


@pytest.mark.parametrize(("url", "extra"), [("gs://lab/set", "gcs"), ("abfs://lab@account/set", "azure")])
def test_a_missing_client_names_its_extra(monkeypatch, url, extra):
    monkeypatch.setattr("importlib.util.find_spec", lambda module: None)
    with pytest.raises(UserError, match=f"'{extra}' extra"):
        Storage(url)
