"""The playground's request handlers. The field names of requests and the keys of responses are the public JSON API."""

import os
import shlex
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from PIL import Image
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field

from mltgan.common.errors import UserError
from mltgan.data.images import open_image
from mltgan.data.vocabulary import EMPTY_CAPTION
from mltgan.inference.interpolation import get_frame_weights
from mltgan.inference.sampling_options import CaptionBlend, SamplingOptions
from mltgan.inference.text_to_image import Model, load
from mltgan.serialization.model_paths import BUNDLED_MODEL_NAME, BUNDLED_MODEL_PATH
from mltgan.visualization.image_encoding import attach_png_metadata, to_data_url
from mltgan.visualization.outputs import Explanation

MAX_CAPTION_LENGTH = 1000
MAX_IMAGE_COUNT = 64
MAX_SEED = 2**53 - 1  # JavaScript's Number.MAX_SAFE_INTEGER.
MAX_UPLOAD_BYTES = 20 * 10**6
MAX_UPLOAD_PIXELS = 64 * 10**6
MAX_FILE_NAME_LENGTH = 255
COMMAND_CHECKSUM_LENGTH = 12
INTERPOLATION_STEPS = 15
FREQUENT_WORD_COUNT = 40
BUNDLED_MODEL_EXAMPLES = (
    "a small yellow bird with black wings",
    "a blue bird with a white belly and a short beak",
    "this bird is bright red with a black face",
    "a brown speckled bird with a long tail",
)

Caption = Annotated[str, Field(max_length=MAX_CAPTION_LENGTH)]
JsonResponse = dict[str, Any]


class ModelChangedError(UserError):
    """The request's `checksum` is not that of the loaded model."""


class GenerateRequest(BaseModel):
    """The JSON body of every API request. Each handler reads the fields that it needs."""

    model_config = ConfigDict(extra="forbid")

    caption: Caption = ""
    other_caption: Caption = ""  # The end of an interpolation.
    seed: Annotated[int, Field(ge=0, le=MAX_SEED)] = 0
    count: Annotated[int, Field(ge=1, le=MAX_IMAGE_COUNT)] = 16
    number: Annotated[int, Field(ge=0, lt=MAX_IMAGE_COUNT)] = 0  # The index of the image to explain or interpolate.
    truncation: Annotated[float, Field(ge=0, le=1)] = 1
    reference: Annotated[Base64Bytes, Field(max_length=MAX_UPLOAD_BYTES)] | None = None
    reference_name: Annotated[str, Field(max_length=MAX_FILE_NAME_LENGTH)] = "reference.png"  # For the commands.
    checksum: str | None = None  # If set, the request is refused unless the loaded model has this SHA-256.

    def open_reference(self) -> Image.Image | None:
        """Return the uploaded reference image with its metadata, or None if the request has none."""
        if not self.reference:
            return None
        try:
            image = open_image(self.reference, "")
            if image.width * image.height > MAX_UPLOAD_PIXELS:
                raise UserError(f"it exceeds the limit of {MAX_UPLOAD_PIXELS // 10**6} million pixels")
            image.load()
            return image
        except (UserError, OSError) as error:
            raise UserError(f"Cannot read the reference image: {error}.") from error


