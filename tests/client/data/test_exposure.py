import json

import pytest
from PIL import Image, ImageOps

from glaucofed import GlaucofedError, Machine, evaluate, finetune
from glaucofed_client.adaptation.finetuning import ParentModel
from support.progress import RecordingProgress
from support.split_sites import (
    get_core_model_path,
    read_files_by_split,
    read_sheet,
    run_study,
    set_split_column,
    write_sheet,
)


@pytest.fixture
def outcome(site, tmp_path):
    return run_study(site, tmp_path / "run")


@pytest.fixture
def model_path(outcome):
    return get_core_model_path(outcome)


@pytest.fixture
def finetuning_splits(monkeypatch):
    """The training files and the validation files of each `finetune` call."""
    calls, finetune_weights = [], ParentModel.finetune_weights

    def record_call(parent, dataset, train, validation, *arguments):
        calls.append([{str(sample.entry.file) for sample in samples} for samples in (train, validation)])
        return finetune_weights(parent, dataset, train, validation, *arguments)

    monkeypatch.setattr(ParentModel, "finetune_weights", record_call)
    return calls


def copy_images(site, directory, files):
    """Re-encode the images, and rescale or mirror two in three. The copies have no patient ids."""
    directory.mkdir()
    sheet = read_sheet(site).loc[lambda table: table["image"].isin(files), ["image", "label"]]
    transforms = (Image.Image.copy, lambda image: ImageOps.scale(image, 0.8), ImageOps.mirror)
    for index, file in enumerate(sheet["image"]):
        transforms[index % 3](Image.open(site / file)).save(directory / file, quality=90)
    write_sheet(directory, sheet)
    return directory


def downgrade_records():
    """Remove from the ledgers all that version 0.2.0 did not store."""
    for path in Machine().state.glob("hospitals/*/seen/*.json"):
        record = json.loads(path.read_text())
        fields = {name: record[name] for name in ("hospital", "patients", "photographs")}
        path.write_text(json.dumps({"format_version": 1, **fields}))
    for path in Machine().state.glob("hospitals/*/signatures-*"):
        path.unlink()


def test_modified_copies_are_excluded_without_crop_cache(site, outcome, model_path, tmp_path):
    files = read_files_by_split(outcome)
    copied_site = copy_images(site, tmp_path / "copy", set().union(*files.values()))
    machine = Machine(cache=tmp_path / "empty-cache")
    evaluation = evaluate(model_path, copied_site, machine=machine, progress=RecordingProgress())
    assert (set(evaluation.files), evaluation.warnings) == (files["test"], ())
    finetune(model_path, copied_site, tmp_path / "tuned", machine=machine)
    evaluation = evaluate(tmp_path / "tuned", copied_site, machine=machine, progress=RecordingProgress())
    assert set(evaluation.files) == files["test"]


def test_missing_signatures_warn_until_originals_are_read(site, outcome, model_path, tmp_path):
    downgrade_records()
    copied_site = copy_images(site, tmp_path / "copy", sorted(read_files_by_split(outcome)["train"])[:4])
    uncached_machine = Machine(cache=tmp_path / "empty-cache")
    (warning,) = evaluate(model_path, copied_site, machine=uncached_machine, progress=RecordingProgress()).warnings
    assert "has no signature of 18 photographs" in warning
    assert not evaluate(model_path, site, progress=RecordingProgress()).warnings
    with pytest.raises(GlaucofedError, match="none can test it"):
        evaluate(model_path, copied_site, machine=uncached_machine)


@pytest.mark.parametrize("format_version", [1, 2])
def test_fold_training_patients_never_validate(site, tmp_path, finetuning_splits, format_version):
    run_study(site, tmp_path / "holdout", split=[4, 1, 1])
    outcome = run_study(site, tmp_path / "run", protocol="kfold", folds=3)
    if format_version == 1:
        downgrade_records()
    for fold in ("fold-2", "fold-3"):
        finetune(get_core_model_path(outcome, fold), site, tmp_path / "tuned")
        _, validation_files = finetuning_splits[-1]
        assert validation_files.isdisjoint(read_files_by_split(outcome, trial_name=fold)["train"])


@pytest.mark.parametrize("format_version", [1, 2])
def test_training_patients_never_validate_after_split_change(
    site, outcome, model_path, tmp_path, finetuning_splits, format_version
):
    files = read_files_by_split(outcome)
    if format_version == 1:
        downgrade_records()
    finetune(model_path, site, tmp_path / "tuned")
    assert finetuning_splits[-1] == [files["train"], files["validation"]]
    set_split_column(site, validation=24)
    finetune(model_path, site, tmp_path / "tuned")
    assert finetuning_splits[-1] == [files["train"], files["validation"] | files["test"]]
    set_split_column(site)
    run_study(site, tmp_path / "other-ratio", split=[1, 2, 1])
    if format_version == 1:
        downgrade_records()
    finetune(model_path, site, tmp_path / "tuned")
    assert finetuning_splits[-1][1].isdisjoint(files["train"])
