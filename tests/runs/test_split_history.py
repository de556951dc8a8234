"""No image that a model or one of its ancestors was trained or selected on is held out."""

import itertools
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from fixtures.format_1 import extract_fixtures
from PIL import Image, ImageDraw
from support import load_validated_dataset, run_cli, write_file

import mltgan
from mltgan.common.files import read_json
from mltgan.data.fingerprints import FINGERPRINT_BYTES
from mltgan.data.split_history import SPLITS, SplitHistory
from mltgan.runs.held_out import load_held_out_split
from mltgan.runs.request import parse_request
from mltgan.runs.session import open_session
from mltgan.serialization.safetensors_io import read_split_history, save_safetensors
from mltgan.training.task import TrainingState

SEQUENCE_COUNT = 4
SHARES = {"data.test_share": 0.3, "data.validation_share": 0.2}
TINY_OPTIONS = {"dataset": "photos", "preset": "tiny", "steps": 1}


def write_photo(path, photo_id):
    """Write a distinct image whose caption, `photo ID`, identifies it through every move and copy."""
    path = write_file(path, b"")
    pixels = np.random.default_rng(photo_id).integers(60, 196, (4, 4, 3), np.uint8)
    Image.fromarray(pixels).resize((64, 64)).save(path)
    write_file(path.with_suffix(".txt"), f"photo {photo_id}")


def write_photos(photo_ids, directory="photos"):
    for photo_id in photo_ids:
        write_photo(f"{directory}/{photo_id}.png", photo_id)


def write_drawings(drawing_ids, directory="photos"):
    """Write distinct line drawings on white, whose fingerprints match each other."""
    for drawing_id in drawing_ids:
        image = Image.new("RGB", (96, 96), "white")
        points = np.random.default_rng(drawing_id).integers(8, 88, 12).tolist()
        ImageDraw.Draw(image).line(points, fill=(225, 225, 225))
        image.save(write_file(f"{directory}/{drawing_id}.png", b""))
        write_file(f"{directory}/{drawing_id}.txt", f"drawing {drawing_id}")


def list_photos(directory="photos"):
    return sorted(path for path in Path(directory).rglob("*.*") if path.suffix != ".txt")


def copy_photo(source, target, image_size=None):
    write_file(Path(target).with_suffix(".txt"), source.with_suffix(".txt").read_bytes())
    if image_size:
        Image.open(source).resize((image_size, image_size)).save(target, quality=95)
    else:
        shutil.copy(source, target)


def remove_photo(path):
    path.unlink()
    path.with_suffix(".txt").unlink()


def move_photos_into_subdirectory(directory="photos"):
    Path(directory).rename("moving")
    Path(directory).mkdir()
    Path("moving").rename(f"{directory}/2026")


def get_captions(dataset, *splits):
    return {record.captions[0] for record in dataset.records if record.split in splits}


def load_split(model_path, split="test", directory="photos"):
    return load_held_out_split(str(Path(directory).absolute()), Path(model_path), split)


def write_weightless_model(path, overrides, ancestor_paths=()):
    """Do everything that training does with the data, and return the dataset that it would train on."""
    request = parse_request("pretrain", {"dataset": "photos", "preset": "tiny", "run_dir": "run", "set": overrides})
    with open_session(request, None, ancestor_paths) as session:
        save_safetensors(path, {}, {"training": session.build_training_metadata(TrainingState())}, session.history)
        return session.dataset


def edit_dataset_randomly(rng, unique_ids):
    operation = rng.choice(["move", "copy", "reencode", "reencoded copy", "link", "add", "remove"])
    directory = rng.choice(["photos", "photos/a", "photos/a/b", "photos/train", "photos/test"])
    for source in rng.sample(list_photos(), 1 if operation == "remove" else 6):
        unique_id = next(unique_ids)
        target = Path(directory, f"{unique_id}{source.suffix}")
        if operation == "add":
            write_photo(target, unique_id)
        elif "reencode" in operation:
            copy_photo(source, target.with_suffix(rng.choice([".jpg", ".bmp", ".png"])), rng.choice([48, 64, 100]))
        elif operation != "remove":
            copy_photo(source, target)
        if operation == "link":
            target.unlink()
            target.hardlink_to(source)
        if operation in ("move", "reencode", "remove"):
            remove_photo(source)


