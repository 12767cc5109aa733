"""How quickly, and in how little memory, `shard` refuses files that unpack past its limits.

Usage: python -m tests.benchmarks.limits SCRATCH_FOLDER
"""

import gzip
import os
import resource
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import openpyxl

MEMORY_CAP = 1 << 30
UNPACKED_MIB = 1100
MEBIBYTE = bytes(1 << 20)


def zeros_in_a_zip(path, member):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, archive.open(member, "w") as file:
        for _ in range(UNPACKED_MIB):
            file.write(MEBIBYTE)


def zeros_in_a_tar(path, kind):
    header = tarfile.TarInfo("a/0.png")
    header.size, header.type = UNPACKED_MIB << 20, kind
    path.write_bytes(gzip.compress(header.tobuf(tarfile.GNU_FORMAT)) + gzip.compress(MEBIBYTE) * UNPACKED_MIB)


def empty_files_in_a_tar(path):
    path.write_bytes(gzip.compress(tarfile.TarInfo("a/0.png").tobuf() * 2048) * UNPACKED_MIB)


def last_column_of_a_workbook(path):
    book = openpyxl.Workbook()
    for _ in range(10_000):
        book.active.append({"XFD": 1})
    book.save(path)


def one_value_in_parquet(path):
    import pyarrow
    from pyarrow import parquet

    table = pyarrow.table({"label": pyarrow.repeat(True, 10_000_000)})
    with parquet.ParquetWriter(path, table.schema) as writer:
        for _ in range(20):
            writer.write_table(table)


FILES = {
    "zeros.zip": lambda path: zeros_in_a_zip(path, "a/0.png"),
    "zeros.xlsx": lambda path: zeros_in_a_zip(path, "xl/sharedStrings.xml"),
    "zeros.tgz": lambda path: zeros_in_a_tar(path, tarfile.REGTYPE),
    "long-name.tgz": lambda path: zeros_in_a_tar(path, tarfile.GNUTYPE_LONGNAME),
    "empty-files.tgz": empty_files_in_a_tar,
    "sparse.xlsx": last_column_of_a_workbook,
    "rows.parquet": one_value_in_parquet,
}


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, make in FILES.items():
        if not (folder / name).exists():
            make(folder / name)
    for name in FILES:
        process = subprocess.Popen(
            [sys.executable, "-m", "longtail.launch.cli", "shard", name, "--out", "set"],
            cwd=folder,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP)),
        )
        message = process.stderr.read().strip().splitlines()[-1]
        _, _, usage = os.wait4(process.pid, 0)
        print(f"{name:16} {usage.ru_utime + usage.ru_stime:4.1f} s  {usage.ru_maxrss >> 10:4} MiB  {message[:110]}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
