"""Studies and sweeps on one machine, with one subdirectory of the data directory for each site."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path

from flwr.clientapp import ClientApp

from glaucofed_client.compute.device import STUDY_MEMORY_HINT, select_device, translate_memory_errors
from glaucofed_client.data.roles import SiteRole
from glaucofed_client.federation.app import SiteProvider, create_client_app
from glaucofed_client.federation.context import SiteContext
from glaucofed_client.labels.layout import Layout
from glaucofed_client.privacy.batch_secrets import store_seeded_batch_secret
from glaucofed_common.core.enums import Engine
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.output_guards import check_outside_data
from glaucofed_common.core.progress import SILENT, Progress
from glaucofed_common.models.card import RunContext
from glaucofed_common.models.classifier import resolve_model_name
from glaucofed_common.models.starting_point import StartingPoint
from glaucofed_common.settings.machine import Machine
from glaucofed_common.settings.study import Study
from glaucofed_common.settings.trials import Trial
from glaucofed_common.training.monitoring import monitor_runs
from glaucofed_server.federation.app import Coordinator
from glaucofed_server.federation.membership import Membership
from glaucofed_server.reporting.outcome import Outcome, Sweep
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_server.runs.summary import Summary
from glaucofed_simulations.baselines.matrix import add_matrix
from glaucofed_simulations.baselines.pooled import PooledBaselines
from glaucofed_simulations.engines.in_process import InProcessGrid, assign_node_ids, get_site_index
from glaucofed_simulations.engines.ray import open_ray_grid, require_ray
from glaucofed_simulations.sites import SiteLoader, discover_sites, load_sites, plan_trials, validate_test_only_names


@dataclass(frozen=True)
class Simulation:
    """Runs the ServerApp and the ClientApp of a deployment on a simulated grid.

    Args:
        data_directory: Holds one directory for each site.
        machine: The device, initial weights, cache and state settings.
        progress: Receives notes and progress updates.
        subgroups: The label-sheet columns to report results by.
        engine: Runs the sites in this process or on Ray actors.
        test_only_names: The sites that only test the shared models, on all their patients.
        use_tensorboard: Whether each round's metrics are written for TensorBoard too.
    """

    data_directory: Path
    machine: Machine
    progress: Progress
    subgroups: Sequence[str] = ()
    engine: Engine = Engine.IN_PROCESS
    test_only_names: Collection[str] = ()
    use_tensorboard: bool = False

    @cached_property
    def _starting_point(self) -> StartingPoint:
        return StartingPoint.from_paths(self.machine.weights, self.machine.initial_model)

    def run_study(self, output_directory: Path, study: Study) -> Outcome:
        """Run or resume one study, and write its tables and report.

        Args:
            output_directory: The run directory.
            study: The study's settings.

        Raises:
            GlaucofedError: If the data, settings or output directory are invalid, or training fails.
        """
        return self._execute_study(
            self._validate_directories(output_directory, study), RunDirectory(output_directory), study
        )

    def run_sweep(self, output_directory: Path, studies: Mapping[str, Study]) -> Sweep:
        """Run or resume several studies, and write their comparison.

        Args:
            output_directory: Receives one run directory for each study.
            studies: The studies, by the names of their run directories.

        Raises:
            GlaucofedError: As `run_study`. Every backbone and run directory is validated before the first study.
        """
        layouts = self._validate_directories(output_directory, next(iter(studies.values())))
        for study in studies.values():
            resolve_model_name(study.backbone)
            self._starting_point.validate_study(study)
        outcomes = {
            name: self._execute_study(layouts, run_directory, studies[name])
            for name, run_directory in RunDirectory(output_directory).iterate_sweep(studies, self.progress)
        }
        return Sweep(output_directory, outcomes).write_outputs()

    def _validate_directories(self, output_directory: Path, study: Study) -> dict[Path, Layout]:
        """Return each selected site's layout, after checking that nothing will be written into a data directory."""
        layouts = discover_sites(self.data_directory, self.subgroups, study.hospitals)
        validate_test_only_names(self.test_only_names, [directory.name for directory in layouts])
        output_paths = {
            "--out": output_directory,
            "GLAUCOFED_CACHE": self.machine.cache,
            "GLAUCOFED_STATE": self.machine.state,
        }
        for option, output_path in output_paths.items():
            check_outside_data(output_path, (self.data_directory, *layouts), option)
        return layouts

    def _execute_study(self, layouts: Mapping[Path, Layout], run_directory: RunDirectory, study: Study) -> Outcome:
        initial_card = self._starting_point.card
        run_directory.validate_prior_model(initial_card)
        study = run_directory.resolve_study(study, self.progress)
        if self.engine == Engine.RAY:
            require_ray()
        if study.privacy.epsilon and not find_spec("opacus"):
            raise GlaucofedError(
                "Differential privacy needs Opacus. In the project's directory, run: pip install '.[privacy]'"
            )
        device = select_device(self.machine)
        initial_weights = self._starting_point.create_weights(study)
        roles = {path.name: SiteRole(path.name in self.test_only_names, prior_model=initial_card) for path in layouts}
        with (
            run_directory.acquire_lock(),
            monitor_runs(lambda: [run_directory.path], use_tensorboard=self.use_tensorboard),
        ):
            sites, site_loaders = load_sites(layouts, roles, study, run_directory, self.machine, self.progress)
            if run_directory.manifest_path.exists():
                self.progress.note(f"{run_directory.path} exists: finished work in it is kept.")
            trials = plan_trials(sites, study, self.progress)
            fingerprints = {site.name: site.partition.compute_fingerprint() for site in sites}
            run_id = run_directory.initialize_run(
                study, fingerprints, initial_weights, str(device), prior_model=initial_card
            )
            run_directory.sites_directory.mkdir(mode=0o700, exist_ok=True)
            if study.federation.secure_aggregation:
                for site in sites:
                    store_seeded_batch_secret(site.run_directory, study.seed)
            is_synthetic = any(layout.synthetic for layout in layouts.values())
            context = RunContext(run=run_id, study=study, synthetic=is_synthetic, initial_model=initial_card)
            baselines = PooledBaselines(sites, initial_weights, run_directory, self.progress)
            self.progress.note(f"Protocol {study.protocol}: {study.backbone} at {study.input_size} px on {device}.")
            coordinator = Coordinator(
                context=context,
                trials=trials,
                membership=Membership(assign_node_ids(site.name for site in sites)),
                initial_weights=initial_weights,
                run_directory=run_directory,
                progress=self.progress,
                train_pooled_arms=baselines.train_arms,
                on_finish=partial(_save_summary, context, trials, baselines),
            )
            with self._open_grid(sites, site_loaders) as grid, translate_memory_errors(STUDY_MEMORY_HINT):
                coordinator.create_server_app()(grid, grid.create_context(0))
            return Outcome.from_directory(run_directory.path).write_outputs()

    def _open_grid(
        self, sites: Sequence[SiteContext], site_loaders: Sequence[SiteLoader]
    ) -> AbstractContextManager[InProcessGrid]:
        if self.engine == Engine.RAY:
            create_app = partial(_create_actor_app, tuple(site_loaders))
            return open_ray_grid(create_app, len(sites), cpu_only=self.machine.device == "cpu")

        def create_provider(site: SiteContext) -> SiteProvider:
            return SiteProvider(site.name, site.run_directory, self.progress, lambda _: site)

        return nullcontext(InProcessGrid(_create_routing_app([create_provider(site) for site in sites]), len(sites)))


def _create_routing_app(providers: Sequence[SiteProvider]) -> ClientApp:
    return create_client_app(lambda node_context: providers[get_site_index(node_context)])


def _create_actor_app(site_loaders: Sequence[SiteLoader]) -> ClientApp:
    """A Ray actor can receive any site's messages, so it loads each site on first use."""

    def create_provider(loader: SiteLoader) -> SiteProvider:
        get_context = cache(loader.load_context)
        return SiteProvider(loader.site.name, loader.run_directory, SILENT, lambda _: get_context())

    return _create_routing_app([create_provider(loader) for loader in site_loaders])


def _save_summary(context: RunContext, trials: Sequence[Trial], baselines: PooledBaselines, summary: Summary) -> None:
    """Add the results that only a simulation has: statistics without disclosure control, and the matrix."""
    study, sites = context.study, baselines.sites
    if study.exact_report:
        results = {site.name: site.compute_results(trials, site.restrict_arms(study).arms, 1) for site in sites}
        summary = summary.model_copy(update={"findings": results})
    add_matrix(summary, sites, baselines.progress).save_json(baselines.run_directory.summary_path)
