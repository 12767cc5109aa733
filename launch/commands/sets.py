"""The commands that make shard sets and contexts, describe sets, and manage their local copies."""

from collections.abc import Sequence

from longtail import contexts, sets
from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path
from longtail.common.machine import cache_folder
from longtail.common.terminal import say, show, show_json, show_table
from longtail.launch.commands.generate import Call, command


@command(sets.shard, arguments={"sources": "SOURCE..."})
def shard(call: Call) -> None:
    """Turn labelled images into a shard set. The same command continues an unfinished one."""
    from longtail.data_prep.dataset.summary import show_summary

    if (made := call()) is not None:
        show_summary(made.manifest)


@command(contexts.context, arguments={"records": "RECORDS"})
def context(call: Call) -> None:
    say(f"Wrote {call()}.")


@command(arguments={"shard_set": "SET"})
def inspect(*, shard_set: str, verify: bool = False, as_json: bool = False) -> None:
    """Show a shard set's classes, imbalance and rejected images.

    Args:
        shard_set: The set's folder or URL.
        verify: Read every file and compare its checksum.
    """
    from longtail.data_prep.dataset.summary import show_summary, summarise
    from longtail.data_prep.storage.staging import fetch_manifest, open_set

    if verify:
        if files := open_set(shard_set).damaged_files():
            raise UserError("Damaged or missing:\n" + "\n".join(f"  {file}" for file in files))
        say("Every file matches its checksum.")
    manifest = fetch_manifest(shard_set)
    if as_json:
        show_json(summarise(manifest))
    else:
        show_summary(manifest)


@command(arguments={"names": "[NAME]..."})
def cache(*, names: Sequence[str], clear: bool = False, cache: AnyPath | None = None, as_json: bool = False) -> None:
    """List or clear this machine's cached sets and features.

    Args:
        names: Limit the command to these entries, named as the listing shows them.
        clear: Delete the entries, except for sets that a run is using.
        cache: The cache's folder. Default: ~/.cache/longtail.
    """
    from longtail.data_prep.storage.cache_dir import cache_entries, clear_cache

    folder = None if cache is None else local_path(cache, "--cache")
    if clear:
        freed, in_use = clear_cache(folder, names)
        say(f"Freed {freed / 1e6:,.1f} MB.")
        if in_use:
            raise UserError(f"A run is using {', '.join(map(str, in_use))}. Clear that when the run has ended.")
    entries = cache_entries(folder, () if clear else names)
    rows = [(entry.folder.name, entry.origin, f"{entry.last_used:%Y-%m-%d %H:%M}", entry.bytes) for entry in entries]
    if as_json:
        show_json([dict(zip(("name", "origin", "last_used", "bytes"), row, strict=True)) for row in rows])
    elif not clear:
        if rows:
            show_table(("name", "origin", "last used", "MB"), [(*row[:3], f"{row[3] / 1e6:,.1f}") for row in rows], 3)
        show(f"{sum(entry.bytes for entry in entries) / 1e6:,.1f} MB in {folder or cache_folder()}")
