"""One table of classes for all the splits of a set."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from longtail.common.errors import UserError
from longtail.data_prep.sources.catalog import Catalog

INVISIBLE = re.compile("[\0\u200b\u2060\ufeff]")


def clean_name(written: str) -> str:
    """macOS and spreadsheets spell accents and spaces in ways that look the same and compare differently."""
    readable = INVISIBLE.sub("", written.encode(errors="backslashreplace").decode())
    return " ".join(unicodedata.normalize("NFC", readable).split())


def class_table(catalog: Catalog, existing: Sequence[str], keep_case: bool) -> tuple[list[str], dict[int | str, int]]:
    """The class names by id, beginning with `existing`, and the id of each of the catalog's labels."""
    labels = {entry.label for entry in catalog.entries}
    if all(isinstance(label, int) for label in labels):
        own = _names_by_id(catalog.names, max(map(int, labels | catalog.names.keys())) + 1)
        if _is_unnamed(existing) or _is_unnamed(own):
            return [*existing, *own[len(existing) :]], {label: int(label) for label in labels}
        names: dict[int | str, str] = {label: own[int(label)] for label in labels}
    else:
        names = {label: clean_name(str(label)) for label in (*labels, *catalog.empty_classes)}

    new = sorted(set(names.values()) - set(existing))
    if all(re.fullmatch("[0-9]{1,18}", name) for name in new):
        new.sort(key=int)
    if not keep_case:
        spellings = {name.casefold(): name for name in existing}
        for name in new:
            if (other := spellings.setdefault(name.casefold(), name)) != name:
                example = next((f" (as for {e.source})" for e in catalog.entries if names[e.label] == name), "")
                raise UserError(
                    f"The classes '{other}' and '{name}'{example} differ only in letter case. "
                    "Spell them alike, or pass --keep-case if they are two classes."
                )
    classes = [*existing, *new]
    ids = {name: label for label, name in enumerate(classes)}
    return classes, {label: ids[name] for label, name in names.items()}


def _is_unnamed(classes: Sequence[str]) -> bool:
    return all(name == str(label) for label, name in enumerate(classes))


def _names_by_id(given: dict[int, str], count: int) -> list[str]:
    names = [clean_name(given.get(label, "")) or str(label) for label in range(count)]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({label})" for label, name in enumerate(names)]
