"""Uploads a model file and its card to a Hugging Face repository."""

import logging
from pathlib import Path

import huggingface_hub  # It imports its submodules on first use.

from mltgan.backbones.pretrained_weights import HUB_PREFIX, WEIGHTS_FILE
from mltgan.common.errors import UserError, describe_error
from mltgan.common.paths import OUTPUT_MARKER
from mltgan.serialization.model_paths import HUB_ID_PATTERN

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"
ALTERNATE_CARD_FILE = "mltgan-card.md"  # Used beside a README.md that mltgan did not write.


def parse_repository_id(name: str) -> str:
    """Return OWNER/NAME without any `hf://`, or raise `UserError`."""
    repository = name.removeprefix(HUB_PREFIX)
    if "@" in repository or not HUB_ID_PATTERN.fullmatch(repository):
        raise UserError(f"The repository must be OWNER/NAME, got {name!r}.")
    return repository


def upload_model(repository: str, weights: bytes, card: str, private: bool) -> str:
    """Create `repository` if necessary, commit both files at once, and return its URL.

    An existing repository keeps its visibility, so `UserError` is raised if that is not the one requested.
    """
    api = huggingface_hub.HfApi()
    try:
        url = api.create_repo(repository, private=private, exist_ok=True)
        info = api.model_info(repository)
        if info.private != private:
            visibility, hint = ("private", "remove --public") if info.private else ("public", "pass --public")
            raise UserError(
                f"{repository} exists and is {visibility}. To upload to it, {hint} (private={not private})."
            )
        card_file = CARD_FILE
        has_card = any(file.rfilename == CARD_FILE for file in info.siblings or [])
        if has_card and OUTPUT_MARKER.encode() not in Path(api.hf_hub_download(repository, CARD_FILE)).read_bytes():
            logger.info(f"mltgan did not write the repository's {CARD_FILE}, so the card is {ALTERNATE_CARD_FILE}.")
            card_file = ALTERNATE_CARD_FILE
        content_by_name = {WEIGHTS_FILE: weights, card_file: card.encode()}
        operations = [huggingface_hub.CommitOperationAdd(name, content) for name, content in content_by_name.items()]
        api.create_commit(repository, operations, commit_message="Upload a model with mltgan")
    except UserError:
        raise
    except Exception as error:  # The Hub client raises its HTTP library's errors as well as its own.
        raise UserError(
            f"Cannot upload to {repository} ({describe_error(error)}). Check the network, and log in with a write "
            "token: `hf auth login`, or the variable HF_TOKEN."
        ) from error
    return str(url)
