"""Small generated sites with a label sheet that a test can rewrite."""

import pandas as pd

import glaucofed
from glaucofed_client.data.site import Site
from glaucofed_common.core.progress import SILENT
from glaucofed_common.settings.trials import Trial
from support.images import write_eye_image
from support.studies import create_test_study


def create_site(directory, patient_count, first_seed=9046, id_format="P{}"):
    """Write one image for each patient, with alternating labels, and return the label sheet."""
    rows = [
        (f"{index}.jpg", id_format.format(index), ("normal", "glaucoma")[index % 2]) for index in range(patient_count)
    ]
    for index, (file, _, label) in enumerate(rows):
        write_eye_image(directory / file, first_seed + index, glaucoma=label == "glaucoma")
    sheet = pd.DataFrame(rows, columns=["image", "patient", "label"])
    write_sheet(directory, sheet)
    return sheet


def read_sheet(directory):
    return pd.read_csv(directory / "labels.csv")


def write_sheet(directory, sheet):
    sheet.to_csv(directory / "labels.csv", index=False)


def append_row(directory, **cells):
    write_sheet(directory, pd.concat([read_sheet(directory), pd.DataFrame([cells])]))


def set_split_column(directory, **counts):
    """Mark the first rows with each keyword in turn, and leave the remaining cells empty."""
    sheet = read_sheet(directory)
    values = [value for value, row_count in counts.items() for _ in range(row_count)]
    write_sheet(directory, sheet.assign(split=values + [""] * (len(sheet) - len(values))))


def get_file_names(indices):
    return {f"{index}.jpg" for index in indices}


def load_dataset(directory):
    return Site(directory.name, directory, glaucofed.Machine()).load_dataset(glaucofed.Study())


def create_partition(directory, study=None, progress=SILENT):
    return load_dataset(directory).create_partition(study or glaucofed.Study(), progress)


def get_files_by_split(partition, trial=None):
    samples_by_split = partition.get_split(trial or Trial()).samples_by_split
    return {name: {str(sample.entry.file) for sample in samples} for name, samples in samples_by_split.items()}


def run_study(directory, output_directory, progress=SILENT, **settings):
    """Train one step on the sites in the parent of `directory`."""
    study = create_test_study(arms=["federated"], federation={"rounds": 1}, training={"steps_per_round": 1}, **settings)
    return glaucofed.simulate(directory.parent, output_directory, study=study, progress=progress)


def get_core_model_path(outcome, trial_name=""):
    return outcome.directory / "models" / trial_name / "core.safetensors"


def read_split_table(outcome, site_name="site", trial_name=""):
    return pd.read_csv(outcome.directory / "sites" / site_name / trial_name / "splits.csv")


def read_files_by_split(outcome, site_name="site", trial_name=""):
    table = read_split_table(outcome, site_name, trial_name)
    return {split: set(table.loc[table["split"] == split, "file"]) for split in ("train", "validation", "test")}
