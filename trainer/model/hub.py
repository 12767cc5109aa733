"""Bringing a timm model's pretrained weights into the local cache, without hanging on a network that is silent."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import urlopen

from longtail.common.errors import UserError
from longtail.common.terminal import say

SILENCE_SECONDS = 10.0


def fetch_weights(model: str) -> Path:
    """The file of pretrained weights of `timm/NAME`. The network is used only if the file is not in the cache.

    Raises:
        UserError: timm publishes no weights for the model, or they cannot be fetched.
    """
    from timm.models import get_pretrained_cfg

    source = get_pretrained_cfg(model.removeprefix("timm/"))
    if source is None or not (source.hf_hub_id or source.url):
        raise UserError(f"timm has no pretrained weights for {model}. Set pretrained=false, or give pretrained=FILE.")
    try:
        return _from_hub(model, source) if source.hf_hub_id else _from_url(model, str(source.url))
    except Exception as error:  # the hub's client, its HTTP library and urllib each have their own
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise UserError(
            f"Cannot fetch the weights of {model}: {type(error).__name__}: {cause}. Without a network, run this once "
            "where there is one and the cache ($HF_HOME) is shared, or give a file of the weights as pretrained=FILE."
        ) from None


def _from_hub(model: str, source: Any) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    repository, _, revision = source.hf_hub_id.partition("@")
    pickled = source.hf_hub_filename or "pytorch_model.bin"
    # As timm does, prefer the safetensors file beside a pickle.
    names = [pickled.replace("pytorch_model.bin", "model.bin").replace(".bin", ".safetensors"), pickled]
    for name in names:
        if isinstance(cached := hub.try_to_load_from_cache(repository, name, revision=revision or None), str):
            return Path(cached)
    for name in names:
        url = hub.hf_hub_url(repository, name, revision=revision or None)
        _announce(model, url)
        try:
            # A download would try for minutes before it gave up, so the hub is first asked once.
            hub.get_hf_file_metadata(url, timeout=float(os.environ.get("HF_HUB_ETAG_TIMEOUT", SILENCE_SECONDS)))
        except EntryNotFoundError:
            continue
        return Path(hub.hf_hub_download(repository, name, revision=revision or None))
    raise FileNotFoundError(f"{repository} holds no {' or '.join(names)}")


def _from_url(model: str, url: str) -> Path:
    from timm.models._hub import check_cached_file, download_cached_file

    if not check_cached_file(url, check_hash=False):
        _announce(model, url)
        urlopen(url, timeout=SILENCE_SECONDS).close()
    return Path(download_cached_file(url, check_hash=False))


def _announce(model: str, url: str) -> None:
    parts = urlsplit(url)
    say(f"Fetching the weights of {model} from {parts.hostname}: {parts.path.rpartition('/')[2]}")
