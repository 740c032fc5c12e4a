import json
from dataclasses import dataclass, field

import numpy as np
import pytest
from safetensors.numpy import save_file

from glaucofed import GlaucofedError, Progress, Study
from glaucofed_common.core.enums import Arm
from glaucofed_common.core.state import TrainState
from glaucofed_common.models.card import RunContext
from glaucofed_common.models.tensor_files import read_tensors
from glaucofed_common.statistics.selection import ValidationResult
from glaucofed_common.training import rounds
from glaucofed_common.training.callbacks import Callback, ProgressCallback
from glaucofed_common.training.deferred_writes import submit_write
from glaucofed_common.training.rounds import Absence, RoundOutput, run_rounds
from support.processes import wait_until

CONTEXT = RunContext(run="0" * 16, study=Study())
ABSENCE = Absence(round=1, hospital="south", reason="no reply")


def create_validation(auc):
    return {"north": ValidationResult(auc=auc, trusted=True)}


@dataclass
class FakeTraining:
    """Each round adds 1 to the momentum and the momentum to the weight, which is therefore 1, 3, 6, 10."""

    aucs: tuple[float, ...]
    failing_round: int | None = None
    executed_rounds: list[int] = field(default_factory=list)

    def execute_round(self, state, round_number):
        if round_number == self.failing_round:
            raise KeyboardInterrupt
        self.executed_rounds.append(round_number)
        momentum = state.optimizer_state.get("first", np.zeros(1, np.float32)) + 1
        validation, absences = create_validation(self.aucs[round_number - 1]), [ABSENCE] if round_number == 1 else []
        return RoundOutput(TrainState(state.weights + momentum, {"first": momentum}), 5, validation, absences)

    def run_rounds(self, checkpoint_path, *callbacks, initial_auc=None):
        return run_rounds(
            TrainState(np.zeros(1, np.float32)),
            len(self.aucs),
            self.execute_round,
            checkpoint_path,
            callbacks,
            context=CONTEXT,
            arm=Arm.LOCAL,
            validate_initial_weights=None if initial_auc is None else lambda _: create_validation(initial_auc),
        )


class RecordingCallback(Callback):
    def __init__(self):
        self.events = []

    def on_train_begin(self, context, arm, completed_round_count, round_count):
        self.events.append(("begin", context, arm, completed_round_count, round_count))

    def on_round_end(self, context, arm, metrics):
        self.events.append(("round", context, arm, metrics.number, metrics.mean_validation_auc))

    def on_train_end(self, context, arm, best_metrics):
        self.events.append(("end", context, arm, best_metrics.number))


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "local.checkpoint"


def test_best_round_is_selected(checkpoint_path):
    result = FakeTraining((0.6, 0.9, 0.7)).run_rounds(checkpoint_path)
    assert (result.best_round_number, result.best_weights.tolist()) == (2, [3])
    assert [(metrics.number, metrics.steps) for metrics in result.rounds] == [(1, 5), (2, 10), (3, 15)]
    assert result.absences == (ABSENCE,)


@pytest.mark.parametrize(("aucs", "best_round_number"), [((), 0), ((0.7,), 0), ((0.8,), 0), ((0.9,), 1)])
def test_initial_weights_compete_as_round_zero(checkpoint_path, aucs, best_round_number):
    result = FakeTraining(aucs).run_rounds(checkpoint_path, initial_auc=0.8)
    assert (result.rounds[0].number, result.rounds[0].steps) == (0, 0)
    assert (result.best_round_number, result.best_weights.tolist()) == (best_round_number, [best_round_number])


@pytest.mark.parametrize("initial_auc", [None, 0.5])
@pytest.mark.parametrize(("aucs", "best_weight"), [((0.9, 0.6, 0.7, 0.8), 1), ((0.6, 0.7, 0.8, 0.9), 10)])
def test_resumed_training_matches_uninterrupted(tmp_path, checkpoint_path, aucs, best_weight, initial_auc):
    expected = FakeTraining(aucs).run_rounds(tmp_path / "reference.checkpoint", initial_auc=initial_auc)
    with pytest.raises(KeyboardInterrupt):
        FakeTraining(aucs, failing_round=3).run_rounds(checkpoint_path, initial_auc=initial_auc)
    training = FakeTraining(aucs)
    result = training.run_rounds(checkpoint_path, initial_auc=initial_auc)
    assert training.executed_rounds == [3, 4]
    assert (result.rounds, result.absences) == (expected.rounds, expected.absences)
    assert result.best_weights.tolist() == expected.best_weights.tolist() == [best_weight]


