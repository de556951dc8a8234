"""Extracts the features of a set of images. Each image is decoded once, and each completed chunk is cached."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mltgan.backbones.feature_store import FeatureStore
from mltgan.common.files import hash_values
from mltgan.common.logging import create_progress_bar
from mltgan.metrics.image_sets import ImageChunk, ImageSet
from mltgan.metrics.preprocessors import Preprocessor, load_and_preprocess
from mltgan.metrics.protocols import FeatureExtractorSpec
from mltgan.runtime import distributed
from mltgan.runtime.device import DeviceContext
from mltgan.runtime.memory import translate_oom_error
from mltgan.runtime.precision import disable_reduced_precision
from mltgan.runtime.workers import IMAGES_PER_TASK, create_image_executor

# A chunk is the unit of caching, of transfers and of synchronization with the device.
CPU_CHUNK_SIZE = 64
GPU_CHUNK_SIZE = 256
CPU_BATCH_SIZE = 8  # Its activations fit in the CPU cache.
GPU_BATCH_SIZE = 128  # Inception's largest activation is then 0.7 GB.
CACHE_TENSOR_NAME = "rows"  # Stored in cache entries.

# For each spec, [image_count, feature_dim].
FeaturesBySpec = Mapping[FeatureExtractorSpec, Tensor]


class _PendingChunk(NamedTuple):
    """A chunk whose images the workers are preprocessing."""

    indices: range
    cached_features: FeaturesBySpec
    missing_cache_keys: dict[FeatureExtractorSpec, str]
    preprocessors: list[Preprocessor]  # Of the missing specs, without duplicates.
    inputs_by_task: Iterator[list[np.ndarray]]  # One array per preprocessor. Iterating waits for the workers.


def prefetch_items[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Yield each item only after the next one is created, so that work which its creation starts runs meanwhile."""
    previous_items: list[Item] = []
    for item in items:
        yield from previous_items
        previous_items = [item]
    yield from previous_items


