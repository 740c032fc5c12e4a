"""The arms that train on several sites' data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from glaucofed_client.federation.context import SiteContext
from glaucofed_client.training.standalone import StandaloneTraining
from glaucofed_common.core.enums import POOLED, Arm
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.state import Weights
from glaucofed_common.models.card import RunContext
from glaucofed_common.models.model_file import read_weights
from glaucofed_common.wire.replies import Trained
from glaucofed_server.runs.costs import CostTracker
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_server.runs.summary import TrainingsByArm
from glaucofed_simulations.baselines.classical import run_classical_arm

_POOLED_ARMS = (Arm.CENTRALIZED, Arm.MERGED, Arm.SVM, Arm.FOREST)


@dataclass(frozen=True)
class PooledBaselines:
    """Has direct access to every site, which a deployed coordinator does not have.

    Args:
        sites: Every simulated site.
        initial_weights: The weights that the centralized arm starts from.
        run_directory: Holds the core and centralized models.
        progress: Receives progress updates.
    """

    sites: Sequence[SiteContext]
    initial_weights: Weights
    run_directory: RunDirectory
    progress: Progress

    def train_arms(self, context: RunContext, cost_tracker: CostTracker) -> TrainingsByArm:
        """Train the study's centralized, merged, SVM and forest arms.

        Args:
            context: The study and the trial.
            cost_tracker: Records the duration of each arm.
        """
        trainings: dict[Arm, dict[str, Trained]] = {}
        for arm in (arm for arm in context.study.arms if arm in _POOLED_ARMS):
            with cost_tracker.track_stage(arm):
                if arm == Arm.CENTRALIZED:
                    trainings[arm] = {POOLED: self._train_centralized(context)}
                elif arm == Arm.MERGED:
                    trainings[arm] = self._train_merged(context)
                else:
                    self.progress.note(f"Training the {arm}.")
                    trainings[arm] = {POOLED: run_classical_arm(context, arm, self.sites)}
        return trainings

    @property
    def _training_sites(self) -> list[SiteContext]:
        return [site for site in self.sites if not site.role.is_test_only]

    def _train_centralized(self, context: RunContext) -> Trained:
        splits = [site.get_split(context.trial) for site in self._training_sites if site.name != context.trial.unseen]
        trainer = self.sites[0].get_trainer(context)
        output_directory = self.run_directory.get_models_directory(context.trial)
        training = StandaloneTraining(context, Arm.CENTRALIZED, trainer, splits, output_directory, self.progress)
        return training.train_from_initial(self.initial_weights)

    def _train_merged(self, context: RunContext) -> dict[str, Trained]:
        """Fine-tune the core model at each site, on its training set together with the core site's."""
        (core_site,) = (site for site in self.sites if site.name == context.trial.core)
        # Only a site's own validation set selects its round and threshold.
        core_split = replace(core_site.get_split(context.trial), validation=())
        core_weights, core_card = read_weights(self.run_directory.get_model_path(context.trial, Arm.CORE))
        trainings = {}
        for site in self._training_sites:
            training = site.create_standalone_training(context, Arm.MERGED, [] if site is core_site else [core_split])
            trainings[site.name] = training.finetune_model(core_weights, core_card)
        return trainings
