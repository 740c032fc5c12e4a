"""The ServerApp and the ClientApp that `flwr run` loads for a simulated study."""

import logging
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from glaucofed.api.studies import load_settings
from glaucofed.terminal import TerminalProgress
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.settings.machine import Machine
from glaucofed_common.settings.sweeps import expand_sweep
from glaucofed_simulations.flower_run import FlowerSimulation, create_simulated_client_app

# glaucofed's own commands silence this logger, but `flwr run` reports a failed run through it.
logging.getLogger("flwr").setLevel(logging.WARNING)

server_app = ServerApp()
client_app = create_simulated_client_app()


class _RunConfig(ImmutableModel):
    """The options of `simulate`. An empty path is not set, because a run configuration has no null value."""

    data: str
    out: str
    study: str = ""
    weights: str = ""
    device: str = "auto"
    tensorboard: bool = False


@server_app.main()
def _run_simulation(grid: Grid, context: Context) -> None:
    config = _RunConfig.from_mapping(context.run_config, "--run-config")
    for key, path in {"data": config.data, "out": config.out, "study": config.study, "weights": config.weights}.items():
        if (path or key in ("data", "out")) and not Path(path).is_absolute():
            raise GlaucofedError(
                f"{key} is {path!r}, but the SuperLink has its own working directory. Give an absolute path in "
                "--run-config."
            )
    studies, terminal = expand_sweep(load_settings(config.study, {})), TerminalProgress()
    machine = Machine(device=config.device, weights=Path(config.weights) if config.weights else None)
    simulation = FlowerSimulation(Path(config.data), machine, terminal, use_tensorboard=config.tensorboard, grid=grid)
    if "" in studies:
        terminal.show_outcome(simulation.run_study(Path(config.out), studies[""]))
    else:
        terminal.show_outcome(simulation.run_sweep(Path(config.out), studies))
