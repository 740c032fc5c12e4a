"""The layout of a run directory, and the checks that tie it to one study on one set of data."""

import hashlib
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from glaucofed_common.core.enums import Arm
from glaucofed_common.core.errors import GlaucofedError, format_list
from glaucofed_common.core.progress import SILENT, Progress
from glaucofed_common.core.schema import ImmutableModel, flatten_nested, merge_nested
from glaucofed_common.core.state import Weights
from glaucofed_common.core.storage import acquire_exclusive_lock, write_atomically
from glaucofed_common.models.card import ModelCard
from glaucofed_common.settings.migrations import IMPLIED_BY_VERSION_1, describe_differences, resolve_stored_study
from glaucofed_common.settings.study import Study
from glaucofed_common.settings.trials import Trial

_RECORDED_PACKAGES = ("glaucofed", "flwr", "torch", "timm", "numpy", "pillow", "opencv-python-headless")
_CONFLICT_HINT = "Choose another --out, or delete that directory."


class Manifest(ImmutableModel):
    """`run.json`: the inputs that identify a run."""

    format_version: Literal[1, 2] = 2
    run: str
    study: Study
    data: Mapping[str, str]
    """A fingerprint of each site's images, labels and split, by site name. Empty in a deployed study."""
    initial_weights: str
    """A digest of the initial weights."""
    versions: Mapping[str, str]
    device: str
    prior_model: ModelCard | None = Field(None, exclude_if=lambda card: card is None)
    """The card of the initial or evaluated model."""
    hospitals: tuple[str, ...] = Field((), exclude_if=lambda names: not names)
    """In a deployed study of several trials, the sites that it began with. No other site can join."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_version_1(cls, values: Any) -> Any:
        return merge_nested({"study": IMPLIED_BY_VERSION_1}, values) if values.get("format_version") == 1 else values


class _SweepManifest(ImmutableModel):
    format_version: Literal[1] = 1
    runs: tuple[str, ...]


@dataclass(frozen=True)
class RunDirectory:
    """The output directory of a study, or of a sweep with one subdirectory for each study."""

    path: Path

    @property
    def manifest_path(self) -> Path:
        return self.path / "run.json"

    @property
    def study_path(self) -> Path:
        return self.path / "study.toml"

    @property
    def summary_path(self) -> Path:
        return self.path / "summary.json"

    @property
    def results_path(self) -> Path:
        return self.path / "results.csv"

    @property
    def report_path(self) -> Path:
        return self.path / "report.html"

    @property
    def costs_path(self) -> Path:
        return self.path / "costs.json"

    @property
    def sweep_path(self) -> Path:
        return self.path / "sweep.json"

    @property
    def generated_data_directory(self) -> Path:
        return self.path / "synthetic-hospitals"

    @property
    def sites_directory(self) -> Path:
        return self.path / "sites"

    @property
    def is_untrained_deployed_run(self) -> bool:
        """Whether this holds a deployed run that stopped before training, whose settings may still change."""
        is_deployed = self.manifest_path.exists() and not self.load_manifest().data
        has_trained = self.costs_path.exists() or any(self.get_models_directory(Trial()).rglob("core.*"))
        return is_deployed and not has_trained

    def get_models_directory(self, trial: Trial) -> Path:
        """Return the directory of the shared models and the records of `trial`.

        Args:
            trial: One of the study's trials.
        """
        return self.path / "models" / trial.name

    def get_model_path(self, trial: Trial, arm: Arm) -> Path:
        """Return the path of the shared model of `arm` in `trial`. The federated arm's model is the core model.

        Args:
            trial: One of the study's trials.
            arm: The arm that trained the model.
        """
        return self.get_models_directory(trial) / f"{Arm.CORE if arm == Arm.FEDERATED else arm}.safetensors"

    def get_trial_record_path(self, trial: Trial) -> Path:
        """Return the path of the `TrialRecord`, which exists once `trial` has finished.

        Args:
            trial: One of the study's trials.
        """
        return self.get_models_directory(trial) / "trial.json"

    def get_descriptions_path(self, trial: Trial) -> Path:
        """Return the path of the site descriptions received in `trial`.

        Args:
            trial: One of the study's trials.
        """
        return self.get_models_directory(trial) / "hospitals.json"

    def get_site_directory(self, site_name: str) -> Path:
        """Return the directory of the files that the site `site_name` writes in a simulation.

        Args:
            site_name: The name of a simulated site.
        """
        return self.sites_directory / site_name

    def load_manifest(self) -> Manifest:
        """Read `run.json`, which must exist."""
        return Manifest.load_json(self.manifest_path)

    def list_run_paths(self) -> list[Path]:
        """Return the subdirectories of a sweep, or else only this directory."""
        if not self.sweep_path.exists():
            return [self.path]
        return [self.path / name for name in _SweepManifest.load_json(self.sweep_path).runs]

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Return a context that excludes other processes from this directory.

        Raises:
            GlaucofedError: On entry, if another process holds the lock.
        """
        return acquire_exclusive_lock(
            self.path / ".lock", f"Another glaucofed is working in {self.path}. Wait for it, or stop it."
        )

    def resolve_study(self, study: Study, progress: Progress = SILENT) -> Study:
        """Return the study to run in this directory.

        An existing run takes the unspecified settings from its `run.json`, so that the same command still resumes it
        after a release has changed a default.

        Args:
            study: The requested study.
            progress: Receives a note that lists the settings taken from the run.

        Raises:
            GlaucofedError: As `validate_study` does.
        """
        resolved = resolve_stored_study(study, self.load_manifest().study) if self.manifest_path.exists() else study
        self.validate_study(resolved)
        if differences := describe_differences(resolved, study):
            progress.note(f"{self.path} keeps its own settings: {differences}. For the defaults, choose another --out.")
        return resolved

    def validate_study(self, study: Study) -> None:
        """Check that this directory is unused or already belongs to a study.

        Args:
            study: The study that it must belong to.

        Raises:
            GlaucofedError: If it holds a study with other settings, or unrelated files.
        """
        if not self.manifest_path.exists():
            self._validate_unused(self.manifest_path)
            return
        stored = flatten_nested(self.load_manifest().study.model_dump(mode="json"))
        requested = flatten_nested(study.model_dump(mode="json"))
        changes = [
            f"{key} is {stored.get(key)} there, and {requested.get(key)} here"
            for key in requested | stored
            if stored.get(key) != requested.get(key)
        ]
        if changes:
            raise GlaucofedError(f"{self.path} holds a different study:{format_list(changes)}\n{_CONFLICT_HINT}")

    def validate_prior_model(self, card: ModelCard | None) -> None:
        """Check that an existing run has the same initial or evaluated model.

        Args:
            card: The card of the current command's model, or None if it has none.

        Raises:
            GlaucofedError: If the run has another model, or only one of the two has a model.
        """
        if self.manifest_path.exists() and (stored_card := self.load_manifest().prior_model) != card:
            source = f"a model of run {stored_card.provenance.run}" if stored_card else "no model file"
            raise GlaucofedError(
                f"{self.path} holds a run that began from other weights: {source}. To continue it, repeat its "
                f"command with the same model. {_CONFLICT_HINT}"
            )

    def initialize_run(
        self,
        study: Study,
        data_fingerprints: Mapping[str, str],
        initial_weights: Weights,
        device: str,
        run_id: str | None = None,
        *,
        prior_model: ModelCard | None = None,
        site_names: Sequence[str] = (),
    ) -> str:
        """Write the manifest of a new run, or check the inputs against that of an existing run.

        Args:
            study: The study's settings.
            data_fingerprints: The fingerprint of each site's data, by site name.
            initial_weights: The weights that training starts from.
            device: A description of the device, for the report.
            run_id: The id of a new run. By default it is a hash of `study`, the fingerprints and the weights.
            prior_model: The value of `Manifest.prior_model` in a new run.
            site_names: The value of `Manifest.hospitals` in a new run.

        Returns:
            The run's id.

        Raises:
            GlaucofedError: If the directory holds unrelated files, or a run with other settings, data or weights.
        """
        self.validate_study(study)
        weights_digest = hashlib.sha256(initial_weights.data).hexdigest()[:32]
        if self.manifest_path.exists():
            manifest = self.load_manifest()
            self._validate_inputs(manifest, data_fingerprints, weights_digest)
        else:
            hash_input = ascii((study.to_toml(), sorted(data_fingerprints.items()), weights_digest))
            manifest = Manifest(
                run=run_id or hashlib.sha256(hash_input.encode()).hexdigest()[:16],
                study=study,
                data=data_fingerprints,
                initial_weights=weights_digest,
                versions={"python": platform.python_version()} | {name: version(name) for name in _RECORDED_PACKAGES},
                device=device,
                prior_model=prior_model,
                hospitals=tuple(site_names),
            )
            manifest.save_json(self.manifest_path, private=False)
        write_atomically(self.study_path, study.to_toml(), private=False)
        return manifest.run

    def initialize_sweep(self, run_names: Sequence[str]) -> None:
        """Write the manifest of a sweep. An existing sweep may gain runs, such as more seeds, but not lose any.

        Args:
            run_names: The subdirectory name of each run.

        Raises:
            GlaucofedError: If the directory holds unrelated files, or a sweep with a run that is not in `run_names`.
        """
        if not self.sweep_path.exists():
            self._validate_unused(self.sweep_path)
        elif missing := [name for name in _SweepManifest.load_json(self.sweep_path).runs if name not in run_names]:
            raise GlaucofedError(f"{self.path} holds a different sweep, with:{format_list(missing)}\n{_CONFLICT_HINT}")
        _SweepManifest(runs=tuple(run_names)).save_json(self.sweep_path, private=False)

    def iterate_sweep(self, studies: Mapping[str, Study], progress: Progress) -> Iterator[tuple[str, Self]]:
        """Validate every run directory, write the sweep's manifest, and yield each study's name and directory.

        Args:
            studies: The studies, by the names of their run directories.
            progress: Receives a note before each study.

        Raises:
            GlaucofedError: As `validate_study` and `initialize_sweep` do.
        """
        directories = {name: type(self)(self.path / name) for name in studies}
        for name, directory in directories.items():
            directory.resolve_study(studies[name])
        self.initialize_sweep(list(studies))
        for number, (name, directory) in enumerate(directories.items(), start=1):
            progress.note(f"\nStudy {number} of {len(studies)}: {name}")
            yield name, directory

    def reset_untrained_run(self) -> None:
        """Delete the manifest and the site descriptions of a run that has trained nothing.

        Raises:
            GlaucofedError: If another process is using the directory.
        """
        with self.acquire_lock():
            descriptions_path = self.get_descriptions_path(Trial())
            for path in (*descriptions_path.parent.rglob(descriptions_path.name), self.study_path, self.manifest_path):
                path.unlink(missing_ok=True)
            for directory in (*descriptions_path.parent.glob("*/"), descriptions_path.parent):
                with suppress(FileNotFoundError):
                    directory.rmdir()

    def _validate_inputs(self, manifest: Manifest, data_fingerprints: Mapping[str, str], weights_digest: str) -> None:
        site_names = sorted({*data_fingerprints, *manifest.data})
        if changed_sites := [name for name in site_names if data_fingerprints.get(name) != manifest.data.get(name)]:
            raise GlaucofedError(
                f"{self.path} holds a study on other data: {', '.join(changed_sites)} changed. Their images, labels, "
                "split or --test-only differ. A split can change if the state directory was lost or the data directory "
                f"was moved. Restore those to continue this run. {_CONFLICT_HINT}"
            )
        if weights_digest != manifest.initial_weights:
            raise GlaucofedError(f"{self.path} holds a study that began from other weights. {_CONFLICT_HINT}")

    def _validate_unused(self, manifest_path: Path) -> None:
        """Allow only hidden files, the demo's generated data, and a partially written `manifest_path`."""
        entries = (entry for entry in self.path.glob("*") if not entry.name.startswith((".", manifest_path.name)))
        if self.path.is_file() or any(entry != self.generated_data_directory for entry in entries):
            raise GlaucofedError(
                f"{self.path} holds other files, and is not this study's directory. Choose another --out."
            )
