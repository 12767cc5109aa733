"""A URL's password and token reach no message."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longtail.common.errors import UserError
from longtail.common.terminal import explain, say, show, show_table
from longtail.common.urls import without_secrets

SIGNED = "https://me:SECRET@example.org:8443/set?sig=SECRET"


@settings(max_examples=200)
@given(
    password=st.text("aZ9/+=?#:%-", max_size=8),
    query=st.text("aZ9/+=&@:%-", max_size=8),
    place=st.sampled_from(["example.org/set", "127.0.0.1:8000/a/b@2x", "[::1]:80/set", "bucket", "bucket/set#2"]),
)
def test_a_url_keeps_only_its_place(password, query, place):
    for url in (f"s3://me:x{password}@{place}?k={query}x", f"s3://token@{place}", f"s3://{place}?k={query}x"):
        assert without_secrets(url) == f"s3://{place}"
        assert (
            without_secrets(f"Cannot read '{url}', or {url}: no.")
            == f"Cannot read 's3://{place}', or s3://{place}: no."
        )


@pytest.mark.parametrize("text", ["Did you mean 'a@b'?", "photos/what?.jpg", "C:/a@b/c?d", "Is it http://host/set?"])
def test_other_text_is_left_alone(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize("url", [SIGNED, Path(SIGNED), Path(SIGNED).absolute(), "ftp://me:SECRET@SECRET@example.org/"])
def test_no_message_holds_a_secret(url, capsys):
    say(f"Reading {url}")
    show(f"Read {url}")
    show_table(["source"], [[url]])
    messages = [*capsys.readouterr(), repr(UserError(f"{url} is no set.")), explain(OSError(2, "Missing", str(url)))]
    assert all("example.org" in message and "SECRET" not in message for message in messages)


def test_a_misplaced_url_is_not_repeated_with_its_secrets(cli):
    assert "SECRET" not in cli("inspect", "set", SIGNED, fails="example.org").err


@pytest.mark.parametrize(("place", "secret"), [("http://host/my set", "?sig=1"), ("http://host/set", "#token=1")])
def test_spaces_and_fragments_hide_no_secret(place, secret):
    assert without_secrets(place + secret) == place


def test_an_azure_container_is_not_a_secret():
    url = "abfs://raw-photos@account.dfs.core.windows.net/set"
    assert without_secrets(url) == without_secrets(f"{url}?sig=SECRET") == url
    assert "SECRET" not in without_secrets("abfs://me:SECRET@account.dfs.core.windows.net/set")