@pytest.mark.parametrize("seed", range(SEQUENCE_COUNT))
def test_no_sequence_of_edits_and_fine_tuning_holds_out_a_seen_image(seed):
    rng = random.Random(seed)
    unique_ids = itertools.count(1000 * (seed + 1))
    write_photos(itertools.islice(unique_ids, 40))
    trained_captions = set()
    selected_captions = set()
    ancestor_paths = []
    held_out_count = 0
    for generation in range(3):
        model_path = Path(f"{generation}.safetensors")
        shares = {"data.test_share": rng.uniform(0.1, 0.4), "data.validation_share": rng.choice([0, 0.2])}
        dataset = write_weightless_model(model_path, shares, ancestor_paths)
        ancestor_paths = [model_path]
        trained_captions |= get_captions(dataset, "train")
        selected_captions |= get_captions(dataset, "validation")
        for _ in range(3):
            edit_dataset_randomly(rng, unique_ids)

        dataset = load_split(model_path).dataset
        assert not get_captions(dataset, "validation") & trained_captions
        for record in dataset.get_split("test"):
            if record.captions[0] in trained_captions | selected_captions:
                # The one exception is a copy that a split of the dataset's own had when the model was trained.
                assert record.image.name.startswith("test/")
                assert record.captions[0] in get_captions(dataset, "train", "validation")
            else:
                held_out_count += 1
    assert held_out_count > 0


def test_moved_reencoded_and_grown_dataset_keeps_every_split():
    write_photos(range(40))
    trained_dataset = write_weightless_model(Path("model.safetensors"), SHARES)
    for path in list_photos():
        copy_photo(path, f"elsewhere/renamed-{path.stem}.jpg", image_size=80)
    write_photos(range(40, 60), "elsewhere")

    held_out = load_split("model.safetensors", directory="elsewhere")
    new_captions = {f"photo {photo_id}" for photo_id in range(40, 60)}
    for split in SPLITS:
        assert get_captions(held_out.dataset, split) - new_captions == get_captions(trained_dataset, split) != set()
    seen_captions = get_captions(trained_dataset, "train", "validation")
    assert held_out.excluded_count == len(get_captions(held_out.unvalidated_dataset, "test") & seen_captions) > 0
    assert held_out.is_verified


def test_copies_share_a_drawn_split():
    write_photos(range(30))
    for path in list_photos():
        copy_photo(path, path.with_name(f"copy-{path.stem}.jpg"), image_size=48)
    dataset = load_validated_dataset("photos", test_share=0.3, validation_share=0.2)
    assert len(dataset.records) == 60
    assert sum(len(get_captions(dataset, split)) for split in SPLITS) == 30
    assert all(len(dataset.get_split(split)) >= 4 for split in SPLITS)


def test_distinct_drawings_with_matching_fingerprints_keep_their_splits_when_moved_and_grown():
    write_drawings(range(40))
    trained_dataset = write_weightless_model(Path("model.safetensors"), SHARES)
    expected = load_split("model.safetensors").unvalidated_dataset
    assert not trained_dataset.problems
    assert len(read_split_history(Path("model.safetensors")).distinct_files["test"]) >= 4
    move_photos_into_subdirectory()
    write_drawings(range(40, 50))

    tuned_dataset = write_weightless_model(Path("tuned.safetensors"), SHARES, [Path("model.safetensors")])
    new_captions = {f"drawing {drawing_id}" for drawing_id in range(40, 50)}
    for dataset in (trained_dataset, tuned_dataset, load_split("tuned.safetensors").dataset):
        for split in SPLITS:
            assert get_captions(dataset, split) - new_captions == get_captions(expected, split) != set()


