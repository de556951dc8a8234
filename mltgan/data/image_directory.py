"""Reading any directory of images for scoring. Captions are optional."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched, chain
from pathlib import Path

from mltgan.common.errors import UserError
from mltgan.data.builder import DatasetBuilder
from mltgan.data.file_index import FileIndex
from mltgan.data.formats import METADATA_TABLE_FORMAT, SIDECAR_FORMAT
from mltgan.data.formats.base import read_first_matching_format
from mltgan.data.image_validation import THREAD_COUNT
from mltgan.data.records import Record

MAX_THREAD_COUNT = 4  # More threads only wait for the GIL.
FILES_PER_TASK = 64


def read_image_directory(directory: Path) -> list[Record]:
    """Return a record with a digest for every image under `directory`, sorted by name.

    Captions come from a metadata table or from sidecar text files. An image without any has an empty tuple.
    """
    if not directory.is_dir():
        raise UserError(f"Directory not found: {directory}")
    index = FileIndex(directory, read_all_annotations=False)  # Split lists and nested copies exclude no image.
    builder = DatasetBuilder(index)
    read_first_matching_format(builder, (METADATA_TABLE_FORMAT, SIDECAR_FORMAT))
    captions_by_name = {record.image.name: record.captions for record in builder.build_records()}
    if not index.image_files:
        raise UserError(f"{directory} is empty: it contains no images.")

    def read_record(name: str) -> Record:
        image_ref = index.get_image_ref(name)
        digest = hashlib.sha256(image_ref.read_bytes()).hexdigest()
        return Record(replace(image_ref, digest=digest), captions_by_name.get(name, ()))

    with ThreadPoolExecutor(min(THREAD_COUNT, MAX_THREAD_COUNT)) as executor:
        names_by_task = batched(index.image_files, FILES_PER_TASK, strict=False)
        return list(chain.from_iterable(executor.map(lambda names: list(map(read_record, names)), names_by_task)))
