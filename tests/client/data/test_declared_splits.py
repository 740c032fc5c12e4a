import shutil

import numpy as np
import pytest
from PIL import Image

from glaucofed import GlaucofedError, Machine, Study, evaluate, finetune
from glaucofed_common.settings.trials import Trial
from support.images import write_eye_image
from support.progress import RecordingProgress
from support.split_sites import (
    append_row,
    create_partition,
    get_core_model_path,
    get_file_names,
    get_files_by_split,
    read_files_by_split,
    read_sheet,
    run_study,
    set_split_column,
    write_sheet,
)


def get_evaluated_files(model_path, site, machine=None):
    return set(evaluate(model_path, site, machine=machine, progress=RecordingProgress()).files)


def test_study_evaluate_and_finetune_follow_column(site, tmp_path):
    set_split_column(site, test=8, val=4, train=12)
    progress = RecordingProgress()
    outcome = run_study(site, tmp_path / "run", progress)
    test_files = get_file_names(range(8))
    expected = {"test": test_files, "validation": get_file_names(range(8, 12)), "train": get_file_names(range(12, 24))}
    assert read_files_by_split(outcome) == expected
    assert "site: The label sheet's split column is used." in progress.lines
    model_path = get_core_model_path(outcome)
    assert finetune(model_path, site, tmp_path / "tuned").test_count == 8
    assert get_evaluated_files(tmp_path / "tuned", site) == test_files
    assert get_evaluated_files(model_path, site, Machine(state=tmp_path / "empty")) == test_files
    set_split_column(site, test=6, val=4, train=14)
    with pytest.raises(GlaucofedError, match="site changed"):
        run_study(site, tmp_path / "run")
    set_split_column(site, train=24)
    with pytest.raises(GlaucofedError, match="has no test patients"):
        evaluate(model_path, site)


@pytest.mark.parametrize("counts", [{"test": 4, "train": 20}, {"test": 4, "train": 6}, {"test": 4}])
def test_validation_is_drawn_from_train_and_empty_cells(site, counts):
    set_split_column(site, **counts)
    files = get_files_by_split(create_partition(site))
    assert files["test"] == get_file_names(range(4))
    assert (len(files["train"]), len(files["validation"])) == (16, 4)


def test_undeclared_test_set_is_drawn_from_empty_cells(site):
    set_split_column(site, train=8, validation=4)
    files = get_files_by_split(create_partition(site))
    assert files["validation"] == get_file_names(range(8, 12))
    assert len(files["test"]) == 2
    assert files["test"] < get_file_names(range(12, 24))


def test_full_column_without_test_rows_gives_no_test_set(site, tmp_path):
    set_split_column(site, train=18, validation=6)
    progress = RecordingProgress()
    assert not read_files_by_split(run_study(site, tmp_path / "run", progress))["test"]
    assert any("It has no test patients" in line for line in progress.lines)


def test_empty_cell_inherits_patient_split(site):
    set_split_column(site, test=4)
    write_eye_image(site / "extra.jpg", 9500)
    append_row(site, image="extra.jpg", patient="P0", label="normal", split="")
    assert "extra.jpg" in get_files_by_split(create_partition(site))["test"]


def test_patient_in_two_splits_is_rejected(site):
    set_split_column(site, test=4, train=20)
    write_eye_image(site / "extra.jpg", 9500)
    append_row(site, image="extra.jpg", patient="P0", label="normal", split="train")
    with pytest.raises(GlaucofedError, match=r"patient P0: extra.jpg \(row 26\) is train, and 0.jpg \(row 2\) is test"):
        create_partition(site)


def test_duplicate_in_two_splits_is_rejected(site):
    set_split_column(site, test=4, train=20)
    Image.open(site / "0.jpg").save(site / "extra.jpg", quality=85)
    append_row(site, image="extra.jpg", patient="P99", label="normal", split="train")
    with pytest.raises(GlaucofedError, match=r"extra.jpg \(row 26\) is train, and 0.jpg \(row 2\) is test"):
        create_partition(site)


def test_kfold_excludes_test_rows(site):
    set_split_column(site, test=6, train=18)
    partition = create_partition(site, Study(protocol="kfold", folds=3))
    folds = [get_files_by_split(partition, Trial(fold=fold)) for fold in (1, 2, 3)]
    expected = get_file_names(range(6, 24))
    assert all(set().union(*files.values()) == expected for files in folds)
    assert set().union(*(files["test"] for files in folds)) == expected


def test_leave_one_out_never_trains_on_test_rows(site):
    set_split_column(site, test=6, train=18)
    partition = create_partition(site, Study(protocol="leave-one-out"))
    assert set().union(*get_files_by_split(partition, Trial(unseen="other")).values()) == get_file_names(range(6, 24))
    assert len(partition.get_split(Trial(unseen="other")).exclusions) == 6
    assert get_files_by_split(partition, Trial(unseen="site"))["test"] == get_file_names(range(24))


def test_new_column_never_tests_seen_patients(site, tmp_path):
    outcome = run_study(site, tmp_path / "run")
    model_path, original_files = get_core_model_path(outcome), read_files_by_split(outcome)
    set_split_column(site, test=16, train=8)
    test_files = get_file_names(range(16))
    assert get_files_by_split(create_partition(site))["test"] == test_files
    expected = test_files & original_files["test"]
    assert finetune(model_path, site, tmp_path / "tuned").test_count == len(expected)
    for path in (model_path, tmp_path / "tuned"):
        assert get_evaluated_files(path, site) == expected


def test_resumed_run_ignores_new_column(site, tmp_path):
    outcome = run_study(site, tmp_path / "run")
    expected_files, model_path = read_files_by_split(outcome), get_core_model_path(outcome)
    expected_model = model_path.read_bytes()
    for name in ("models", "sites"):
        shutil.rmtree(outcome.directory / name)
    (outcome.directory / "summary.json").unlink()
    set_split_column(site, test=12, train=12)
    progress = RecordingProgress()
    assert read_files_by_split(run_study(site, outcome.directory, progress)) == expected_files
    assert model_path.read_bytes() == expected_model
    assert any("resumes with the split that it began with" in line for line in progress.lines)


def test_reassigned_ids_keep_image_splits(site, tmp_path):
    outcome = run_study(site, tmp_path / "run")
    expected, sheet = read_files_by_split(outcome), read_sheet(site)
    for seed in range(3):
        write_sheet(site, sheet.assign(patient=np.random.default_rng(seed).permutation(sheet["patient"].to_list())))
        progress = RecordingProgress()
        assert get_files_by_split(create_partition(site, Study(split=(2, 1, 1)), progress)) == expected
        assert any("The photographs keep their splits" in line for line in progress.lines)
    assert get_evaluated_files(get_core_model_path(outcome), site) == expected["test"]
