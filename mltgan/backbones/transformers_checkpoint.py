"""A `transformers` model on the Hugging Face Hub, identified by its repository, revision and file checksums."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field
from safetensors.torch import load_file
from torch import nn

from mltgan.backbones.pretrained_weights import (
    HUB_PREFIX,
    WEIGHTS_DIRECTORY_VARIABLE,
    WEIGHTS_FILE,
    PretrainedWeights,
    hash_weights_file,
    read_state_dict,
)
from mltgan.backbones.state_dicts import StateDict
from mltgan.common.errors import UserError, describe_error, import_extra
from mltgan.common.files import hash_values
from mltgan.common.formatting import format_truncated_list
from mltgan.config.built_in_options import REPOSITORY_PATTERN, REVISION_PATTERN
from mltgan.config.fields import BaseConfig
from mltgan.runtime.memory import translate_oom_error
from mltgan.runtime.seeding import fork_seeded_rng

EXTRA_NAME = "transformers"
CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
SHARD_INDEX_FILE = "model.safetensors.index.json"
TORCH_WEIGHTS_FILE = "pytorch_model.bin"  # Older repositories have no other. It is read without executing code.

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class TransformersCheckpoint(BaseConfig):
    """The reference that a model file stores instead of the weights. Every file is verified before it is read.

    Attributes:
        revision: The commit. With `MLTGAN_WEIGHTS`, it is the requested revision, or None.
        sha256_by_file: The checksums of the config, the tokenizer and the weights.
    """

    repository: Annotated[str, Field(pattern=f"^{REPOSITORY_PATTERN}$")]
    revision: Annotated[str, Field(pattern=f"^{REVISION_PATTERN}$")] | None
    sha256_by_file: dict[FileName, str]

    @classmethod
    def resolve(cls, name: str, *companion_files: str) -> Self:
        """Download hf://OWNER/NAME[@REVISION] if necessary, and pin it as it is now, including `companion_files`."""
        repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
        file_names = (CONFIG_FILE, TOKENIZER_FILE, *companion_files)
        weights = PretrainedWeights(repository, revision or None, None, file_names)
        config_path = weights.get_file_path(CONFIG_FILE)
        if not os.environ.get(WEIGHTS_DIRECTORY_VARIABLE):
            # The Hub's cache names a snapshot's directory after its commit.
            weights = PretrainedWeights(repository, config_path.parent.name, None, file_names)
        checksums = {file: hash_weights_file(weights.get_file_path(file)) for file in file_names}
        checksums |= {file: hash_weights_file(weights.get_file_path(file)) for file in _find_weights_files(weights)}
        return cls(repository=repository, revision=weights.revision, sha256_by_file=checksums)

    @property
    def checksum(self) -> str:
        """The SHA-256 of the files' checksums."""
        return hash_values(sorted(self.sha256_by_file.items()))

    def get_verified_path(self, file_name: str) -> Path:
        """Return the local path of a file, downloading it if necessary. Raises `UserError` if it has changed."""
        companion_files = tuple(name for name in self.sha256_by_file if name != WEIGHTS_FILE)
        path = PretrainedWeights(self.repository, self.revision, None, companion_files).get_file_path(file_name)
        if hash_weights_file(path) != self.sha256_by_file[file_name]:
            raise UserError(
                f"{path} does not match the recorded SHA-256 of {self.repository} "
                f"(revision {self.revision or 'unknown'}). Replace it with the file that the model was trained with."
            )
        return path

    def verify_files(self) -> None:
        """Raise `UserError` if a file is unavailable or has changed."""
        for file_name in self.sha256_by_file:
            self.get_verified_path(file_name)

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Return the content of a JSON file."""
        with self.translate_errors():
            return dict(json.loads(self.get_verified_path(file_name).read_bytes()))

    def load_tokenizer(self) -> Any:
        """Return the `tokenizers.Tokenizer`, without truncation or padding."""
        tokenizers = import_extra("tokenizers", EXTRA_NAME)
        with self.translate_errors():
            tokenizer = tokenizers.Tokenizer.from_file(str(self.get_verified_path(TOKENIZER_FILE)))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def load_model(self, class_name: str, config_values: dict[str, Any], **model_options: Any) -> nn.Module:
        """Return a frozen float32 instance of a `transformers` class, on the CPU. The caller's RNG state is kept."""
        transformers = import_extra("transformers", EXTRA_NAME)
        # A config must not select code: an attention kernel from the Hub, or a quantizer.
        config_values = {key: value for key, value in config_values.items() if key != "quantization_config"}
        with self.translate_errors(), fork_seeded_rng(0), suppress_output(transformers):
            state_dict: StateDict = {}
            for file_name in self.sha256_by_file:
                if not file_name.endswith(".json"):
                    read_weights = read_state_dict if file_name == TORCH_WEIGHTS_FILE else load_file
                    state_dict |= read_weights(self.get_verified_path(file_name))
            model_class = getattr(transformers, class_name)
            model, loading_info = model_class.from_pretrained(
                None,
                config=model_class.config_class.from_dict(config_values),
                state_dict=state_dict,
                dtype=torch.float32,
                attn_implementation="eager",
                output_loading_info=True,
                **model_options,
            )
        if missing_keys := sorted(loading_info["missing_keys"]):
            raise UserError(f"{self.repository} lacks weights of {class_name}: {format_truncated_list(missing_keys)}.")
        return model.eval().requires_grad_(False)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise `UserError` if the block fails on the content of the model's files."""
        try:
            with translate_oom_error(f"Free some memory to load {self.repository}, or use a smaller model."):
                yield
        except UserError:
            raise
        except Exception as error:  # `tokenizers` raises the base class.
            raise UserError(f"Cannot load {self.repository} ({describe_error(error)}).") from error


def _find_weights_files(weights: PretrainedWeights) -> list[str]:
    """Return the names of the weights in the first format that the repository has."""
    errors = []
    for file_name in (WEIGHTS_FILE, SHARD_INDEX_FILE, TORCH_WEIGHTS_FILE):
        try:
            path = weights.get_file_path(file_name)
        except UserError as error:
            errors.append(error)
            continue
        if file_name != SHARD_INDEX_FILE:
            return [file_name]
        try:
            weight_map = json.loads(path.read_bytes())["weight_map"]
            return sorted({Path(shard).name for key, shard in weight_map.items() if not key.startswith("decoder.")})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is not an index of shards ({describe_error(error)}).") from error
    raise errors[0]


@contextmanager
def suppress_output(transformers: Any) -> Iterator[None]:
    """Hide the progress bar, and the list of unused weights, such as a T5's decoder."""
    library_logging = transformers.logging
    verbosity = library_logging.get_verbosity()
    had_progress_bar = library_logging.is_progress_bar_enabled()
    library_logging.set_verbosity_error()
    library_logging.disable_progress_bar()
    try:
        yield
    finally:
        library_logging.set_verbosity(verbosity)
        if had_progress_bar:
            library_logging.enable_progress_bar()