@pytest.mark.parametrize("extra_fields", [{}, {"absences": []}, {"absences": [ABSENCE.model_dump()]}])
def test_released_checkpoint_resumes(checkpoint_path, extra_fields):
    """Version 0.2.0 wrote no checksum, and wrote `absences` only for the core model."""
    record = {"rounds": [{"number": 1, "steps": 7, "validation": {"north": {"auc": 0.6, "trusted": True}}}]}
    arrays = {name: np.float32([value]) for name, value in {"weights": 100, "best": 100, "first": 10}.items()}
    save_file(arrays, checkpoint_path, {"record": json.dumps(record | extra_fields)})
    result = FakeTraining((0.6, 0.9)).run_rounds(checkpoint_path)
    assert (result.best_weights.tolist(), result.rounds[-1].steps) == ([111], 12)
    assert [absence.model_dump() for absence in result.absences] == extra_fields.get("absences", [])


def test_corrupt_checkpoint_is_reported(checkpoint_path):
    checkpoint_path.write_bytes(b"truncated")
    with pytest.raises(GlaucofedError, match=r"local\.checkpoint is damaged"):
        FakeTraining((0.6,)).run_rounds(checkpoint_path)


def test_callback_receives_events_in_order(checkpoint_path):
    callback = RecordingCallback()
    FakeTraining((0.9, 0.6)).run_rounds(checkpoint_path, Callback(), callback)
    assert callback.events == [
        ("begin", CONTEXT, Arm.LOCAL, 0, 2),
        ("round", CONTEXT, Arm.LOCAL, 1, 0.9),
        ("round", CONTEXT, Arm.LOCAL, 2, 0.6),
        ("end", CONTEXT, Arm.LOCAL, 1),
    ]


def test_callback_error_keeps_completed_round(checkpoint_path):
    class FailingCallback(Callback):
        def on_round_end(self, context, arm, metrics):
            raise OSError

    training = FakeTraining((0.6, 0.7))
    with pytest.raises(OSError):
        training.run_rounds(checkpoint_path, FailingCallback())
    training.run_rounds(checkpoint_path)
    assert training.executed_rounds == [1, 2]


def test_progress_continues_from_checkpoint(checkpoint_path, monkeypatch):
    updates, progress = [], Progress()
    monkeypatch.setattr(progress, "update", lambda *arguments: updates.append(arguments))
    FakeTraining((0.6,)).run_rounds(checkpoint_path)
    FakeTraining((0.6, 0.7, 0.8)).run_rounds(checkpoint_path, ProgressCallback(progress, "model"))
    assert updates == [("model", 1, 3), ("model", 2, 3), ("model", 3, 3)]


def test_next_round_runs_while_checkpoint_is_written(checkpoint_path, monkeypatch):
    training, save_checkpoint, overlaps = FakeTraining((0.6, 0.7, 0.8)), rounds.save_checkpoint, []

    def save_slowly(path, history, arrays):
        next_round_number = min(history.rounds[-1].number + 1, 3)
        wait_until(lambda: next_round_number in training.executed_rounds, timeout=30)
        overlaps.append(training.executed_rounds[-1])
        save_checkpoint(path, history, arrays)

    monkeypatch.setattr(rounds, "save_checkpoint", save_slowly)
    training.run_rounds(checkpoint_path)
    assert overlaps == [2, 3, 3]
    assert read_tensors(checkpoint_path, "record")[1]["weights"].tolist() == [6]


def test_failed_site_write_prevents_checkpoint_of_its_round(checkpoint_path):
    def raise_disk_error():
        raise OSError("disk full")

    class FailingTraining(FakeTraining):
        def execute_round(self, state, round_number):
            if round_number == 2:
                submit_write(raise_disk_error)
                submit_write(lambda: None)
            return super().execute_round(state, round_number)

    with pytest.raises(OSError, match="disk full"):
        FailingTraining((0.6, 0.7, 0.8)).run_rounds(checkpoint_path)
    training = FakeTraining((0.6, 0.7, 0.8))
    training.run_rounds(checkpoint_path)
    assert training.executed_rounds == [2, 3]


def test_reserved_optimizer_key_is_rejected(checkpoint_path):
    class ConflictingTraining(FakeTraining):
        def execute_round(self, state, round_number):
            return RoundOutput(TrainState(state.weights, {"best": state.weights}), 1, {})

    with pytest.raises(GlaucofedError, match="reserved key 'best'"):
        ConflictingTraining((0.6,)).run_rounds(checkpoint_path)
