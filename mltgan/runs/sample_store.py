"""A samples directory. Its manifest records what was requested, so that an interrupted command can resume."""

import json
import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from mltgan.common.errors import UserError
from mltgan.common.files import PathLike, hash_values, open_atomic, remove_temporary_files, write_bytes
from mltgan.common.formatting import format_count, format_truncated_list
from mltgan.common.locks import LOCK_FILE_NAME, lock_directory
from mltgan.common.logging import create_progress_bar
from mltgan.common.paths import expand_path
from mltgan.data.file_index import is_ignored_file
from mltgan.data.vocabulary import tokenize
from mltgan.inference.batches import GeneratedBatch, get_sample_caption, iter_cpu_batches
from mltgan.inference.pipeline import IMAGE_INDEX_KEY, SIMILARITY_KEY
from mltgan.inference.sampling_options import SamplingOptions
from mltgan.inference.text_to_image import Model
from mltgan.runs.sample_manifest import SampleManifest, load_manifest, save_manifest
from mltgan.runtime import distributed
from mltgan.runtime.workers import IMAGES_PER_TASK, create_image_executor
from mltgan.serialization.model_paths import find_owning_run
from mltgan.training.run_directory import OUTPUT_DIRECTORY, RunDirectory
from mltgan.visualization.image_encoding import ImageArray

logger = logging.getLogger(__name__)

# Public: docs/sampling.md lists these names.
PREVIEW_DIRECTORY_NAME = "views"
PREVIEW_FILE_PATTERNS = ("sheet.png", "stages-??????.png", "attention-??????.png", "captions.gif", "seeds.gif")
# The comment that identifies a GIF preview. Existing files contain it: do not reword it.
ANIMATION_COMMENT = b"Written by mltgan sample"

MAX_PENDING_BATCHES = 2


def get_sample_file_name(image_index: int) -> str:
    """Return the name of the sample at `image_index`, such as `000007.png`."""
    return f"{image_index:06}.png"


def find_model_run(model_path: Path) -> RunDirectory | None:
    """Return the GAN run that trained the file at `model_path`, or None if there is no such run."""
    run = find_owning_run(model_path)
    if run is None:
        return None
    try:
        run.load_gan_config()
    except UserError:  # Another program's config.yaml, or none.
        return None
    return run


def resolve_output_directory(
    requested_path: PathLike | None, run: RunDirectory | None, manifest: SampleManifest, first_caption: str
) -> tuple[Path, bool]:
    """Return the directory for the samples of `manifest`, and whether other samples there may be overwritten.

    `run` is the model's run, if it has one. Only its samples/ is overwritten, which is reserved for the latest model's
    test samples with default options.
    """
    is_test_sample = manifest.dataset is not None and manifest.split == "test"
    has_default_options = not manifest.steering and manifest.first_index == 0
    is_latest_model = run is not None and Path(manifest.model) == run.model_path.absolute()
    belongs_in_run_samples = is_test_sample and has_default_options and is_latest_model
    if requested_path:
        path = expand_path(requested_path)
    elif run and belongs_in_run_samples:
        path = run.samples_directory
    else:
        path = _get_content_addressed_path(run, manifest, first_caption)
    is_run_samples = run is not None and path.resolve() == run.samples_directory.resolve()
    if is_run_samples and not belongs_in_run_samples:
        raise UserError(
            f"{path} is reserved for the latest model's test samples with default options. Pass another --out."
        )
    return path, is_run_samples


def _get_content_addressed_path(run: RunDirectory | None, manifest: SampleManifest, first_caption: str) -> Path:
    """Return a directory path that is derived from its content, so that it is neither overwritten nor regenerated."""
    if manifest.dataset:
        prefix: str = manifest.split
    else:
        slug = "-".join(tokenize(first_caption)[:6])
        prefix = slug.encode("ascii", "ignore").decode()[:40]
    content_hash = hash_values(*manifest.get_identity(), manifest.count)[:8]
    parent_directory = run.prompts_directory if run else OUTPUT_DIRECTORY / "prompts"
    return parent_directory / f"{prefix}-{content_hash}".lstrip("-")


def _read_image_metadata(path: Path) -> dict[Any, Any]:
    """Return the metadata in the header of a PNG or GIF file, or an empty dict for any other path."""
    if not path.is_file():
        return {}
    try:
        with Image.open(path, formats=["PNG", "GIF"]) as image:
            return image.info
    except OSError, ValueError, Image.DecompressionBombError:
        return {}


def _is_empty_file(path: Path) -> bool:
    """An empty file holds nothing to lose. Images are written without fsync, so a power failure can leave one."""
    return path.is_file() and path.stat().st_size == 0


