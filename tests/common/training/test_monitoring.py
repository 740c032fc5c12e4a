import pytest

from glaucofed import GlaucofedError
from glaucofed_common.core.enums import Arm
from glaucofed_common.settings.trials import Trial
from glaucofed_common.training import monitoring
from glaucofed_common.training.metrics_log import METRICS_LOG_FILE, MetricsLog
from glaucofed_common.training.monitoring import monitor_runs
from support.metrics import read_scalars
from support.processes import wait_until


def test_repeated_round_replaces_its_values(tmp_path):
    log = MetricsLog(tmp_path / "models", Trial(fold=2), Arm.FEDERATED)
    with monitor_runs(lambda: [tmp_path], use_tensorboard=True):
        log.record_values(1, "validation_auc", {"north": 0.5, "=south": None})
        log.record_values(2, "validation_auc", {"north": 0.25, "=south": 0.5})
    with (log.directory / METRICS_LOG_FILE).open("a") as file:
        file.write('\n{"format_version":1,"tri')
    with monitor_runs(lambda: [tmp_path], use_tensorboard=True):
        log.record_values(2, "validation_auc", {"north": 0.75})
    assert (tmp_path / "metrics.csv").read_text().splitlines() == [
        "trial,arm,round,site,loss,validation_auc,learning_rate",
        "fold-2,federated,1,'=south,,,",
        "fold-2,federated,1,north,,0.5,",
        "fold-2,federated,2,north,,0.75,",
    ]
    assert read_scalars(tmp_path) == {("fold-2/federated/north", "validation_auc"): [(1, 0.5), (2, 0.75)]}


def test_files_grow_during_training(tmp_path, monkeypatch):
    monkeypatch.setattr(monitoring, "_POLLING_INTERVAL_SECONDS", 0.01)
    log, event_paths = MetricsLog(tmp_path, Trial(), Arm.LOCAL), set()
    with monitor_runs(lambda: [tmp_path], use_tensorboard=True):
        for number in (1, 2):
            log.record_values(number, "loss", {"north": 1 / number})
            wait_until(lambda: (number, 1 / number) in read_scalars(tmp_path).get(("local/north", "loss"), ()))  # noqa: B023
            assert len((tmp_path / "metrics.csv").read_text().splitlines()) == number + 1
            event_paths |= set(tmp_path.rglob("events.*"))
    assert len(event_paths) == 1


def test_missing_tensorboard_names_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(monitoring, "find_spec", lambda _: None)
    with pytest.raises(GlaucofedError, match=r"\.\[tensorboard\]"), monitor_runs(list, use_tensorboard=True):
        pass