def test_copies_of_drawings_share_a_drawn_split():
    write_drawings(range(20))
    for path in list_photos():
        copy_photo(path, path.with_name(f"small-{path.stem}.bmp"), image_size=48)
        copy_photo(path, path.with_name(f"lossy-{path.stem}.jpg"), image_size=96)
    dataset = load_validated_dataset("photos", test_share=0.3, validation_share=0.2)
    assert len(dataset.records) == 60
    assert sum(len(get_captions(dataset, split)) for split in SPLITS) == 20
    assert dataset.get_split("test")


def test_excluded_copies_leave_the_splits_unchanged_for_the_next_command():
    # Each frame is a copy of its neighbors only. All have one fingerprint: the checkerboards have no low frequency.
    ripple = np.random.default_rng(0).choice([-1, 1], (2, 16, 16, 1, 1)) * np.array([[1, -1], [-1, 1]])
    first_ripple, second_ripple = ripple.transpose(0, 1, 3, 2, 4).reshape(2, 32, 32)
    for index in range(40):
        pixels = 128 + 60 * (np.cos(index / 8) * first_ripple + np.sin(index / 8) * second_ripple)
        Image.fromarray(pixels.round().astype(np.uint8)).save(write_file(f"photos/{index:02}.png", b""))
        write_file(f"photos/{index:02}.txt", f"frame {index}")
    trained_dataset = write_weightless_model(Path("model.safetensors"), SHARES)
    assert trained_dataset.excluded_records
    dataset = load_split("model.safetensors").dataset
    for split in SPLITS:
        assert get_captions(dataset, split) == get_captions(trained_dataset, split)


def test_trained_drawing_that_moves_to_a_published_test_split_is_excluded():
    write_drawings(range(20), "photos/train")
    write_drawings(range(20, 30), "photos/test")
    write_weightless_model(Path("model.safetensors"), {})
    copy_photo(Path("photos/train/0.png"), "photos/test/moved.bmp", image_size=96)
    remove_photo(Path("photos/train/0.png"))
    held_out = load_split("model.safetensors")
    assert get_captions(held_out.dataset, "test") == {f"drawing {drawing_id}" for drawing_id in range(20, 30)}
    assert held_out.excluded_count == 1


def test_distinct_drawing_is_excluded_once_a_descendant_trains_on_its_copy():
    write_drawings(range(20), "photos/train")
    write_drawings(range(20, 30), "photos/test")
    write_weightless_model(Path("model.safetensors"), {})
    Path("photos").rename("first-photos")
    for path in list_photos("first-photos/test"):
        copy_photo(path, f"photos/train/{path.stem}.bmp", image_size=96)
    write_photos(range(2), "photos/test")
    dataset = write_weightless_model(Path("tuned.safetensors"), {}, [Path("model.safetensors")])
    assert len(dataset.get_split("train")) == 10
    assert load_split("tuned.safetensors", directory="first-photos").records == []


def test_note_names_the_ancestor_if_it_has_seen_every_test_image(capsys):
    write_photos(range(8), "photos/train")
    write_photos(range(8, 10), "photos/test")
    write_weightless_model(Path("model.safetensors"), {})
    shutil.rmtree("photos/test")
    write_photos(range(2), "photos/test")
    for index in range(2):
        Path(f"photos/train/{index}.png").unlink()
        Path(f"photos/train/{index}.txt").unlink()
    write_weightless_model(Path("tuned.safetensors"), {}, [Path("model.safetensors")])
    assert "an ancestor has seen all of its test images" in capsys.readouterr().err


def test_published_copy_is_kept_and_reported_but_a_later_one_is_excluded(capsys):
    write_photos(range(4), "photos/train")
    write_photos(range(4, 6), "photos/test")
    copy_photo(Path("photos/train/0.png"), "photos/test/published.bmp", image_size=64)
    write_weightless_model(Path("model.safetensors"), {})
    assert "test/published.bmp: looks the same as train/0.png" in capsys.readouterr().err

    copy_photo(Path("photos/train/1.png"), "photos/test/later.bmp", image_size=64)
    held_out = load_split("model.safetensors")
    assert [record.image.name for record in held_out.records] == ["test/4.png", "test/5.png", "test/published.bmp"]
    assert "Excluded 1 image from the test split" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["from_model", "encoder"])