def _is_generated_preview(path: Path, manifest: SampleManifest) -> bool:
    metadata = _read_image_metadata(path)
    has_marker = metadata.get("seed") == str(manifest.seed) or metadata.get("comment") == ANIMATION_COMMENT
    return has_marker or _is_empty_file(path)


class SampleDirectory:
    """A directory of numbered PNG files, with samples.json (the manifest), metadata.jsonl and previews."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_path = path / "samples.json"
        self.metadata_path = path / "metadata.jsonl"
        self.preview_directory = path / PREVIEW_DIRECTORY_NAME

    def get_image_path(self, image_index: int) -> Path:
        return self.path / get_sample_file_name(image_index)

    def read_manifest(self) -> SampleManifest | None:
        """Return the manifest, or None if mltgan has not written one here."""
        return load_manifest(self.manifest_path)

    def write_previews(self, manifest: SampleManifest, content_by_name: dict[str, bytes]) -> None:
        """Write files to the preview directory, or raise `UserError` if one would replace a file that is no preview."""
        paths = [self.preview_directory / file_name for file_name in content_by_name]
        for path in paths:
            if os.path.lexists(path) and not _is_generated_preview(path, manifest):
                raise UserError(f"{path} exists, and has no metadata of mltgan's. Move or delete it.")
        for path in paths:
            write_bytes(path, content_by_name[path.name], durable=False)

    def generate_missing(
        self,
        manifest: SampleManifest,
        model: Model,
        captions: Sequence[str],
        options: SamplingOptions,
        batch_size: int,
        allow_overwrite: bool,
    ) -> int:
        """Generate the images of `manifest` that the directory lacks, and return their count.

        This runs collectives, so every rank must call it. With `allow_overwrite`, samples of another manifest are
        deleted. Without it, they raise `UserError`.
        """
        with ExitStack() as exit_stack:

            def initialize_directory() -> None:
                self._validate_writable(manifest, allow_overwrite)
                exit_stack.enter_context(lock_directory(self.path))
                self._remove_stale_files(manifest)
                save_manifest(self.manifest_path, manifest)

            distributed.run_on_main_process(initialize_directory)
            local_count = self._generate_local_batches(manifest, model, captions, options, batch_size)
            generated_count = int(distributed.all_reduce_sum(torch.tensor([local_count])))
            distributed.run_on_main_process(lambda: self._mark_complete(manifest, captions))
        distributed.run_on_main_process(self._remove_lock_file)
        return generated_count

    def _remove_lock_file(self) -> None:
        lock_path = self.path / LOCK_FILE_NAME
        if _is_empty_file(lock_path):
            lock_path.unlink(missing_ok=True)

    def _validate_writable(self, manifest: SampleManifest, allow_overwrite: bool) -> None:
        if not self.path.exists():
            return
        stored_manifest = self.read_manifest()
        if stored_manifest is None:
            is_empty_directory = self.path.is_dir() and all(is_ignored_file(path.name) for path in self.path.iterdir())
            if not is_empty_directory:
                raise UserError(f"{self.path} already contains other files. Pass a new or empty directory to --out.")
            return
        is_resumable = (
            stored_manifest.get_identity() == manifest.get_identity() and stored_manifest.count <= manifest.count
        )
        if not is_resumable and not allow_overwrite:
            raise UserError(
                f"{self.path} contains samples of another model, seed, captions, count or options. Pass another --out."
            )

    def _find_foreign_files(self, stored_manifest: SampleManifest, manifest: SampleManifest) -> list[str]:
        """Return the names of the files that `manifest` would replace, remove or reuse, but mltgan did not write."""
        foreign_names = []
        for file_name in sorted(os.listdir(self.path)):
            stem = file_name.partition(".")[0]
            # A case-insensitive file system treats 000003.PNG as 000003.png.
            if not stem.isdecimal() or file_name.lower() != get_sample_file_name(int(stem)):
                continue
            image_index = int(stem)
            if image_index in stored_manifest.image_indices:
                if not self._is_generated_image(image_index, stored_manifest):
                    foreign_names.append(file_name)
            elif image_index in manifest.image_indices:
                foreign_names.append(file_name)
        if self.metadata_path.exists():
            with self.metadata_path.open("rb") as file:
                if stored_manifest.model_sha256.encode() not in file.readline():
                    foreign_names.append(self.metadata_path.name)
        return foreign_names

    def _is_generated_image(self, image_index: int, manifest: SampleManifest) -> bool:
        path = self.get_image_path(image_index)
        metadata = _read_image_metadata(path)
        has_metadata = (metadata.get("seed"), metadata.get(IMAGE_INDEX_KEY)) == (str(manifest.seed), str(image_index))
        return has_metadata or _is_empty_file(path)

    def _remove_stale_files(self, manifest: SampleManifest) -> None:
        remove_temporary_files(self.path)
        stored_manifest = self.read_manifest()
        if stored_manifest is None:
            return
        foreign_names = self._find_foreign_files(stored_manifest, manifest)
        if foreign_names:
            raise UserError(
                f"{self.path} contains files that mltgan did not write, under names that it needs: "
                f"{format_truncated_list(foreign_names, 5)}. Move them, or pass another --out."
            )
        # Written first, so that an interruption never leaves a partial directory that is marked complete.
        save_manifest(self.manifest_path, replace(stored_manifest, is_complete=False))
        self.metadata_path.unlink(missing_ok=True)

        has_same_identity = stored_manifest.get_identity() == manifest.get_identity()
        stale_indices = stored_manifest.image_indices[manifest.count if has_same_identity else 0 :]
        if stale_indices:
            reason = "beyond the new count" if has_same_identity else "of another model, seed, captions or precision"
            logger.info(f"Removing {format_count(len(stale_indices), 'sample')} {reason} from {self.path}.")
        if not has_same_identity or stored_manifest.count != manifest.count:
            self._remove_previews(stored_manifest)
        for image_index in stale_indices:
            self.get_image_path(image_index).unlink(missing_ok=True)

    def _remove_previews(self, stored_manifest: SampleManifest) -> None:
        for pattern in PREVIEW_FILE_PATTERNS:
            for path in list(self.preview_directory.glob(pattern)):
                if _is_generated_preview(path, stored_manifest):
                    path.unlink()

    def _generate_local_batches(
        self, manifest: SampleManifest, model: Model, captions: Sequence[str], options: SamplingOptions, batch_size: int
    ) -> int:
        """Generate this rank's incomplete batches while workers encode and write them. Returns the new image count."""
        missing_count = 0

        def iter_missing_batches() -> Iterator[GeneratedBatch]:
            nonlocal missing_count
            offsets = range(0, manifest.count, batch_size)
            for offset in offsets[distributed.get_rank() :: distributed.get_world_size()]:
                image_indices = manifest.image_indices[offset : offset + batch_size]
                if batch_missing_count := sum(not self._has_image(image_index) for image_index in image_indices):
                    missing_count += batch_missing_count
                    prompts = [get_sample_caption(captions, image_index) for image_index in image_indices]
                    yield model.generate_on_device(prompts, image_indices, manifest.seed, options)
                progress_bar.update(offset + len(image_indices) - progress_bar.n)

        pending_writes: deque[Iterator[None]] = deque()  # Iterating one waits for its batch, and raises any error.
        with (
            create_image_executor(model.device_context.device.type, manifest.count) as executor,
            create_progress_bar("sample", total=manifest.count, unit="image") as progress_bar,
        ):
            for batch in iter_cpu_batches(iter_missing_batches()):
                paths = [self.get_image_path(image_index) for image_index in batch.image_indices]
                writes = executor.map(ImageArray.write_png, batch.to_arrays(), paths, chunksize=IMAGES_PER_TASK)
                pending_writes.append(writes)
                # A bounded queue keeps memory independent of the count.
                if len(pending_writes) > MAX_PENDING_BATCHES:
                    list(pending_writes.popleft())
        for writes in pending_writes:
            list(writes)
        return missing_count

    def _has_image(self, image_index: int) -> bool:
        path = self.get_image_path(image_index)
        return path.exists() and not _is_empty_file(path)

    def _mark_complete(self, manifest: SampleManifest, captions: Sequence[str]) -> None:
        with open_atomic(self.metadata_path) as file:
            for image_index in manifest.image_indices:
                row = self._build_metadata_row(manifest, captions, image_index)
                file.write(json.dumps(row).encode() + b"\n")
        save_manifest(self.manifest_path, replace(manifest, is_complete=True))

    def _build_metadata_row(
        self, manifest: SampleManifest, captions: Sequence[str], image_index: int
    ) -> dict[str, object]:
        row = {
            "file_name": get_sample_file_name(image_index),
            "text": get_sample_caption(captions, image_index),
            "seed": manifest.seed,
            "model_sha256": manifest.model_sha256,
            **manifest.steering,
        }
        if not row["text"]:
            del row["text"]
        if "best_of" in manifest.steering:
            # Read from the file, because an earlier command or another rank may have generated the image.
            row[SIMILARITY_KEY] = float(_read_image_metadata(self.get_image_path(image_index))[SIMILARITY_KEY])
        return row
