"""Finding the vision-language tasks that a dataset's files annotate."""

from collections.abc import Iterable
from pathlib import Path

from mltgan.common.errors import UserError
from mltgan.config.task_specs import TASK_SPECS, VlTask
from mltgan.data.builder import DatasetBuilder
from mltgan.data.dataset import Dataset
from mltgan.data.file_index import FileIndex
from mltgan.data.formats import tabular
from mltgan.data.vl_formats import READERS_BY_TASK, read_annotations


def find_tasks_of_captioned_table(dataset: Dataset) -> list[VlTask]:
    """Return the tasks that a table of captions also annotates, with boxes or with labels that are a task's classes.

    That excludes `vqa`, for which any table of captions and class labels is valid.
    """
    if dataset.format_name != tabular.FORMAT_NAME:
        return []
    labels = {record.label.lower() for record in dataset.records if record.label}
    tasks = [spec.name for spec in TASK_SPECS.values() if spec.has_boxes or (labels and labels <= set(spec.classes))]
    return find_annotated_tasks(dataset.path, [task for task in tasks if task in READERS_BY_TASK])


def find_annotated_tasks(path: Path, tasks: Iterable[VlTask] = READERS_BY_TASK) -> list[VlTask]:
    """Return the `tasks` for which the dataset at `path` has a benchmark's files, or a table with a valid example."""
    index = FileIndex(path.parent, path.name) if path.is_file() else FileIndex(path)
    return [task for task in tasks if _has_annotations(index, task)]


def _has_annotations(index: FileIndex, task: VlTask) -> bool:
    if any(dataset_format.find_files(index) for dataset_format in READERS_BY_TASK[task].official_formats):
        return True
    builder = DatasetBuilder(index)
    try:
        read_annotations(builder, TASK_SPECS[task])
    except UserError:
        return False
    return any(record.examples for record in builder.build_records())
