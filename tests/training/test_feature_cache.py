"""The backbone feature cache, through encoder pretraining."""

import shutil
from pathlib import Path

from support import assert_same_state, load_last_checkpoint

import mltgan
from mltgan.common.cache import get_cache_usage
from mltgan.training.feature_cache import BackboneFeatureCache


def test_cached_features_are_reused_and_never_change_the_result(bird_dataset, monkeypatch):
    monkeypatch.setenv("MLTGAN_CACHE", "cache")
    original_run_backbone = BackboneFeatureCache.run_backbone
    computed_batches = []

    def record_backbone_call(self, images_uint8):
        computed_batches.append(images_uint8)
        return original_run_backbone(self, images_uint8)

    def pretrain_encoder(run_name, overrides=None):
        computed_batches.clear()
        overrides = {"cached_crops": 2} | (overrides or {})
        mltgan.pretrain_encoder(dataset=bird_dataset, preset="tiny", run_dir=run_name, epochs=3, set=overrides)
        return load_last_checkpoint(run_name, "pretrain")

    monkeypatch.setattr(BackboneFeatureCache, "run_backbone", record_backbone_call)
    expected = pretrain_encoder("cold-cache")
    entry_paths = sorted(Path("cache/features").glob("*/*"))
    assert len(computed_batches) == 6  # Three batches in each of the first two epochs.
    assert 24 < len(entry_paths) <= 48

    assert_same_state(pretrain_encoder("warm-cache"), expected)
    assert not computed_batches

    entry_paths[0].write_bytes(b"corrupt")
    for path in entry_paths[1::3]:
        path.unlink()
    assert_same_state(pretrain_encoder("partial-cache"), expected)

    pretrain_encoder("other-weights", {"encoder.backbone_weights": "random"})
    assert len(computed_batches) == 6

    shutil.rmtree("cache")
    monkeypatch.setenv("MLTGAN_CACHE_GB", "0.00015")
    assert_same_state(pretrain_encoder("full-cache"), expected)
    assert len(computed_batches) > 6
    assert 0 < sum(get_cache_usage().values()) <= 150_000
