import shutil
import signal
import subprocess
import sys

import pytest

from glaucofed import GlaucofedError, Machine, finetune
from glaucofed_client.adaptation.checkpoints import open_checkpoint_directory
from glaucofed_client.training.trainer import Trainer

KILL_AFTER_SECOND_ROUND = """
import os, signal, sys
import glaucofed

class KillingProgress(glaucofed.Progress):
    def update(self, task, done, total):
        if task.endswith("finetuned model") and done == 2:
            os.kill(os.getpid(), signal.SIGKILL)

glaucofed.finetune(*sys.argv[1:], progress=KillingProgress())
"""


def test_finetune_resumes_after_kill_and_removes_checkpoint(data_directory, core_path, tmp_path, monkeypatch):
    site, output_path, temporary_directory = data_directory / "small", tmp_path / "tuned", tmp_path / "tmp"
    checkpoint_directory = Machine().state / "finetuning"
    finetune(core_path, site, tmp_path / "expected")
    temporary_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    arguments = [sys.executable, "-c", KILL_AFTER_SECOND_ROUND, core_path, site, output_path]
    assert subprocess.run(arguments).returncode == -signal.SIGKILL
    assert not list(tmp_path.rglob("finetuned.checkpoint"))
    (checkpoint_path,) = Machine().state.rglob("finetuned.checkpoint")
    assert checkpoint_path.is_relative_to(checkpoint_directory)
    assert checkpoint_path.parent.stat().st_mode & 0o777 == 0o700
    round_numbers, train_round = [], Trainer.train_round

    def record_round(trainer, state, splits, schedule, round_number, **options):
        round_numbers.append(round_number)
        return train_round(trainer, state, splits, schedule, round_number, **options)

    monkeypatch.setattr(Trainer, "train_round", record_round)
    finetune(core_path, site, output_path)
    assert len(round_numbers) in (2, 3)
    assert output_path.read_bytes() == (tmp_path / "expected").read_bytes()
    assert not [path for path in checkpoint_directory.iterdir() if path.suffix != ".lock"]


def test_concurrent_job_is_rejected(tmp_path):
    with (
        open_checkpoint_directory(tmp_path / "state", tmp_path / "tuned", "first"),
        pytest.raises(GlaucofedError, match="Another finetune"),
        open_checkpoint_directory(tmp_path / "state", tmp_path / "tuned", "second"),
    ):
        pass


def test_checkpoint_of_other_job_is_removed(tmp_path):
    with open_checkpoint_directory(tmp_path / "state", tmp_path / "tuned", "first") as directory:
        (directory / "checkpoint").touch()
        shutil.copytree(tmp_path / "state", tmp_path / "interrupted")
    with open_checkpoint_directory(tmp_path / "interrupted", tmp_path / "tuned", "second"):
        assert not list(tmp_path.rglob("checkpoint"))