def test_new_run_inherits_the_splits_of_a_copied_file(option):
    write_photos(range(30))
    mltgan.pretrain_encoder(run_dir="base", **TINY_OPTIONS, set={"data.test_share": 0.1})
    mltgan.train(run_dir="base", steps=1)
    expected = get_captions(load_split("base/model.safetensors").dataset, "test")
    shutil.move("base/model.safetensors", "copy.safetensors")
    shutil.rmtree("base")
    move_photos_into_subdirectory()

    mltgan.train(run_dir="run", **TINY_OPTIONS, **{option: "copy.safetensors"}, set=SHARES | {"pretrain.steps": 1})
    assert len(read_json(Path("run/dataset.json"))) == 30 - len(expected)
    for name in ("model", "encoder"):
        assert get_captions(load_split(f"run/{name}.safetensors").dataset, "test") == expected != set()


def test_vision_language_models_pass_their_history_on(capsys):
    write_photos(range(20))
    mltgan.vl_train(task="retrieval", run_dir="first", **TINY_OPTIONS, set=SHARES)
    expected = load_split("first/model.safetensors").records
    move_photos_into_subdirectory()
    provenance = mltgan.vl_evaluate(run_dir="first")["provenance"]
    assert provenance["examples"] == len(expected)
    assert provenance["excluded_images"] > 0
    assert "from the test split" in capsys.readouterr().err

    Path("photos").rename("first-photos")
    write_photos(range(20, 30))
    mltgan.vl_train(task="retrieval", run_dir="second", from_model="first", **TINY_OPTIONS)
    mltgan.pretrain_encoder(run_dir="gan", albef="second", **TINY_OPTIONS)
    held_out = load_split("gan/encoder.safetensors", directory="first-photos")
    assert {record.captions for record in held_out.records} == {record.captions for record in expected}


def test_run_resumes_on_renamed_images_with_the_same_splits():
    write_photos(range(20))
    mltgan.pretrain_encoder(run_dir="run", **TINY_OPTIONS, set=SHARES)
    checksums = read_json(Path("run/dataset.json"))
    move_photos_into_subdirectory()
    output = run_cli("pretrain-encoder", "--run-dir", "run", "--steps", 2).output
    assert read_json(Path("run/dataset.json")) == {f"2026/{name}": value for name, value in checksums.items()}
    assert "from the validation split" in output


def test_format_1_model_is_checked_against_its_run_directory_and_otherwise_warns(capsys):
    extract_fixtures("datasets", "multiscale")
    write_photos(range(2), "birds-swapped/train")
    for path in list_photos("birds-swapped"):
        path.with_suffix(".txt").unlink()
    write_file("birds-swapped/train/metadata.csv", "file_name,text\n0.png,a photo\n1.png,a photo\n")
    shutil.copytree("birds/train", "birds-swapped/test")
    trained_count = len(read_json(Path("multiscale/dataset.json")))
    held_out = load_split("multiscale/model.safetensors", directory="birds-swapped")
    assert (held_out.records, held_out.excluded_count, held_out.is_verified) == ([], trained_count, True)

    shutil.copy("multiscale/model.safetensors", "copy.safetensors")
    assert not load_split("copy.safetensors", directory="birds-swapped").is_verified
    assert "copy.safetensors does not record all the images" in capsys.readouterr().err


def test_fingerprints_of_coco_take_under_2_megabytes():
    rng = np.random.default_rng(0)
    counts = {"train": 82_783, "validation": 0, "test": 40_504}
    fingerprints = {split: rng.integers(-128, 128, (counts[split], FINGERPRINT_BYTES), np.int8) for split in SPLITS}
    path = Path("model.safetensors")
    save_safetensors(path, {}, {"training": {}}, SplitHistory(fingerprints))
    assert path.stat().st_size < 2 * 10**6
    for split in SPLITS:
        np.testing.assert_array_equal(read_split_history(path).fingerprints[split], fingerprints[split])
