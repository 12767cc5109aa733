"""The images that a job could not use."""

from collections.abc import Sequence
from pathlib import Path

from longtail.common.errors import UserError
from longtail.data_prep.dataset.manifest import Reject
from longtail.data_prep.dataset.summary import reject_lines
from longtail.data_prep.sharding.chunks import Written
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry
from longtail.data_prep.storage.buckets import save

REJECTS_FILE = "rejected.txt"


def check_rejects(
    written: Written, catalog: Catalog, entries: Sequence[CatalogEntry], skip_bad: bool, work: Path
) -> list[Reject]:
    """Return the images that the set will lack. Unless `skip_bad` allows that, list them in `work` and raise."""
    failures = written.not_read or written.bad
    rejects = [Reject(source=entries[at].source, reason=failures[at]) for at in sorted(failures)]
    if written.not_read:
        what = "could not be read this time"
        way_out = "Put that right, or take them out of the source, and run the same command."
    else:
        rejects = catalog.rejected + rejects
        if written.tars and (skip_bad or not rejects):
            return rejects
        what = "cannot be used"
        way_out = "Mend them, or run the same command with --skip-bad to finish without them." if written.tars else ""
    everything = "".join(f"{reject.source}: {reject.reason}\n" for reject in rejects)
    save(work / REJECTS_FILE, everything.encode(errors="backslashreplace"))
    listing = "".join(f"  {line}\n" for line in reject_lines(rejects, f"{work / REJECTS_FILE}"))
    raise UserError(f"{len(rejects):,} of the images {what}:\n{listing}{way_out}")
