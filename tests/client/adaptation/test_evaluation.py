import shutil

import pandas as pd
import pytest
from sklearn.metrics import recall_score, roc_auc_score

from glaucofed import GlaucofedError, Machine, evaluate
from support.cli import run_command
from support.images import write_eye_image
from support.progress import RecordingProgress
from support.split_sites import append_row, get_file_names, read_files_by_split, read_split_table


def read_test_files(outcome, site_name):
    return tuple(sorted(read_files_by_split(outcome, site_name)["test"]))


def read_training_row(outcome):
    return read_split_table(outcome, "north").query("split == 'train'").iloc[0]


def test_evaluate_matches_study_predictions(data_directory, finished_run, core_path):
    evaluation = evaluate(core_path, data_directory / "north")
    rows = pd.read_csv(finished_run.directory / "sites/north/predictions.csv").query("arm == 'federated'")
    labels, decisions = rows["label"] == "glaucoma", rows["decision"] == "glaucoma"
    assert evaluation.files == read_test_files(finished_run, "north")
    assert evaluation.metrics["auc"].value == pytest.approx(roc_auc_score(labels, rows["logit"]))
    assert evaluation.metrics["sensitivity"].value == pytest.approx(recall_score(labels, decisions))
    assert evaluation.metrics["specificity"].value == pytest.approx(recall_score(~labels, ~decisions))
    seen_rows = read_split_table(finished_run, "north").query("split != 'test'")
    assert evaluation.excluded_patient_count == seen_rows["patient"].nunique()
    assert not evaluation.warnings


def test_moved_site_excludes_new_image_of_seen_patient(data_directory, finished_run, core_path, tmp_path):
    directory, row = shutil.copytree(data_directory / "north", tmp_path / "moved"), read_training_row(finished_run)
    write_eye_image(directory / "later.jpg", 8000)
    append_row(directory, image="later.jpg", patient=row["patient"], label=row["label"])
    evaluation = evaluate(core_path, directory)
    assert (evaluation.files, evaluation.warnings) == (read_test_files(finished_run, "north"), ())


def test_other_site_matches_by_image_not_id(data_directory, finished_run, core_path, new_site, tmp_path):
    directory, row = shutil.copytree(new_site, tmp_path / "external"), read_training_row(finished_run)
    shutil.copy(data_directory / "north" / row["file"], directory / "referred.jpg")
    append_row(directory, image="referred.jpg", patient="P0003", label=row["label"])
    with pytest.warns(UserWarning, match="have ids that the model saw at"):
        evaluation = evaluate(core_path, directory)
    assert set(evaluation.files) == get_file_names(range(20)) - {"3.jpg"}


def test_local_model_of_other_site_excludes_no_patient(data_directory, finished_run):
    evaluation = evaluate(finished_run.directory / "sites/south/local.safetensors", data_directory / "small")
    assert (len(evaluation.files), evaluation.warnings) == (len(read_split_table(finished_run, "small")), ())


def test_missing_record_warns(data_directory, core_path, tmp_path):
    progress, machine = RecordingProgress(), Machine(state=tmp_path / "empty")
    evaluation = evaluate(core_path, data_directory / "small", machine=machine, progress=progress)
    assert evaluation.excluded_patient_count == 0
    assert "cannot be ruled out" in progress.lines[-1]


def test_state_option_selects_records(data_directory, finished_run, core_path, tmp_path):
    arguments = ["evaluate", core_path, data_directory / "small", "--state", Machine().state]
    result = run_command(*arguments, GLAUCOFED_STATE=str(tmp_path / "empty"))
    assert "cannot be ruled out" not in result.stdout
    assert f"({len(read_test_files(finished_run, 'small'))} photographs), at" in result.stdout


def test_site_without_unseen_patients_is_rejected(finished_run, core_path, small_site):
    for file in read_test_files(finished_run, "small"):
        (small_site / file).unlink()
    with pytest.raises(GlaucofedError, match="none can test it"):
        evaluate(core_path, small_site)
