"""Plain tables of questions, statements or phrases, with one example per row."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import regex

from mltgan.config.task_specs import TaskSpec
from mltgan.data.builder import DatasetBuilder
from mltgan.data.file_index import FileIndex
from mltgan.data.formats.base import find_json_files_containing
from mltgan.data.formats.columns import IMAGE_COLUMNS, TableSchema, normalize_column_name
from mltgan.data.formats.tabular import TableRow, find_any_tables, find_metadata_tables, is_json_table, read_rows
from mltgan.data.records import BoundingBox, Example, Split
from mltgan.data.table_rows import get_cell_texts
from mltgan.data.vl_formats.grounding import to_bounding_box, to_candidate_boxes
from mltgan.data.vl_formats.vqa import get_published_split
from mltgan.data.vocabulary import normalize_whitespace

MAX_CHOICES = 1000


@dataclass(frozen=True)
class ExampleTableSchema(TableSchema):
    """The columns of one task's table, with the spellings of its labels.

    Attributes:
        label_aliases: Maps other spellings of a label to its name in `TaskSpec.classes`.
        no_consensus_label: The label of a row on which the annotators did not agree. Such a row is skipped.
        albef_file_pattern: Matches the stems of ALBEF's lists for the task. Its download has every task's lists.
    """

    label_aliases: Mapping[str, str] = field(default_factory=dict)
    no_consensus_label: str | None = None
    albef_file_pattern: str | None = None


# Frozen: the tuples hold the names of users' columns.
_QUESTION_COLUMNS = {"answer": ("answer", "answers", "label"), "identifier": ("questionid",)}
_LABEL_COLUMNS = {"answer": ("goldlabel", "label", "answer")}
_COORDINATE_COLUMNS = {"x": ("x", "left"), "y": ("y", "top"), "width": ("width", "w"), "height": ("height", "h")}

VQA_SCHEMA = ExampleTableSchema(
    "file_name, question and answer",
    ("question", "text"),
    _QUESTION_COLUMNS,
    albef_file_pattern="vqa_(train|val|test)|vg_qa",
)
MULTIPLE_CHOICE_SCHEMA = ExampleTableSchema(
    "file_name, question, answer, choice_1, choice_2 and so on",
    ("question", "text"),
    _QUESTION_COLUMNS | {"choices": ("choice", "choices", "option", "options", "multiplechoices")},
)
ENTAILMENT_SCHEMA = ExampleTableSchema(
    "file_name, text and label",
    ("hypothesis", "sentence2", "text", "sentence"),
    _LABEL_COLUMNS,
    no_consensus_label="-",  # As in SNLI.
    albef_file_pattern="ve_(train|dev|test)",
)
NLVR_SCHEMA = ExampleTableSchema(
    "file_name, text, label and, for pairs, second_file_name",
    ("text", "sentence", "statement"),
    _LABEL_COLUMNS | {"second_image": ("secondfilename", "secondimage", "right", "rightimage", "filename2", "image2")},
    image_columns=(*IMAGE_COLUMNS, "left", "leftimage", "firstfilename", "firstimage", "filename1", "image1"),
    label_aliases={"no": "false", "0": "false", "yes": "true", "1": "true"},
    albef_file_pattern="nlvr_(train|dev|test)",
)
GROUNDING_SCHEMA = ExampleTableSchema(
    "file_name, text, x, y, width and height",
    ("phrase", "text", "expression", "sentence", "label"),
    _COORDINATE_COLUMNS | {"box": ("box", "bbox")},
)


class _ParsedExample(NamedTuple):
    example: Example
    source: str
    line: int
    split: Split | None


def find_example_tables(index: FileIndex, schema: ExampleTableSchema) -> list[str]:
    """Return the tables. A .txt file, which is how Excel saves Unicode text, counts if it is the only candidate."""
    files = find_metadata_tables(index)
    if not files and schema.albef_file_pattern and index.read_all_annotations:
        files = index.match_files(rf"(.*/)?({schema.albef_file_pattern})\.json")
    files = files or find_any_tables(index)
    files = files or [name for name in find_json_files_containing(index) if is_json_table(index, name, schema)]
    if not files and len(index.candidate_files) == 1:
        return index.match_files(r".*\.txt")
    return files


def read_example_tables(
    builder: DatasetBuilder, files: list[str], schema: ExampleTableSchema, task_spec: TaskSpec
) -> None:
    """Add one example per row. An invalid row adds a problem instead."""
    parser = _RowParser(builder, schema, task_spec)
    read_rows(builder, files, schema, parser.add_row)

    # A phrase's candidates are the boxes of all rows of its image.
    boxes_by_image: dict[str, list[BoundingBox]] = defaultdict(list)
    for parsed in parser.parsed_examples:
        boxes_by_image[parsed.example.images[0].name] += parsed.example.targets
    candidates_by_image = {name: to_candidate_boxes(boxes) for name, boxes in boxes_by_image.items()}
    if task_spec.has_boxes and candidates_by_image:
        _validate_candidate_boxes(builder, files[0], list(candidates_by_image.values()))

    is_albef_vqa = {"vqa_val.json", "vqa_test.json"} <= {posixpath.basename(name).lower() for name in files}
    for example, source, line, split in parser.parsed_examples:
        candidates = candidates_by_image[example.images[0].name]
        published_split = get_published_split(split, has_test_questions=is_albef_vqa)
        builder.add_example(replace(example, candidates=candidates), source, line, published_split)


def _validate_candidate_boxes(
    builder: DatasetBuilder, source: str, candidate_sets: list[tuple[BoundingBox, ...]]
) -> None:
    max_coordinate = max(max(box) for candidates in candidate_sets for box in candidates)
    if max_coordinate <= 1:
        builder.add_problem("error", source, "has normalized box coordinates, from 0 to 1; specify them in pixels")
    elif all(len(candidates) == 1 for candidates in candidate_sets):
        message = "has one box per image, so a phrase has only one candidate; add rows for the other objects"
        builder.add_problem("error", source, message)


class _RowParser:
    """Converts rows to examples, which it collects in `parsed_examples`."""

    def __init__(self, builder: DatasetBuilder, schema: ExampleTableSchema, task_spec: TaskSpec) -> None:
        self.builder = builder
        self.schema = schema
        self.task_spec = task_spec
        self.parsed_examples: list[_ParsedExample] = []
        self._validated_sources: set[str] = set()

    def add_row(self, row: TableRow) -> None:
        if row.source not in self._validated_sources:
            self._validated_sources.add(row.source)
            self._validate_columns(row)
        example = self._parse_example(row)
        if example:
            self.builder.mark_row_used()
            self.parsed_examples.append(_ParsedExample(example, row.source, row.line, row.split))

    def _validate_columns(self, row: TableRow) -> None:
        """Raise one error for a header that lacks an annotation column, instead of one problem per row."""
        roles = {role for role, names in row.columns.annotations.items() if names}
        if self.task_spec.has_boxes:
            is_complete = "box" in roles or roles.issuperset(_COORDINATE_COLUMNS)
        else:
            is_missing_answers = "answer" not in roles and row.split != "test"
            is_missing_choices = "choices" not in roles and self.task_spec.has_choices
            is_complete = not (is_missing_answers or is_missing_choices)
        if not is_complete:
            raise self.schema.build_mismatch_error(row.cells)

    def _parse_example(self, row: TableRow) -> Example | None:
        """Return the row's example, or None if it is skipped. Raises `ValueError` for an invalid cell."""
        text = " ".join(get_cell_texts(row.cells, row.columns.texts, parse_lists=False))
        if self.task_spec.has_boxes:
            return Example(text, (row.image,), targets=(_parse_box(row),))

        parse_lists = self.builder.index.read_all_annotations
        answers = tuple(value.lower() for value in _get_annotation_values(row, "answer", parse_lists))
        choices = tuple(value.lower() for value in _get_annotation_values(row, "choices", parse_lists))
        if choices:
            answers = tuple(answer if answer in choices else _get_lettered_choice(row, answer) for answer in answers)
        if answers == (self.schema.no_consensus_label,):
            self.builder.add_problem("note", row.source, "has no consensus label and is skipped", row.line)
            return None
        answers = tuple(self.schema.label_aliases.get(answer, answer) for answer in answers)
        self._validate_answers(answers, row.split)
        self._validate_choices(choices, answers)

        images = [row.image]
        second_paths = _get_annotation_values(row, "second_image") or _get_further_image_paths(row)
        if second_paths:
            second_image = self.builder.resolve_image_path(second_paths[0], row.source, row.line)
            if second_image is None:
                return None
            images.append(second_image)
        elif row.columns.annotations.get("second_image"):
            message = "has no second image, so it is read as a single-image example"
            self.builder.add_problem("note", row.source, message, row.line)

        # Sorted, because a tie goes to the first choice, and a table may always list the correct one first.
        return Example(text, tuple(images), answers, tuple(sorted(choices)), identifier=_get_identifier(row))

    def _validate_answers(self, answers: tuple[str, ...], split: Split | None) -> None:
        classes = self.task_spec.classes
        if not answers and split != "test":
            raise ValueError(f"has no {'label' if classes else 'answer'}; the columns are {self.schema.description}")
        for answer in answers:
            if classes and answer not in classes:
                raise ValueError(f"the label {answer[:20]!r} is not {' or '.join(classes)}")

    def _validate_choices(self, choices: tuple[str, ...], answers: tuple[str, ...]) -> None:
        if self.task_spec.has_choices and not 2 <= len(choices) <= MAX_CHOICES:
            raise ValueError(f"needs 2 to {MAX_CHOICES:,} choices, in the columns choice_1, choice_2 and so on")
        if choices and answers and set(answers).isdisjoint(choices):
            raise ValueError(f"the answer {answers[0][:40]!r} is not among the choices; use a choice's text or letter")


