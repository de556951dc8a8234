"""Models from the `transformers` library. They are used only for evaluation, never in training."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from mltgan.backbones.pretrained_weights import MINILM, PretrainedWeights
from mltgan.backbones.transformers_checkpoint import suppress_output
from mltgan.common.errors import import_extra
from mltgan.common.logging import create_progress_bar

BATCH_SIZE = 64
MAX_TOKENS = 128


def load_transformer(weights: PretrainedWeights) -> nn.Module:
    """Return the `transformers.AutoModel` of `weights`, in eval mode."""
    transformers = import_extra("transformers", "judges")
    directory = weights.get_directory()  # A download keeps its progress bar.
    with suppress_output(transformers):
        return transformers.AutoModel.from_pretrained(directory).eval()


@torch.no_grad()
def encode_sentences(captions: Sequence[str], device: torch.device) -> Tensor:
    """Return MiniLM's mean-pooled, L2-normalized embeddings [len(captions), 384], on the CPU."""
    model = load_transformer(MINILM).to(device)
    tokenizers = import_extra("tokenizers", "judges")
    tokenizer = tokenizers.Tokenizer.from_file(str(MINILM.get_directory() / "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding()

    # Sorting by length minimizes the padding in each batch.
    unique_captions = sorted(set(captions), key=lambda caption: (len(caption), caption))
    batch_starts = range(0, len(unique_captions), BATCH_SIZE)
    embeddings = []
    for start in create_progress_bar("Encoding captions", batch_starts, unit="batch"):
        encodings = tokenizer.encode_batch(unique_captions[start : start + BATCH_SIZE])
        token_ids = torch.tensor([encoding.ids for encoding in encodings], device=device)
        attention_mask = torch.tensor([encoding.attention_mask for encoding in encodings], device=device)
        hidden_states = model(token_ids, attention_mask).last_hidden_state
        token_sum = (hidden_states * attention_mask[..., None]).sum(1)
        embeddings.append(functional.normalize(token_sum, dim=1).cpu())

    index_by_caption = {caption: index for index, caption in enumerate(unique_captions)}
    return torch.cat(embeddings)[[index_by_caption[caption] for caption in captions]]
