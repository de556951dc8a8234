"""The heatmap of a model whose prediction comes from ITC: each patch's similarity to the text."""

from torch import Tensor

from mltgan.vl.albef.model import AlbefModel
from mltgan.vl.albef.retrieval import compute_itc_logits
from mltgan.vl.batching import DeviceBatch


def compute_itc_heatmap(model: AlbefModel, batch: DeviceBatch) -> Tensor:
    """Return [batch, image, row, column]: the softmax of the ITC logits of each image's patches with the text."""
    text = model.encode_text(model.tokenizer.encode_texts(batch.texts, model.max_prediction_tokens))
    patch_embeddings = model.compute_image_embeddings(model.encode_images(batch)[:, 1:])
    image_indices = batch.image_indices[: model.config.task_spec.image_count].T
    logits = compute_itc_logits(model.compute_text_embeddings(text)[:, None, None], patch_embeddings[image_indices])
    return logits[:, :, 0].softmax(2).unflatten(2, (model.vision.output_grid_size, -1))
