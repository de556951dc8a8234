"""The guards of archive extraction."""

import io
import tarfile
import zipfile
from pathlib import Path

import pytest

from mltgan import UserError
from mltgan.data import archives


def assert_nothing_is_extracted(archive_name, expected_message):
    with pytest.raises(UserError, match=expected_message):
        archives.extract_archive(Path(archive_name), Path("extracted"))
    assert not Path("extracted").exists()


@pytest.mark.parametrize(
    ("member_name", "member_size", "expected_message"), [("../escaped", 0, "escaped"), ("zeros", 10**6, "limit")]
)
def test_zip_with_path_traversal_or_excessive_size_is_rejected(member_name, member_size, expected_message, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1000)
    with zipfile.ZipFile("archive.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("valid", "")
        archive.writestr(member_name, bytes(member_size))
    assert_nothing_is_extracted("archive.zip", expected_message)


def test_tar_with_a_symbolic_link_is_rejected():
    link = tarfile.TarInfo("link")
    link.type = tarfile.SYMTYPE
    link.linkname = ".."
    with tarfile.open("archive.tgz", "w:gz") as archive:
        archive.addfile(link, io.BytesIO())
    assert_nothing_is_extracted("archive.tgz", "link or device")
