"""`mltgan data check`."""

import os
from pathlib import Path

import pytest
from helpers.synthetic_vl_data import generate_vl_dataset
from support import run_cli, write_file, write_noise_images

import mltgan
from mltgan.config.presets import load_gan_preset
from mltgan.data.image_directory import read_image_directory


def test_check_summarizes_the_dataset_and_recommends_commands(bird_dataset):
    output = run_cli("data", "check", "--dataset", bird_dataset).output
    for expected_text in ("31: 24 train", "155", "96 to 96", "--preset small --steps 300"):
        assert expected_text in output
    assert "--minutes" not in output
    assert Path("output/birds-contact-sheet.png").exists()


def test_check_with_a_task_recommends_vl_train_with_the_same_overrides(bird_dataset):
    output = run_cli("data", "check", "--dataset", bird_dataset, "--task", "retrieval", "--set", "data.zoom=1").output
    assert f"vl train --task retrieval --dataset {bird_dataset} --preset small --steps 1000 --set data.zoom=1" in output


def test_check_rejects_an_unknown_task(bird_dataset):
    output = run_cli("data", "check", "--dataset", bird_dataset, "--task", "captioning", expect_success=False).output
    assert "grounding" in output  # The message lists the valid tasks.


def write_captioned_images(count):
    write_noise_images("dataset", count)
    for index in range(count):
        write_file(f"dataset/{index}.txt", "some noise")


def test_check_shows_the_split_of_the_recommended_preset():
    write_captioned_images(80)
    summary = mltgan.check_data("dataset")
    assert summary["splits"]["validation"] > 0
    assert summary["splits"] == mltgan.check_data("dataset", preset=summary["recommendation"]["preset"])["splits"]
    assert mltgan.check_data("dataset", preset="paper")["splits"]["validation"] == 0


@pytest.mark.parametrize("key", ["test_share", "validation_share"])
def test_both_recommended_presets_have_the_same_splits(key):
    assert getattr(load_gan_preset("fast").data, key) == getattr(load_gan_preset("small").data, key)


def test_check_groups_problems_by_cause_and_names_each_non_unicode_file():
    write_captioned_images(10)
    for index in range(7):
        write_file(f"dataset/{index}.txt", "a café".encode("cp1252"))
        write_file(f"dataset/notes-{index}.md", "notes")
    output = run_cli("data", "check", "--dataset", "dataset").output
    assert output.count("is not Unicode") == 1
    assert all(f"  {index}.txt\n" in output for index in range(7))
    assert "unused .md file (7)" in output
    assert "and 2 more" in output
    summary = mltgan.check_data("dataset")
    assert {"severity": "note", "cause": "unused .md file", "count": 7} in summary["problem_counts"]
    assert sum(problem["file"].endswith(".md") for problem in summary["problems"]) == 7


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="The platform has no FIFOs")
@pytest.mark.parametrize("name", ["z.png", "z.txt", "metadata.csv", "z.json", "z.tar"])
def test_fifo_is_reported_without_being_opened(name):
    write_captioned_images(4)
    os.mkfifo(f"dataset/{name}")
    assert f"{name}: is not a regular file" in run_cli("data", "check", "--dataset", "dataset").output
    assert len(read_image_directory(Path("dataset"))) == 4


def test_check_suggests_the_task_of_a_question_table_and_counts_its_examples():
    write_noise_images("dataset", 4)
    rows = [f"{index % 4}.png,is it number {index},yes,{'test' if index % 4 else 'train'}" for index in range(8)]
    write_file("dataset/metadata.csv", "\n".join(["file_name,question,answer,split", *rows]))
    assert "pass --task vqa\n" in run_cli("data", "check", "--dataset", "dataset", expect_success=False).output
    summary = mltgan.check_data("dataset", task="vqa", set={"data.validation_share": 0})
    assert summary["examples"] == {"train": 2, "validation": 0, "test": 6}
    assert summary["suggested_tasks"] == []


@pytest.mark.parametrize(
    ("task", "expected_tasks"),
    [("entailment", ["entailment"]), ("nlvr", ["nlvr"]), ("grounding", ["grounding"]), ("retrieval", [])],
)
def test_check_suggests_the_task_of_a_table_that_is_also_valid_as_captions(task, expected_tasks):
    summary = mltgan.check_data(generate_vl_dataset(Path("dataset"), task, {"train": 12, "test": 4}))
    assert summary["can_train"]
    assert summary["suggested_tasks"] == expected_tasks


def test_check_summarizes_an_uncaptioned_dataset():
    write_noise_images("dataset", 30)
    summary = mltgan.check_data("dataset")
    assert (summary["layout"], summary["images"], summary["captions"]) == ("images", 30, 0)
    assert summary["can_train"]
    assert summary["problems"] == summary["suggested_tasks"] == []
    assert Path(summary["contact_sheet"]).exists()


def test_contact_sheet_does_not_replace_a_users_file(bird_dataset):
    path = write_file("output/birds-contact-sheet.png", b"the user's own")
    assert Path(mltgan.check_data(bird_dataset)["contact_sheet"]).name != path.name
    assert path.read_bytes() == b"the user's own"
