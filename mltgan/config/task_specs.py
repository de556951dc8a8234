"""The registry of vision-language tasks. `--help` imports it, so it must not import pydantic or torch."""

from dataclasses import dataclass
from typing import Literal

VlModelName = Literal["albef", "mcb"]
VlTask = Literal["pretrain", "retrieval", "vqa", "multiple-choice", "entailment", "assignment", "nlvr", "grounding"]
TaskHead = Literal["retrieval", "vqa", "classification", "grounding"]

VL_MODEL_NAMES: tuple[VlModelName, ...] = ("albef", "mcb")


@dataclass(frozen=True)
class TaskSpec:
    """The properties of one task. Other modules read these fields and never compare task names.

    Attributes:
        name: The value of `--task`.
        head: What the model outputs: an image-text match, an answer, a class or a box.
        models: The models that implement the task.
        uses_captions: The task trains on any caption dataset and needs no other annotation.
        classes: The class names in logit order, for the `classification` head.
        mismatch_class: The class whose texts are not about their image, if any.
        image_count: The largest number of images per example.
        has_choices: Each example lists its own candidate answers.
        uses_mlm: Training adds masked language modeling and clamps the contrastive temperature.
        samples_distractors: Examples are built by pairing each caption with other images.
    """

    name: VlTask
    head: TaskHead
    models: tuple[VlModelName, ...] = ("albef",)
    uses_captions: bool = False
    classes: tuple[str, ...] = ()
    mismatch_class: str | None = None
    image_count: int = 1
    has_choices: bool = False
    uses_mlm: bool = False
    samples_distractors: bool = False

    @property
    def is_retrieval(self) -> bool:
        """Whether the task is evaluated by ranking, with recall at k."""
        return self.head == "retrieval"

    @property
    def has_boxes(self) -> bool:
        """Whether the model chooses among bounding boxes."""
        return self.head == "grounding"

    @property
    def has_answer_vocabulary(self) -> bool:
        """Whether the model chooses among the most frequent training answers."""
        return self.head == "vqa" and not self.has_choices


TASK_SPECS: dict[str, TaskSpec] = {
    spec.name: spec
    for spec in (
        TaskSpec("pretrain", "retrieval", uses_captions=True, uses_mlm=True),
        TaskSpec("retrieval", "retrieval", uses_captions=True),
        TaskSpec("vqa", "vqa", models=VL_MODEL_NAMES),
        TaskSpec("multiple-choice", "vqa", models=VL_MODEL_NAMES, has_choices=True),
        TaskSpec(
            "entailment",
            "classification",
            models=VL_MODEL_NAMES,
            classes=("contradiction", "neutral", "entailment"),
            mismatch_class="contradiction",
        ),
        TaskSpec(
            "assignment",
            "classification",
            uses_captions=True,
            classes=("first", "second", "neither"),
            image_count=2,
            samples_distractors=True,
        ),
        TaskSpec("nlvr", "classification", classes=("false", "true"), image_count=2),
        TaskSpec("grounding", "grounding", models=VL_MODEL_NAMES),
    )
}
