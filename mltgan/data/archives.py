"""Safe extraction of downloaded archives: regular files only, inside the output directory, within size limits.

`extractall` is not used, because it has no size limit and does not write atomically or resume.
"""

import posixpath
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from mltgan.common.errors import UserError
from mltgan.common.files import open_atomic
from mltgan.common.logging import create_progress_bar
from mltgan.data.file_index import escapes_root, is_ignored_file

MAX_MEMBER_COUNT = 1_000_000
MAX_EXTRACTED_BYTES = 100 * 10**9
MAX_COMPRESSION_RATIO = 100  # Applies only to archives that extract to more than ALWAYS_ALLOWED_BYTES.
ALWAYS_ALLOWED_BYTES = 10**8


class _Member(NamedTuple):
    """A regular file in a zip or tar archive."""

    name: str
    size: int
    open: Callable[[], IO[bytes] | None]


def _iter_members(path: Path) -> Iterator[_Member]:
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as zip_archive:
            for zip_info in zip_archive.infolist():
                if not zip_info.is_dir():
                    yield _Member(zip_info.filename, zip_info.file_size, partial(zip_archive.open, zip_info))
        return
    with tarfile.open(path, "r|*") as tar_archive:
        for tar_info in tar_archive:
            if tar_info.isfile():
                yield _Member(tar_info.name, tar_info.size, partial(tar_archive.extractfile, tar_info))
            elif not tar_info.isdir():
                raise UserError(f"{path} contains the link or device {tar_info.name!r}, so it is not extracted.")


def extract_archive(path: Path, output_directory: Path, strip_prefix: str = "") -> None:
    """Validate the whole archive, then extract it with `strip_prefix` removed from each member's name.

    Existing files are not overwritten, so an interrupted call can be repeated.
    """
    try:
        _validate_archive(path)
        for member in create_progress_bar(f"Extracting {path.name}", _iter_members(path), unit="file"):
            name = posixpath.normpath(member.name.replace("\\", "/")).removeprefix(strip_prefix)
            output_path = output_directory / name
            if any(map(is_ignored_file, name.split("/"))) or output_path.exists():
                continue
            source_file = member.open()
            if source_file is None:
                continue
            with source_file, open_atomic(output_path, durable=False) as output_file:
                shutil.copyfileobj(source_file, output_file)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise UserError(f"{path} is corrupt or truncated ({error}). Delete it and fetch it again.") from error


def _validate_archive(path: Path) -> None:
    ratio_limit_bytes = max(ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size)
    max_bytes = min(MAX_EXTRACTED_BYTES, ratio_limit_bytes)
    total_bytes = 0
    for member_count, member in enumerate(_iter_members(path), 1):
        total_bytes += member.size
        if escapes_root(member.name):
            raise UserError(f"{path} contains {member.name!r}, a path outside the archive, so it is not extracted.")
        if member_count > MAX_MEMBER_COUNT or total_bytes > max_bytes:
            raise UserError(
                f"{path} extracts to more than the limit of {MAX_MEMBER_COUNT:,} files or {max_bytes:,} bytes."
            )
