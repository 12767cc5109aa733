"""The file that `predict --out` writes, and the hidden folder beside it that makes the command resumable."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

from longtail.common.errors import UserError
from longtail.common.files import atomic_path, file_sha256, locked, read_json, write_json
from longtail.common.work_shard import WorkShard
from longtail.trainer.inference.bulk import migrations
from longtail.trainer.inference.bulk.chunks import (
    ListedImage,
    StoredRows,
    WriteImage,
    chunk_writer,
    delete_rows,
    stored_rows,
)
from longtail.trainer.inference.bulk.predict_sources import ImageList, identify


def check_out(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise UserError("--out must be a file whose name ends in .csv or .parquet. For JSON, use --json > FILE.")


class PredictionOutput:
    """Initialises the output at `path`, or checks that an existing output can be resumed with these `settings`.

    The hidden folder `.NAME.rows` holds the predictions as chunk files, and `about.json`, which has these keys:

    - `settings`: everything that affects an image's predictions. A command with other settings is refused.
    - `folder`: the working directory that the image paths in the output are relative to.
    - `joins`: how many times the output file has been written.
    - `checksums`: the output file's checksums before and after its last rewrite. A file that matches neither has been
      edited, and is never overwritten.
    """

    def __init__(self, path: Path, columns: Sequence[str], settings: dict[str, Any], images: ImageList) -> None:
        self.path, self._columns, self._images = path, columns, images
        self._is_parquet, self._work = path.suffix.lower() == ".parquet", path.with_name(f".{path.name}.rows")
        self._about_file = self._work / "about.json"
        if self._has_output() and not self._work.exists() and not migrations.old_files(path, self._work):
            raise self._not_ours()
        self._work.mkdir(parents=True, exist_ok=True)
        # All `--part` workers may start at once, and only the first may initialise the folder.
        with locked(self._work / "begin.lock", "", patience=math.inf):
            self._begin(settings)
        self._check_unedited()

    @contextmanager
    def opened(self, work_shard: WorkShard | None = None) -> Iterator[tuple[StoredRows, int]]:
        """Yield the stored predictions, and the number of distinct images in total or in the part `work_shard`."""
        with stored_rows(self._work, self._columns) as rows:
            folder = Path(self._about()["folder"])
            has_paths = not self._images.source.is_set and not self._images.source.pooled_by
            if not folder.is_dir() and has_paths and rows.has_relative_paths():
                raise UserError(f"{self.path} has paths relative to {folder}, which is gone. Give a new --out.")
            yield rows, rows.compare_with(self._listed(folder, work_shard), for_spreadsheets=not self._is_parquet)

    def locked(self, shared: bool) -> AbstractContextManager[None]:
        """Lock the stored predictions. Workers take a shared lock. Merging deletes chunks, so its lock is exclusive."""
        return locked(self._work / "rows.lock", f"Another `longtail predict` is writing {self.path}.", shared=shared)

    def chunk_writer(self) -> AbstractContextManager[WriteImage]:
        return chunk_writer(self._work, self._about()["joins"] + 1, for_spreadsheets=not self._is_parquet)

    def join(self, rows: StoredRows) -> None:
        """Merge the chunk files and replace the output file. The command can be resumed after a kill at any point."""
        rows.join()
        about, target = self._about(), self.path.resolve()
        with atomic_path(target) as new:
            with new.open("wb") as file:
                self._write(rows, file)
            about["checksums"] = [self._check_unedited(), file_sha256(new)]
            write_json(self._about_file, about)
            if target.exists():
                shutil.copymode(target, new)
        write_json(self._about_file, about | {"joins": about["joins"] + 1})

    def _write(self, rows: StoredRows, file: IO[bytes]) -> None:
        rows.write_output(file, self._is_parquet)

    def _begin(self, settings: dict[str, Any]) -> None:
        if self._about_file.exists():
            about = self._about()
            # If the user deleted a finished CSV output, restart from scratch. A deleted Parquet output is rebuilt from
            # the stored predictions instead.
            was_deleted = about["joins"] and not self._has_output() and not self._is_parquet
            if not was_deleted:
                self._check_settings(about["settings"], settings)
                return
        with self.locked(shared=False):
            delete_rows(self._work)
        about = {"version": migrations.VERSION, "settings": settings, "folder": str(Path.cwd())}
        about |= {"joins": 0, "checksums": []}
        if old_files := migrations.old_files(self.path, self._work):
            for file in old_files:
                self._check_settings(migrations.old_settings(file, settings), settings)
            about |= migrations.convert(old_files, self.path, self._work, self._columns, self._images)
        write_json(self._about_file, about)
        migrations.delete(old_files, keep=self.path)

    def _check_settings(self, stored: dict[str, Any], given: dict[str, Any]) -> None:
        for name in given | stored:
            if stored.get(name) != given.get(name):
                other = "top-k" if name == "top_k" else name.replace("_", " ")
                raise UserError(
                    f"{self.path} was begun with another {other}. "
                    f"Give a new file as --out, or delete it and the folder {self._work} to begin anew."
                )

    def _check_unedited(self) -> str | None:
        """Raise a UserError if the output file was edited or is not ours.

        Otherwise return its checksum, if it exists.
        """
        if not self._has_output():
            return None
        checksum, known = file_sha256(self.path), self._about()["checksums"]
        if checksum not in known:
            raise self._not_ours()
        return checksum

    def _listed(self, folder: Path, work_shard: WorkShard | None) -> Iterator[ListedImage]:
        is_elsewhere = folder != Path.cwd()
        for position, image in self._images.numbered(work_shard):
            # The output's paths are relative to `folder`, but we are in another directory, so make the path absolute.
            if is_elsewhere and image.version is None:
                image = image._replace(name=str(Path(image.name).absolute()))
            yield ListedImage(position, *identify(image), image)

    def _about(self) -> dict[str, Any]:
        return migrations.checked_about(read_json(self._about_file), self.path)

    def _has_output(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def _not_ours(self) -> UserError:
        return UserError(
            f"{self.path} has been edited, or is not one that `predict --out` began. Give a new file as --out."
        )
