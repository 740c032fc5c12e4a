import shutil
import tracemalloc
from collections import defaultdict
from pathlib import Path

import pytest
from PIL import Image

from glaucofed import Study
from glaucofed_common.settings.trials import Trial
from glaucofed_simulations.sites import find_shared_digests
from support.images import write_eye_image
from support.sites import create_split
from support.split_sites import load_dataset


def get_splits_by_file(split):
    return {str(sample.entry.file): name for name, samples in split.samples_by_split.items() for sample in samples}


def get_exclusion_reasons(split):
    return {str(entry.file): entry.problem for entry in split.exclusions}


@pytest.mark.parametrize("seed", range(3))
def test_split_keeps_patient_together(data_directory, seed):
    splits_by_patient = defaultdict(list)
    for file, split_name in get_splits_by_file(create_split(data_directory / "north", seed=seed)).items():
        splits_by_patient[file.split("_")[0]].append(split_name)
    assert len(splits_by_patient) == 84
    assert any(len(split_names) == 2 for split_names in splits_by_patient.values())
    assert all(len(set(split_names)) == 1 for split_names in splits_by_patient.values())


def test_new_images_keep_stored_assignment(small_site):
    before = get_splits_by_file(create_split(small_site))
    test_file = next(file for file, split_name in before.items() if split_name == "test")
    follow_up_file = test_file.replace("P0", "p0").replace(".jpg", "_again.jpg")
    (small_site / "site.toml").write_text(r"patient_pattern = '^(\w\d+)_'")
    for seed, file in enumerate([follow_up_file, *(f"normal/P9{index}_OD.jpg" for index in range(8))]):
        write_eye_image(small_site / file, seed)
    after = get_splits_by_file(create_split(small_site))
    assert len(after) == len(before) + 9
    assert after.items() >= before.items()
    assert after[follow_up_file] == "test"


def test_new_duplicate_across_splits_excludes_test_patient(small_site):
    before = get_splits_by_file(create_split(small_site))
    training_file, test_file = (
        next(file for file in before if before[file] == split_name and "normal" in file)
        for split_name in ("train", "test")
    )
    shutil.copy(small_site / training_file, small_site / test_file.replace(".jpg", "_copy.jpg"))
    split = create_split(small_site)
    assert before.items() >= get_splits_by_file(split).items()
    assert get_exclusion_reasons(split)[test_file] == "linked to a patient on another side of the split"


def test_duplicates_are_grouped_and_label_conflicts_excluded(small_site):
    normal_paths, glaucoma_paths = (sorted((small_site / label).iterdir()) for label in ("normal", "glaucoma"))
    for index, path in enumerate(normal_paths):
        Image.open(path).resize((500, 500)).save(small_site / "normal" / f"P8{index}_copy.jpg", quality=85)
    shutil.copy(glaucoma_paths[0], small_site / "normal" / "P70_copy.jpg")
    Image.open(glaucoma_paths[-1]).save(small_site / "normal" / "P71_copy.jpg", quality=85)
    split = create_split(small_site)
    splits_by_file = get_splits_by_file(split)
    for index, path in enumerate(normal_paths):
        assert splits_by_file[f"normal/P8{index}_copy.jpg"] == splits_by_file[f"normal/{path.name}"]
    conflicting_files = [
        "normal/P70_copy.jpg",
        "normal/P71_copy.jpg",
        f"glaucoma/{glaucoma_paths[0].name}",
        f"glaucoma/{glaucoma_paths[-1].name}",
    ]
    assert get_exclusion_reasons(split) == dict.fromkeys(conflicting_files, "duplicate with the opposite label")


def test_invalid_files_are_excluded_and_only_changed_files_decoded_again(small_site, monkeypatch):
    content = next((small_site / "normal").iterdir()).read_bytes()
    (small_site / "normal" / "P50_cut.jpg").write_bytes(content[: len(content) // 2])
    (small_site / "glaucoma" / "P51_empty.jpg").touch()
    (small_site / "glaucoma" / "P52_link.jpg").symlink_to("missing")
    split = create_split(small_site)
    assert get_exclusion_reasons(split) == {
        "normal/P50_cut.jpg": "corrupt or truncated",
        "glaucoma/P51_empty.jpg": "not a supported image file",
        "glaucoma/P52_link.jpg": "cannot be opened",
    }
    write_eye_image(small_site / "normal" / "P50_cut.jpg", 1)
    opened_names, open_image = [], Image.open

    def record_open(file, **options):
        opened_names.append(Path(file.name).name)
        return open_image(file, **options)

    monkeypatch.setattr(Image, "open", record_open)
    assert get_splits_by_file(create_split(small_site)).keys() == {*get_splits_by_file(split), "normal/P50_cut.jpg"}
    assert opened_names == ["P50_cut.jpg"]


def test_split_retains_no_pixels(data_directory):
    tracemalloc.start()
    split = create_split(data_directory / "north")
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes / len(get_splits_by_file(split)) < 5000


def test_shared_image_is_excluded_from_validation(site):
    dataset = load_dataset(site)
    shared_sample, *remaining_samples = dataset.create_split(Study(), Trial()).validation
    partition = dataset.create_partition(Study(), shared_digests={shared_sample.crop.digest})
    assert partition.get_split(Trial()).validation == remaining_samples


def test_shared_image_is_excluded_from_test(tmp_path):
    north, south = tmp_path / "north", tmp_path / "south"
    for seed in range(100, 106):
        write_eye_image(north / "normal" / f"{seed}.png", seed)
        write_eye_image(south / "normal" / f"own {seed}.png", seed + 10)
    (test_sample,) = create_split(north).test
    Image.open(north / test_sample.entry.file).resize((500, 500)).save(south / "normal" / "copy.jpg", quality=85)
    datasets = [load_dataset(north), load_dataset(south)]
    shared_digests = find_shared_digests(datasets, datasets[0].cache)
    assert len(shared_digests) == 2
    split = datasets[0].create_partition(Study(), shared_digests=shared_digests).get_split(Trial())
    assert split.test == []
    (exclusion,) = split.exclusions
    assert exclusion.file == test_sample.entry.file
    assert "another hospital" in exclusion.problem
