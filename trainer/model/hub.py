"""Downloads a pretrained model's files into the local cache, and fails quickly if the host does not answer."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

import torch

from longtail.common.errors import UserError
from longtail.common.files import locked
from longtail.common.terminal import say

SILENCE_SECONDS = 10.0


def fetch_weights(model: str) -> Path:
    """Return the path of the pretrained weights for `timm/NAME`, downloading them only if they are not cached.

    Raises:
        UserError: timm publishes no weights for the model, or they cannot be fetched.
    """
    from timm.models import get_pretrained_cfg

    source = get_pretrained_cfg(model.removeprefix("timm/"))
    if source is None or not (source.hf_hub_id or source.url):
        raise UserError(f"timm has no pretrained weights for {model}. Set pretrained=false, or give pretrained=FILE.")
    what = f"the weights of {model}"
    if not source.hf_hub_id:
        with _explained(what):
            return _from_url(what, str(source.url))
    pickled = source.hf_hub_filename or "pytorch_model.bin"
    # Like timm, prefer the safetensors version of the weights to the pickled version.
    safe = pickled.replace("pytorch_model.bin", "model.bin").replace(".bin", ".safetensors")
    return fetch_first(source.hf_hub_id, [safe, pickled], what)


def fetch_first(repository: str, names: list[str], what: str) -> Path:
    """Return the path of the first of `names` that a hub repository has. `repository` may end in `@REVISION`."""
    with _explained(what):
        return _from_hub(what, repository, names)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client, its HTTP library and urllib each raise their own types
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise UserError(
            f"Cannot fetch {what}: {type(error).__name__}: {cause}. Without a network, run this once where there is "
            "one and the cache ($HF_HOME) is shared, or give a file of the weights as pretrained=FILE."
        ) from None


def _from_hub(what: str, repository: str, names: list[str]) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    repository, _, revision = repository.partition("@")

    def download(local_files_only: bool) -> Path:
        get = partial(hub.hf_hub_download, repository, revision=revision or None, local_files_only=local_files_only)
        for name in names[:-1]:
            with suppress(EntryNotFoundError):
                return Path(get(name))
        return Path(get(names[-1]))

    with suppress(EntryNotFoundError):
        return download(local_files_only=True)
    cache = Path(hub.constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    # Take a lock, so that one process downloads the file while the others wait.
    with locked(cache / f".longtail-{os.getuid()}.lock", busy="", patience=math.inf):
        with suppress(EntryNotFoundError):
            return download(local_files_only=True)
        _announce(what, url := hub.hf_hub_url(repository, names[0], revision=revision or None))
        # A download would retry an unreachable hub for minutes, so first check with a short timeout that it answers.
        with suppress(HfHubHTTPError):
            hub.get_hf_file_metadata(url, timeout=float(os.environ.get("HF_HUB_ETAG_TIMEOUT", SILENCE_SECONDS)))
        return download(local_files_only=False)


def _from_url(what: str, url: str) -> Path:
    # The same path that timm uses for its own downloads.
    file = Path(torch.hub.get_dir(), "checkpoints", urlsplit(url).path.rpartition("/")[2])
    if not file.exists():
        _announce(what, url)
        urlopen(url, timeout=SILENCE_SECONDS).close()
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(file), progress=False)
    return file


def _announce(what: str, url: str) -> None:
    parts = urlsplit(url)
    say(f"Fetching {what} from {parts.hostname}: {parts.path.rpartition('/')[2]}")
