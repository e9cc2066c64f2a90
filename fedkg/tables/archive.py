"""The one table in a zip archive, unpacked as it is read."""

import zipfile
from typing import IO

from fedkg.errors import InputError
from fedkg.tables.names import shown


def unzipped(file: IO[bytes]) -> IO[bytes]:
    """The archive's only file; or, from its start, `file` itself if it is a workbook or no archive."""
    zipped = file.read(4) == b"PK\x03\x04" and zipfile.is_zipfile(file)
    if zipped and not {"[Content_Types].xml", "mimetype"} & set(
        (archive := zipfile.ZipFile(file)).namelist()
    ):
        # macOS adds hidden files of its own.
        names = [name for name in archive.namelist() if name.rpartition("/")[2][:1] not in ("", ".")]
        if len(names) != 1:
            some = ", ".join(map(shown, names[:5]))
            raise InputError(f"a zip archive of {len(names):,} files ({some}); unzip the one with the table")
        try:
            return archive.open(names[0])
        except RuntimeError:
            raise InputError("a zip archive with a password or an unusual compression; unzip it") from None
    file.seek(0)
    return file
