import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open
from scipy.special import expit

from glaucofed import GlaucofedError, evaluate, finetune, simulate
from glaucofed_client.adaptation.finetuning import recenter_operating_point
from glaucofed_common.models.model_file import load_model, read_card, save_model
from glaucofed_common.statistics.calibration import Calibration, OperatingPoint
from glaucofed_common.statistics.scores import Scores
from support.progress import RecordingProgress
from support.split_sites import get_core_model_path, read_files_by_split, read_sheet, read_split_table, write_sheet
from support.studies import create_test_study


def test_repeated_finetuning_excludes_ancestor_patients(data_directory, finished_run, core_path, new_site, tmp_path):
    child_path, grandchild_path, progress = tmp_path / "child", tmp_path / "grandchild", RecordingProgress()
    result = finetune(core_path, new_site, child_path)
    assert (result.training_count, result.validation_count, result.test_count) == (16, 0, 4)
    assert not load_model(child_path)[0].head.weight.equal(load_model(core_path)[0].head.weight)
    evaluation = evaluate(child_path, new_site, progress=progress)
    assert (len(evaluation.files), evaluation.excluded_patient_count) == (4, 16)
    assert evaluate(core_path, new_site, unseen_by=child_path, progress=progress).files == evaluation.files
    finetune(child_path, data_directory / "small", grandchild_path)
    lineage = read_card(grandchild_path).lineage
    assert [provenance.hospitals[-1] for provenance in lineage] == ["south", "external", "small"]
    copied_site = shutil.copytree(new_site, tmp_path / "copy")
    assert evaluate(grandchild_path, copied_site, progress=progress).files == evaluation.files
    for site_name in ("north", "small"):
        files = evaluate(grandchild_path, data_directory / site_name, progress=progress).files
        assert set(files) == read_files_by_split(finished_run, site_name)["test"]


def test_study_test_patients_do_not_affect_finetuning(data_directory, tmp_path):
    study = create_test_study(seed=5, arms=["federated"], federation={"rounds": 1})
    outcome = simulate(data_directory, tmp_path / "run", study=study)
    core_path, files = get_core_model_path(outcome), read_files_by_split(outcome, "north")
    directory = shutil.copytree(data_directory / "north", tmp_path / "north")
    result = finetune(core_path, directory, tmp_path / "expected")
    assert result.validation_count == len(files["validation"])
    assert result.card.operating_point.source == "validation"
    assert set(evaluate(tmp_path / "expected", directory).files) == files["test"]
    sheet = read_sheet(directory)
    is_test = sheet["patient"].isin(read_split_table(outcome, "north").query("split == 'test'")["patient"])
    write_sheet(directory, sheet.assign(label=sheet["label"].mask(is_test, "normal")))
    finetune(core_path, directory, tmp_path / "actual")
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()


def test_only_finetuned_card_has_format_version_2(core_path, data_directory, tmp_path):
    finetune(core_path, data_directory / "small", tmp_path / "tuned")
    core_card, tuned_card = (
        json.loads(safe_open(path, "pt").metadata()["glaucofed"]) for path in (core_path, tmp_path / "tuned")
    )
    assert list(core_card) == ["format_version", "backbone", "preprocessing", "operating_point", "provenance"]
    assert (core_card["format_version"], tuned_card["format_version"]) == (1, 2)
    assert tuned_card["adaptation"]["parents"] == [core_card["provenance"]]


@pytest.mark.parametrize("shift", [0, 7])
def test_recentering_follows_logit_shift(shift):
    scores = Scores(np.array([3.0, 3, -1, -1, -1, -1, -1, -1]), np.arange(8) < 2, np.arange(8))
    parent_point = OperatingPoint(calibration=Calibration(slope=0.5))
    point = recenter_operating_point(parent_point, replace(scores, logits=scores.logits + shift))
    assert expit(point.calibrate_logits(1.0 + shift)) == pytest.approx(0.25) == point.threshold
    assert point.calibration.slope == 0.5


def test_unsafe_output_path_is_rejected(core_path, small_site, tmp_path):
    (tmp_path / "link").symlink_to(core_path)
    (tmp_path / "notes").write_text("user text")
    core_content = core_path.read_bytes()
    messages_by_path = {
        core_path: "never replaced",
        tmp_path / "link": "never replaced",
        tmp_path / "notes": "not a model file",
        tmp_path: "is a directory",
        small_site / "model": "inside the data directory",
    }
    for output_path, message in messages_by_path.items():
        with pytest.raises(GlaucofedError, match=message):
            finetune(core_path, small_site, output_path)
    assert (core_path.read_bytes(), (tmp_path / "notes").read_text()) == (core_content, "user text")


def test_non_finite_weights_are_rejected(core_path, small_site, tmp_path):
    network, card = load_model(core_path)
    network.head.bias.data.fill_(np.nan)
    save_model(tmp_path / "input", network, card)
    with pytest.raises(GlaucofedError, match="not finite"):
        finetune(tmp_path / "input", small_site, tmp_path / "output")
    assert not (tmp_path / "output").exists()


def test_single_class_site_is_rejected(core_path, small_site, tmp_path):
    shutil.rmtree(small_site / "glaucoma")
    with pytest.raises(GlaucofedError, match="at least 3 patients"):
        finetune(core_path, small_site, tmp_path / "output")
    assert not (tmp_path / "output").exists()
