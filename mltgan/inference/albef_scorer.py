"""Image-text similarity from a trained ALBEF, for best-of-N sampling and the text match metric."""

from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.common.errors import UserError
from mltgan.common.files import PathLike, hash_file
from mltgan.serialization.model_paths import resolve_vl_model_path
from mltgan.serialization.vl_files import load_vl_model
from mltgan.vl.albef.grounding import AlbefForItcGrounding
from mltgan.vl.albef.retrieval import AlbefForRetrieval

CAPTION_BATCH_SIZE = 128


class AlbefScorer(nn.Module):
    """The frozen ITC encoders of an ALBEF run or model file. The dot product of two embeddings is their similarity.

    Attributes:
        path: The model file.
        checksum: The SHA-256 of that file.
        image_size: The resolution to which images are resized.
        model: The loaded model.
    """

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self.path = resolve_vl_model_path(path)
        model = load_vl_model(self.path)
        # `AlbefForItcGrounding` trains the embeddings of patches, and not that of the whole image.
        if (
            not isinstance(model, AlbefForRetrieval)
            or isinstance(model, AlbefForItcGrounding)
            or model.config.text_only
        ):
            raise UserError(
                f"{path} cannot score image-text similarity. "
                "Pass an ALBEF run of pretrain or retrieval, trained with vl.text_only=false."
            )
        self.model = model.requires_grad_(False)
        self.checksum = hash_file(self.path)
        self.image_size = model.config.image_size

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` [batch, 3, height, width] in [-1, 1] to embeddings [batch, channel] with unit L2 norm."""
        images = functional.interpolate(images, self.image_size, mode="bicubic", antialias=True)
        return self.model.compute_image_embeddings(self.model.vision(images).pooled)

    def encode_captions(self, captions: Sequence[str]) -> Tensor:
        """Return embeddings [caption, channel] with unit L2 norm."""
        embeddings = []
        for caption_batch in batched(captions, CAPTION_BATCH_SIZE, strict=False):
            text = self.model.encode_text(self.model.tokenizer.encode_texts(caption_batch))
            embeddings.append(self.model.compute_text_embeddings(text))
        return torch.cat(embeddings)
