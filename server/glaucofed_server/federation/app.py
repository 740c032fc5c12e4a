"""The Flower ServerApp: every trial of a study, from the initial weights to the summary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from glaucofed_common.core.enums import POOLED, Arm
from glaucofed_common.core.progress import Progress
from glaucofed_common.core.state import Weights
from glaucofed_common.models.card import RunContext
from glaucofed_common.models.model_file import read_weights
from glaucofed_common.settings.trials import Trial, get_final_trials, get_shared_arms
from glaucofed_common.training.callbacks import Callback
from glaucofed_common.wire import requests
from glaucofed_common.wire.replies import Done, Trained
from glaucofed_server.federation.final_model import train_final_model
from glaucofed_server.federation.membership import Membership
from glaucofed_server.federation.rounds import FederatedTraining, compute_quorum
from glaucofed_server.federation.site_pool import SitePool
from glaucofed_server.federation.summaries import collect_summary
from glaucofed_server.runs.costs import CostTracker
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_server.runs.summary import Summary, TrainingsByArm, TrialRecord


@dataclass(frozen=True, kw_only=True)
class Coordinator:
    """The server's side of one study, in simulation and in deployment. It resumes from `run_directory`."""

    context: RunContext
    trials: Sequence[Trial]
    membership: Membership
    initial_weights: Weights
    run_directory: RunDirectory
    progress: Progress
    train_pooled_arms: Callable[[RunContext, CostTracker], TrainingsByArm] = field(default=lambda *_: {})
    """Trains the arms that need images from several sites, which only a simulation can do."""
    check_sites: Callable[[SitePool], None] = field(default=lambda _: None)
    """Receives the sites of the first trial before it runs, and raises `GlaucofedError` to stop the study."""
    on_finish: Callable[[Summary], None]
    """Receives the summary, and is responsible for saving it."""
    callbacks: Sequence[Callback] = ()
    """Observe the training of each trial's core model."""

    def create_server_app(self) -> ServerApp:
        """Return an app that runs the study when it is called with a Grid, and raises `GlaucofedError` on failure."""
        app = ServerApp()

        @app.main()
        def main(grid: Grid, _: Context) -> None:
            self.on_finish(self._run_study(grid))

        return app

    def _run_study(self, grid: Grid) -> Summary:
        cost_tracker, records = CostTracker(self.run_directory.costs_path), []
        for trial_number, trial in enumerate(self.trials, start=1):
            sites = self._connect_sites(grid, cost_tracker, trial)
            if trial_number == 1:
                self.check_sites(sites)
            if trial.unseen not in (None, *sites.site_names):
                continue  # The trial's only test site was removed.
            record_path = self.run_directory.get_trial_record_path(trial)
            if not record_path.exists():
                if trial.name:
                    self.progress.note(f"Trial {trial_number} of {len(self.trials)}: {trial.name}")
                self._run_trial(sites, cost_tracker).save_json(record_path, private=False)
            elif trial.fold and self.context.study.core_arm not in (None, *self.context.study.arms):
                self._test_models(sites)  # Earlier versions stored no out-of-fold scores of such a core model.
            records.append(TrialRecord.load_json(record_path))
        final_record = None
        for trial in get_final_trials(self.context.study):
            self.progress.note("The final model trains on all patients.")
            training_sites = self._connect_sites(grid, cost_tracker, trial).exclude_test_only_sites()
            with cost_tracker.track_stage("final"):
                training = self._create_core_training(training_sites, Arm.FEDERATED)
                fold_records = [record.core for record in records if record.core]
                final_record = train_final_model(training, fold_records, self.initial_weights)
        return collect_summary(sites, records, self.run_directory).model_copy(update={"final_model": final_record})

    def _connect_sites(self, grid: Grid, cost_tracker: CostTracker, trial: Trial) -> SitePool:
        """Wait until enough sites have joined. Only a deployed study of one trial lets the others join in any round."""
        study, trials = self.context.study, (*self.trials, *get_final_trials(self.context.study))
        sites = SitePool(
            grid,
            self.membership,
            cost_tracker,
            self.context.with_trial(trial),
            self.run_directory.get_descriptions_path(trial),
            includes_test_only=bool(get_shared_arms(study)),
            trials=trials,
        )
        needs_quorum_only = self.membership.can_start_with_quorum and len(trials) == 1
        while rejections := sites.fetch_decisions():
            site_names = (sites.exclude_test_only_sites() if needs_quorum_only else sites).site_names
            rejections = {name: rejection for name, rejection in rejections.items() if name in site_names}
            required_count = compute_quorum(study, len(site_names)) if needs_quorum_only else len(site_names)
            if not rejections or (missing_count := required_count - len(site_names) + len(rejections)) <= 0:
                break
            requirement = f"The study needs {required_count} of {len(site_names)} hospitals to begin"
            sites.wait_for_retry(requirement, rejections, missing_count)
        return sites.inherit_synthetic_flag()

    def _create_core_training(self, sites: SitePool, arm: Arm) -> FederatedTraining:
        return FederatedTraining(sites.context, arm, sites, self.run_directory, self.progress, self.callbacks)

    def _run_trial(self, sites: SitePool, cost_tracker: CostTracker) -> TrialRecord:
        context = sites.context
        study, trial = context.study, context.trial
        training_sites = sites.exclude_test_only_sites()
        if trial.unseen:
            training_sites = training_sites.select_sites(trial.get_training_sites(sites.site_names))
        core_record, trainings = None, {}
        if study.core_arm:
            with cost_tracker.track_stage(study.core_arm):
                core_sites = sites.select_sites([trial.core]) if trial.core else training_sites
                training = self._create_core_training(core_sites, study.core_arm)
                core_record = training.train_core_model(self.initial_weights)
            trainings[study.core_arm] = {POOLED: core_record.training}
        if study.core_arm and Arm.FINETUNED in study.arms:
            self.progress.stage("Each hospital fine-tunes the core model.")
            with cost_tracker.track_stage(Arm.FINETUNED):
                weights, card = read_weights(self.run_directory.get_model_path(trial, study.core_arm))
                finetune_request = requests.Finetune(context=context, array=weights, card=card)
                trainings[Arm.FINETUNED] = training_sites.broadcast_request(finetune_request, Trained)
        if Arm.LOCAL in study.arms:
            self.progress.stage("Each hospital trains alone.")
            with cost_tracker.track_stage(Arm.LOCAL):
                local_request = requests.TrainLocal(context=context, array=self.initial_weights)
                trainings[Arm.LOCAL] = training_sites.broadcast_request(local_request, Trained)
        all_trainings = {**trainings, **self.train_pooled_arms(context, cost_tracker)}

        self.progress.stage("Testing every model on the held-out patients.")
        with cost_tracker.track_stage("testing"):
            self._test_models(sites)
        return TrialRecord(trial=trial, hospitals=sites.descriptions, core=core_record, trainings=all_trainings)

    def _test_models(self, sites: SitePool) -> None:
        """Have the sites score the server's models, and then their own."""
        context = sites.context
        study, trial = context.study, context.trial
        for arm in (arm for arm in get_shared_arms(study) if arm in (Arm.CENTRALIZED, study.core_arm)):
            weights, card = read_weights(self.run_directory.get_model_path(trial, arm))
            request = requests.ScoreTestSet(context=context, array=weights, card=card)
            sites.select_sites(trial.get_test_sites(sites.site_names)).broadcast_request(request, Done)
        sites.broadcast_request(requests.FinishTrial(context=context), Done)
