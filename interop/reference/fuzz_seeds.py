"""Writes a small data file in each binary format, as seeds for `cargo xtask fuzz files`.

python -m reference.fuzz_seeds CORPUS
"""

import bz2
import io
import lzma
import sys
import tarfile
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet

TEXT = b"the tide\nboats wait\n"


def main() -> None:
    table = pyarrow.table({"text": ["the tide"], "tools": [[{"name": "tide", "limit": 1.5}]]})
    files = {name: io.BytesIO() for name in ("arrow", "parquet", "zip", "tar")}
    with pyarrow.ipc.new_stream(files["arrow"], table.schema) as stream:
        stream.write_table(table)
    pyarrow.parquet.write_table(table, files["parquet"], compression="none", store_schema=False)
    with zipfile.ZipFile(files["zip"], "w") as archive:
        archive.writestr("rows.txt", TEXT)
    with tarfile.open(fileobj=files["tar"], mode="w", format=tarfile.USTAR_FORMAT) as tar:
        member = tarfile.TarInfo("0001.txt")
        member.size = len(TEXT)
        tar.addfile(member, io.BytesIO(TEXT))
    seeds = {name: file.getvalue() for name, file in files.items()}
    seeds |= {"txt.xz": lzma.compress(TEXT), "txt.bz2": bz2.compress(TEXT)}
    seeds["txt.lz4"] = pyarrow.compress(TEXT, "lz4", asbytes=True)
    for name, content in seeds.items():
        (Path(sys.argv[1]) / f"seed-{name}").write_bytes(f"rows.{name}\n".encode() + content)


if __name__ == "__main__":
    main()