class Playground:
    """One loaded model, and a handler for each API route. It is not thread-safe.

    `model_path` need not exist yet: `describe_model` loads it once a run in progress has written it.
    """

    def __init__(self, model_path: Path, device: str | None) -> None:
        self.model_path = model_path
        self.device = device
        self.model: Model | None = None
        self._load_first_model()

    def describe_model(self, request: GenerateRequest) -> JsonResponse:
        """Return the model's properties, example captions and the limits of a request.

        Until the model file exists, the response has only `name`, and a `checksum` of None.
        """
        self._load_first_model()
        is_bundled = self.model_path == BUNDLED_MODEL_PATH
        name = "Bundled birds" if is_bundled else f"{self.model_path.absolute().parent.name}/{self.model_path.name}"
        if self.model is None:
            return {"name": name, "checksum": None}
        return {
            "name": name,
            "checksum": self.model.checksum,
            "size": self.model.size,
            "step": self.model.training["step"],
            "can_reload": not is_bundled,
            "takes_caption": not self.model.is_unconditional,
            "takes_reference": self.model.supports_reference,
            "examples": BUNDLED_MODEL_EXAMPLES if is_bundled else [],
            "common_words": self.model.encoder.vocabulary.words[:FREQUENT_WORD_COUNT],
            "limits": {"upload": MAX_UPLOAD_BYTES, "seed": MAX_SEED},
        }

    def reload_model(self, request: GenerateRequest) -> JsonResponse:
        """Reload the model file, which a run in progress keeps replacing. On failure, the loaded model is kept."""
        self._load_model()
        return self.describe_model(request)

    def generate_images(self, request: GenerateRequest) -> JsonResponse:
        """Return `request.count` images of `request.caption`, the command of each, and the state of each token."""
        model = self._get_model(request)
        tokens = _describe_tokens(model, request.caption)
        options = model.build_options(request.truncation, request.open_reference())
        image_indices = range(request.count)
        images = model.generate_batch([request.caption] * request.count, image_indices, request.seed, options)
        return {
            "words": tokens,
            "pictures": _encode_data_urls(images),
            "commands": [self._format_command(request, image_index) for image_index in image_indices],
            "model": self.describe_model(request),
        }

    def explain_image(self, request: GenerateRequest) -> JsonResponse:
        """Return the stages of the image at index `request.number`, and each memory's attention and gates."""
        explanation = self._get_model(request).explain(
            request.caption,
            request.seed,
            request.number,
            truncation=request.truncation,
            reference=request.open_reference(),
        )
        memory_indices = range(len(explanation.attention))
        return {
            "stages": [{"size": stage.width, "picture": to_data_url(stage)} for stage in explanation.stages],
            "memories": [_describe_memory(explanation, memory_index) for memory_index in memory_indices],
        }

    def interpolate_captions(self, request: GenerateRequest) -> JsonResponse:
        """Return the frames from `request.caption` to `request.other_caption`, the command of each, and their GIF."""
        model = self._get_model(request)
        options = model.build_options(request.truncation, request.open_reference())
        animation = model.interpolate(
            [request.caption, request.other_caption],
            request.seed,
            INTERPOLATION_STEPS,
            request.number,
            truncation=options.truncation,
            reference=options.reference,
        )
        # str gives the shortest decimal that converts back to the same float32.
        weights = [float(str(weight)) for weight in get_frame_weights(INTERPOLATION_STEPS).numpy()]
        (image_metadata,) = model.build_png_metadata([request.caption], [request.number], request.seed, options)
        blends = [CaptionBlend(request.other_caption, weight) for weight in weights]
        for frame, blend in zip(animation, blends, strict=True):
            attach_png_metadata(frame, image_metadata | SamplingOptions(blend=blend).to_metadata())
        return {
            "words": _describe_tokens(model, request.other_caption),
            "frames": _encode_data_urls(animation),
            "commands": [self._format_command(request, request.number, blend) for blend in blends],
            "animation": animation.to_data_url(),
        }

    def _load_first_model(self) -> None:
        if self.model is None and self.model_path.exists():
            self._load_model()

    def _load_model(self) -> None:
        model = load(self.model_path, self.device)
        # A warm-up batch, so that the first request does not pay for library initialization.
        model.generate_batch(model.encoder.vocabulary.words[:1] or [EMPTY_CAPTION], [0], seed=0)
        self.model = model

    def _get_model(self, request: GenerateRequest) -> Model:
        self._load_first_model()
        if self.model is None:
            raise UserError("The run has not written its first model yet. Retry in a moment.")
        if request.checksum not in (None, self.model.checksum):
            raise ModelChangedError("The server has loaded other weights since these images were generated.")
        return self.model

    def _format_command(self, request: GenerateRequest, image_index: int, blend: CaptionBlend | None = None) -> str:
        """Return the shell command that generates the image at `image_index` again."""
        model = self._get_model(request)
        options: dict[str, object] = {"--seed": request.seed, "--index": image_index}
        if request.truncation != 1:
            options["--truncation"] = request.truncation
        if request.reference:
            options["--reference"] = request.reference_name
        if blend:
            options |= {"--blend": blend.caption, "--blend-weight": blend.weight}
        options |= {
            "--model": BUNDLED_MODEL_NAME if self.model_path == BUNDLED_MODEL_PATH else self.model_path.absolute(),
            "--checksum": model.checksum[:COMMAND_CHECKSUM_LENGTH],
            "--device": model.device_context.device,
            "--precision": model.device_context.precision,
        }
        # A leading space keeps a caption such as "-red" from being parsed as an option, and changes no token.
        caption = f" {request.caption}" if request.caption.startswith("-") else request.caption
        arguments = ["mltgan", "sample", caption] if caption else ["mltgan", "sample"]
        arguments += [str(part) for option in options.items() for part in option]
        return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def _encode_data_urls(images: Iterable[Image.Image]) -> list[str]:
    with ThreadPoolExecutor(os.process_cpu_count()) as executor:  # Pillow releases the GIL while it compresses.
        return list(executor.map(to_data_url, images))


def _describe_tokens(model: Model, caption: str) -> list[JsonResponse]:
    return [{"text": token.text, "state": token.state} for token in model.tokenizer.classify_tokens(caption)]


def _describe_memory(explanation: Explanation, memory_index: int) -> list[JsonResponse]:
    attention = explanation.attention[memory_index]
    gates = explanation.gates[memory_index]
    return [
        {
            "word": word,
            "attention": float(attention[word_index].mean()),
            "gate": float(gates[word_index]),
            "picture": to_data_url(explanation.render_word_attention(memory_index, word_index)),
        }
        for word_index, word in enumerate(explanation.words)
    ]