def _get_annotation_values(row: TableRow, role: str, parse_lists: bool = False) -> list[str]:
    """Return the non-empty values in the columns of `role`."""
    texts = get_cell_texts(row.cells, row.columns.annotations.get(role, []), parse_lists, allow_numbers=True)
    return list(filter(None, map(normalize_whitespace, texts)))


def _get_lettered_choice(row: TableRow, answer: str) -> str:
    """Return the cell of `Choice B` for the answer `b` or `(b)`. Any other answer is returned as it is."""
    letter = answer.strip("().")
    for name in row.columns.annotations["choices"]:
        if letter.isalpha() and normalize_column_name(name) in (f"choice{letter}", f"option{letter}"):
            return normalize_whitespace(" ".join(get_cell_texts(row.cells, [name]))).lower() or answer
    return answer


def _get_further_image_paths(row: TableRow) -> list[str]:
    """Return the paths after the first in an image cell that lists a pair."""
    cell = row.cells[row.columns.image]
    if not isinstance(cell, list):
        return []
    if len(cell) > 2:
        raise ValueError(f"lists {len(cell)} images, and an example has one or two")
    return [str(path) for path in cell[1:]]


def _get_identifier(row: TableRow) -> int | str | None:
    """Return the question id. Digits in a CSV cell become a number, which VQA's evaluation server requires."""
    names = row.columns.annotations.get("identifier")
    identifier = row.cells.get(names[0]) if names else None
    if isinstance(identifier, str) and regex.fullmatch(r"(0|[1-9][0-9]{0,17})(\.0)?", identifier.strip()):
        return int(identifier.strip().removesuffix(".0"))
    return identifier


def _parse_box(row: TableRow) -> BoundingBox:
    """Parse a `box` column or four coordinate columns. The latter may use a decimal comma."""
    values = regex.findall(r"[^\s,;()\[\]]+", " ".join(_get_annotation_values(row, "box")))
    if not values:
        values = [" ".join(_get_annotation_values(row, role)) for role in _COORDINATE_COLUMNS]
    for separator in ".,":
        separated_values = [value for value in values if separator in value]
        if separated_values and all(regex.fullmatch(r"[1-9][.,]\d{3}", value) for value in separated_values):
            raise ValueError(
                f"{separated_values[0]} is ambiguous: {separator!r} could be a thousands or a decimal separator; "
                "remove it, or round the value"
            )
    try:
        return to_bounding_box(value.replace(",", ".") for value in values)
    except ValueError:
        raise ValueError("needs a box: the four numbers x, y, width and height, in pixels") from None