class FeatureExtractor:
    """Computes features in float32, in batches that depend only on the image set, so that they are reproducible.

    Workers decode the next chunk while the networks run. Each network is built at most once, on its first cache miss.
    On CUDA, convolutions use TF32, as torch's do by default, which triples Inception's speed.
    """

    def __init__(self, device: str | None) -> None:
        self.device_context = DeviceContext.select(device, "float32")
        is_cpu = self.device_context.device.type == "cpu"
        self.chunk_size = CPU_CHUNK_SIZE if is_cpu else GPU_CHUNK_SIZE
        self.batch_size = CPU_BATCH_SIZE if is_cpu else GPU_BATCH_SIZE
        self.use_tf32_convs = self.device_context.device.type == "cuda"
        self.store = FeatureStore()
        self._networks: dict[FeatureExtractorSpec, nn.Module] = {}

    def extract(self, image_set: ImageSet, specs: Sequence[FeatureExtractorSpec]) -> FeaturesBySpec:
        """Return the features [len(image_set), feature_dim] of each spec, on the CPU.

        This is a collective: the ranks divide the chunks and all-reduce the result, so every rank must call it.
        """
        if not specs:
            return {}
        unique_specs = list(dict.fromkeys(specs))
        local_features = self._extract_local_chunks(image_set, unique_specs)
        return {spec: _all_reduce_features(local_features.get(spec), len(image_set)) for spec in unique_specs}

    def _extract_local_chunks(self, image_set: ImageSet, specs: Sequence[FeatureExtractorSpec]) -> FeaturesBySpec:
        """Return features that are zero in the rows of other ranks. A rank without a chunk returns no entries."""
        all_indices = range(len(image_set))
        index_ranges = [all_indices[start : start + self.chunk_size] for start in all_indices[:: self.chunk_size]]
        local_ranges = index_ranges[distributed.get_rank() :: distributed.get_world_size()]
        features: dict[FeatureExtractorSpec, Tensor] = {}
        with (
            translate_oom_error("Free some memory, or pass --device cpu."),
            create_image_executor(self.device_context.device.type, len(image_set)) as executor,
            create_progress_bar("score", total=len(image_set), unit="image") as progress_bar,
        ):
            chunks = image_set.iter_chunks(local_ranges, executor)
            pending_chunks = prefetch_items(self._submit_chunk(chunk, specs, executor) for chunk in chunks)
            for indices, features_by_spec in self._run_chunks(pending_chunks):
                for spec, chunk_features in features_by_spec.items():
                    if spec not in features:
                        features[spec] = torch.zeros(len(image_set), chunk_features.shape[1])
                    # torch would copy with one thread per core, and wait for those that the workers occupy.
                    features[spec].numpy()[indices.start : indices.stop] = chunk_features.numpy()
                progress_bar.update(indices.stop - progress_bar.n)
        return features

    def _submit_chunk(
        self, chunk: ImageChunk, specs: Sequence[FeatureExtractorSpec], executor: Executor
    ) -> _PendingChunk:
        """Read the cached features of `chunk`, and start preprocessing its images for the others."""
        cached_features = {}
        missing_cache_keys = {}
        for spec in specs:
            cache_key = hash_values(spec.get_identity(), chunk.checksum, self.use_tf32_convs)
            cached_tensors = self.store.get(cache_key)
            if cached_tensors is None:
                missing_cache_keys[spec] = cache_key
            else:
                cached_features[spec] = cached_tensors[CACHE_TENSOR_NAME]
        preprocessors = list(dict.fromkeys(spec.preprocess for spec in missing_cache_keys))
        loaders = chunk.loaders if preprocessors else []
        loaders_by_task = batched(loaders, IMAGES_PER_TASK, strict=False)
        inputs_by_task = executor.map(partial(load_and_preprocess, preprocessors), loaders_by_task)
        return _PendingChunk(chunk.indices, cached_features, missing_cache_keys, preprocessors, inputs_by_task)

    def _run_chunks(self, chunks: Iterable[_PendingChunk]) -> Iterator[tuple[range, FeaturesBySpec]]:
        """Yield each chunk's features. A GPU computes them while the next chunk's inputs are assembled."""
        running_chunk = None
        outputs: FeaturesBySpec = {}
        for chunk in chunks:
            inputs = self._upload_inputs(chunk)
            if running_chunk is not None:
                yield running_chunk.indices, self._collect_outputs(running_chunk, outputs)
            outputs = {spec: self._run_network(spec, inputs[spec.preprocess]) for spec in chunk.missing_cache_keys}
            running_chunk = chunk
        if running_chunk is not None:
            yield running_chunk.indices, self._collect_outputs(running_chunk, outputs)

    def _upload_inputs(self, chunk: _PendingChunk) -> dict[Preprocessor, Tensor]:
        """Wait for the workers, and start one asynchronous copy to the device per preprocessor."""
        arrays_by_preprocessor = zip(*chunk.inputs_by_task, strict=True)
        is_cuda = self.device_context.device.type == "cuda"
        inputs = {}
        for preprocess, arrays in zip(chunk.preprocessors, arrays_by_preprocessor, strict=True):
            dtype = torch.from_numpy(arrays[0]).dtype
            stacked = torch.empty(len(chunk.indices), *arrays[0].shape[1:], dtype=dtype, pin_memory=is_cuda)
            np.concatenate(arrays, out=stacked.numpy())
            inputs[preprocess] = self.device_context.move_tensor(stacked)
        return inputs

    def _run_network(self, spec: FeatureExtractorSpec, inputs: Tensor) -> Tensor:
        """Return the features on the device, without waiting for it."""
        if spec not in self._networks:
            self._networks[spec] = self.device_context.move_module(spec.build_network()).eval()
        network = self._networks[spec]
        # Only the network is in this context: a generator in `ImageSet.iter_chunks` keeps the settings of `sample`.
        with disable_reduced_precision(self.device_context.device, self.use_tf32_convs):
            return torch.cat([network(batch).float() for batch in inputs.split(self.batch_size)])

    def _collect_outputs(self, chunk: _PendingChunk, outputs: FeaturesBySpec) -> FeaturesBySpec:
        """Wait for the device, cache `outputs`, and return all features of `chunk` on the CPU."""
        features = dict(chunk.cached_features)
        for spec, cache_key in chunk.missing_cache_keys.items():
            features[spec] = outputs[spec].cpu()
            if spec.weights_sha256 is not None:
                self.store.put(cache_key, {CACHE_TENSOR_NAME: features[spec]})
        return features


def _all_reduce_features(local_features: Tensor | None, image_count: int) -> Tensor:
    # A rank without a chunk learns the feature dimension from the others.
    (feature_dim,) = distributed.all_reduce_max(0 if local_features is None else local_features.shape[1])
    if local_features is None:
        local_features = torch.zeros(image_count, feature_dim)
    return distributed.all_reduce_sum(local_features)
