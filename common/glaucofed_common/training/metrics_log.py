"""The append-only log of each round's metrics. Every process logs in its own directory, and no log is ever sent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ValidationError

from glaucofed_common.core.enums import Arm
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.storage import open_private_log
from glaucofed_common.settings.study import SiteName
from glaucofed_common.settings.trials import Trial
from glaucofed_common.statistics.selection import ValidationResult

METRICS_LOG_FILE = "metrics.jsonl"

Metric = Literal["loss", "validation_auc", "learning_rate"]


class RowKey(NamedTuple):
    """Identifies one site's round of one model."""

    trial: str
    arm: Arm
    round: int
    site: str


class _Record(ImmutableModel):
    """One line of a log. It replaces an earlier line for the same round and metric, which a resumption repeated."""

    format_version: Literal[1] = 1
    trial: Trial
    arm: Arm
    round: int
    metric: Metric
    values: Mapping[SiteName, float | None]


@dataclass(frozen=True)
class MetricsLog:
    """Appends the metrics of one model to `METRICS_LOG_FILE` in `directory`."""

    directory: Path
    trial: Trial
    arm: Arm

    def record_values(self, round_number: int, metric: Metric, values: Mapping[str, float | None]) -> None:
        """Log one metric of a round.

        Args:
            round_number: The round.
            metric: The metric.
            values: Its value by site name, or None where it is undefined or withheld.
        """
        record = _Record(trial=self.trial, arm=self.arm, round=round_number, metric=metric, values=values)
        with open_private_log(self.directory / METRICS_LOG_FILE) as file:
            # The leading newline ends any line that a killed process left incomplete.
            file.write("\n" + record.model_dump_json(ensure_ascii=True))

    def record_validation(self, round_number: int, validation: Mapping[str, ValidationResult]) -> None:
        """Log the validation AUC of a round.

        Args:
            round_number: The round.
            validation: The results by site name.
        """
        self.record_values(round_number, "validation_auc", {name: result.auc for name, result in validation.items()})


def read_metrics(log_paths: Iterable[Path]) -> dict[RowKey, dict[Metric, float]]:
    """Merge logs, and return the defined values of each row, sorted by key.

    Args:
        log_paths: Logs that may be in use. A value in a later log replaces one in an earlier log.
    """
    rows: dict[RowKey, dict[Metric, float]] = defaultdict(dict)
    for path in log_paths:
        records = {(record.trial, record.arm, record.round, record.metric): record for record in _read_records(path)}
        for record in records.values():
            for site_name, value in record.values.items():
                row = rows[RowKey(record.trial.name, record.arm, record.round, site_name)]
                if value is not None:
                    row[record.metric] = value
    return dict(sorted(rows.items()))


def _read_records(path: Path) -> Iterator[_Record]:
    for line in path.read_bytes().splitlines():
        with suppress(ValidationError):
            yield _Record.model_validate_json(line)
