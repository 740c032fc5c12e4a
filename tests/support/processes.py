"""A federation of real processes on loopback, driven through the command line."""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from pathlib import Path

import tomli_w

from glaucofed_client.privacy.batch_secrets import BATCH_SECRET_FILE
from glaucofed_client.runtime.state_directory import StateDirectory
from glaucofed_server.runtime.coordinator_directory import CoordinatorDirectory
from support.studies import create_test_study

DEPLOYED_SETTINGS = {"arms": ["local", "federated", "finetuned"]}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=180, describe_failure=lambda: ""):
    """Poll `condition` and return its first true value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, describe_failure()
        time.sleep(0.05)
    return value


class Process:
    """A `glaucofed` command in a new interpreter and a new session.

    Args:
        log_path: Receives standard output and standard error.
        arguments: The command's arguments.
        patch: Python code to run before the command, to inject a fault.
        prefix: A command that wraps the interpreter, such as `ip netns exec`.
        environment: Additional environment variables.
    """

    def __init__(self, log_path, *arguments, patch="", prefix=(), **environment):
        self.log_path = log_path
        log_path.write_bytes(b"")
        code = f"{patch}\nfrom glaucofed.cli import main\nmain()"
        environment = os.environ | {"OMP_NUM_THREADS": "1", "NO_PROXY": "*"} | environment
        self.pid = self._start_process(code, [*map(str, arguments)], prefix, environment)

    def _start_process(self, code, arguments, prefix, environment):
        with self.log_path.open("wb") as log:
            self.popen = subprocess.Popen(
                [*prefix, sys.executable, "-c", code, *arguments],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )
        return self.popen.pid

    @property
    def exit_code(self):
        """None while the process is running."""
        return self.popen.poll()

    @property
    def output(self):
        return self.log_path.read_text()

    @property
    def has_orphans(self):
        """Whether any process remains in the group of a command that has exited."""
        try:
            os.killpg(self.pid, 0)
        except ProcessLookupError:
            return False
        return True

    def wait_for_output(self, text, count=1):
        wait_until(
            lambda: self.output.count(text) >= count or self.exit_code is not None, describe_failure=lambda: self.output
        )
        assert self.output.count(text) >= count, self.output
        return self

    def wait_for_exit(self, exit_code=0, timeout=400):
        """Return the output, after checking the exit code and that there is no traceback."""
        wait_until(lambda: self.exit_code is not None, timeout, lambda: self.output)
        assert self.exit_code == exit_code, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def send_signal(self, number):
        # After an exit, the process id may belong to another process.
        if self.exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
        return self

    def kill_and_wait(self):
        self.send_signal(signal.SIGKILL)
        wait_until(lambda: self.exit_code is not None)


class ForkedProcess(Process):
    """A `Process` that starts quickly, as a fork of a server that has imported `support.preload`.

    `patch` therefore runs after those imports, and `prefix` is not supported.
    """

    def _start_process(self, code, arguments, prefix, environment):
        assert not prefix
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pytest", "support.preload"])
        self._process = context.Process(target=_run_forked_command, args=(code, arguments, environment, self.log_path))
        self._process.start()
        return self._process.pid

    @property
    def exit_code(self):
        return self._process.exitcode


def _run_forked_command(code, arguments, environment, log_path):
    os.setsid()
    with log_path.open("wb") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["glaucofed", *arguments]
    exec(code, {})


class Deployment:
    """A coordinator and its sites, with all their files under `directory`. `close` kills every process it started."""

    def __init__(self, directory, host="127.0.0.1", process_type=Process):
        self.directory, self.coordinator_directory, self.port = directory, directory / "coordinator", find_free_port()
        self.processes, self.data_directories, self.clients = [], {}, {}
        self.prefixes = {}
        """The `prefix` of each site's commands by its name, and of the coordinator's under None."""
        self._process_type, self._study_overrides = process_type, {}
        CoordinatorDirectory(self.coordinator_directory).initialize_federation(host, self.port)

    def get_kit_path(self, name):
        return self.directory / f"{name}.kit"

    def get_state_directory(self, name):
        return self.directory / f"state-{name}"

    def enroll_site(self, data_directory, cache_directory=None):
        """Do the work of `server add-site`, `client enroll` and `server register` in this process.

        If `cache_directory` is given, the site starts with a copy of its crops, and need not compute them.
        """
        name = data_directory.name
        self.data_directories[name] = data_directory
        coordinator = CoordinatorDirectory(self.coordinator_directory)
        coordinator.add_site(name, self.get_kit_path(name))
        state_directory = StateDirectory(self.get_state_directory(name))
        state_directory.create_missing_files()
        coordinator.register_key(name, state_directory.public_key_path)
        if cache_directory:
            shutil.copytree(cache_directory / "crops", state_directory.path / "crops")

    def edit_policy(self, name, **settings):
        path = StateDirectory(self.get_state_directory(name)).policy_path
        path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | settings))

    def allow_small_groups(self):
        """Set `smallest_group = 1` at the enrolled sites and in later studies, so that small sites can run a study."""
        self._study_overrides["smallest_group"] = 1
        for name in self.data_directories:
            self.edit_policy(name, smallest_group=1)

    def start_command(self, *arguments, **options):
        log_path = self.directory / f"{len(self.processes)}-{Path(arguments[1]).name}.log"
        self.processes.append(self._process_type(log_path, *arguments, **options))
        return self.processes[-1]

    def start_client_command(self, subcommand, name, *, kit_path=None, data_directory=None, **options):
        arguments = (
            kit_path or self.get_kit_path(name),
            *("--data", data_directory or self.data_directories[name]),
            *("--state", self.get_state_directory(name)),
        )
        return self.start_command("client", subcommand, *arguments, prefix=self.prefixes.get(name, ()), **options)

    def start_server_command(self, subcommand, *arguments, **options):
        prefix = self.prefixes.get(None, ())
        return self.start_command(
            "server", subcommand, self.coordinator_directory, *arguments, prefix=prefix, **options
        )

    def start_clients(self, *names, **options):
        for name in names:
            self.clients[name] = self.start_client_command("start", name, **options)

    def start_server(self, **options):
        self.server = self.start_server_command("start", **options).wait_for_output("Serving")

    def start_study(self, run_name, *arguments, study=None, **options):
        study = study or create_test_study(**DEPLOYED_SETTINGS, federation={"secure_aggregation": True})
        study_path = self.directory / f"{run_name}.toml"
        study_path.write_text(study.model_copy(update=self._study_overrides).to_toml())
        return self.start_server_command(
            "run", "--out", self.directory / run_name, "--study", study_path, *arguments, **options
        )

    def start_simulation_with_secrets(self, deployed_run, *arguments):
        """Start `simulate`, giving each site the batch secret that it drew in the run directory `deployed_run`.

        Only a study with `federation.secure_aggregation` uses the secrets.
        """
        run_id = json.loads((deployed_run / "run.json").read_text())["run"]
        paths = {
            name: str(self.get_state_directory(name) / "runs" / run_id / BATCH_SECRET_FILE) for name in self.clients
        }
        patch = (
            "import os, shutil, glaucofed_simulations.simulation as simulation\n"
            "def copy_secret(directory, seed):\n"
            "    os.makedirs(directory, exist_ok=True)\n"
            f"    shutil.copy({paths}[directory.name], directory)\n"
            "simulation.store_seeded_batch_secret = copy_secret"
        )
        return self.start_command("simulate", *arguments, patch=patch)

    def get_status(self, exit_code=0):
        return self.start_server_command("status").wait_for_exit(exit_code)

    def close(self):
        for process in self.processes:
            process.kill_and_wait()
