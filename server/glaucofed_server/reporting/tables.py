"""The CSV tables of a run, other than `results.csv`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from glaucofed_common.core.enums import UNDEFINED
from glaucofed_common.core.storage import remove_with_checksum, write_csv
from glaucofed_common.statistics.estimates import Estimate
from glaucofed_common.statistics.evaluation import ReaderResult
from glaucofed_server.analysis.contrasts import Contrast
from glaucofed_server.analysis.gains import Gains
from glaucofed_server.runs.summary import Summary

_Rows = Iterator[Sequence[object]]
_ESTIMATE_COLUMNS = "value,low,high,n"


def write_tables(output_directory: Path, summary: Summary, contrasts: Sequence[Contrast], gains: Gains) -> None:
    """Write each table that has rows, and remove the file of each table that has none.

    Args:
        output_directory: The run directory.
        summary: A finished study.
        contrasts: The study's contrasts.
        gains: The study's gains.
    """
    tables = {
        "comparisons": (
            f"arm,against,site,{_ESTIMATE_COLUMNS},p,q,non_inferior,verdict",
            _generate_comparison_rows(contrasts),
        ),
        "gains": (f"arm,site,tested_at,{_ESTIMATE_COLUMNS},p,q,verdict", _generate_gain_rows(gains)),
        "matrix": (f"arm,trained_at,tested_at,metric,{_ESTIMATE_COLUMNS}", _generate_matrix_rows(summary)),
        "subgroups": (f"arm,site,column,subgroup,metric,{_ESTIMATE_COLUMNS}", _generate_subgroup_rows(summary)),
        "errors": ("arm,site,column,n_right,n_wrong,mean_right,mean_wrong,p", _generate_error_rows(summary)),
        "readers": (f"site,reader,arm,metric,{_ESTIMATE_COLUMNS},p", _generate_reader_rows(summary)),
    }
    for name, (header, rows) in tables.items():
        path = output_directory / f"{name}.csv"
        if protocol_rows := [(summary.context.study.protocol, *row) for row in rows]:
            write_csv(path, ["protocol", *header.split(",")], protocol_rows, private=False)
        else:
            remove_with_checksum(path)


def _to_cells(estimate: Estimate | None) -> Sequence[object]:
    return (estimate.value, estimate.low, estimate.high, estimate.n) if estimate else (UNDEFINED, None, None, None)


def _generate_comparison_rows(contrasts: Sequence[Contrast]) -> _Rows:
    for contrast in contrasts:
        difference = contrast.difference
        test_cells = difference.p_value, contrast.q_value, str(contrast.is_non_inferior).lower(), contrast.verdict
        yield contrast.arm, contrast.against, contrast.site, *_to_cells(difference.to_estimate()), *test_cells


def _generate_gain_rows(gains: Gains) -> _Rows:
    for (scope, arm), contrasts in gains.items():
        for site, contrast in contrasts.items():
            test_cells = contrast.difference.p_value, contrast.q_value, contrast.verdict
            yield arm, site, scope, *_to_cells(contrast.difference.to_estimate()), *test_cells


def _generate_matrix_rows(summary: Summary) -> _Rows:
    for cell in summary.matrix:
        yield cell.arm, cell.trained_at, cell.tested_at, "auc", *_to_cells(cell.auc)


def _generate_subgroup_rows(summary: Summary) -> _Rows:
    for site, evaluation in summary.findings.items():
        for subgroup in evaluation.subgroups:
            for arm, performance in subgroup.performance.items():
                for metric, estimate in performance.get_metrics().items():
                    yield arm, site, subgroup.column, subgroup.value, metric, *_to_cells(estimate)


def _generate_error_rows(summary: Summary) -> _Rows:
    for site, evaluation in summary.findings.items():
        for analysis in evaluation.right_and_wrong:
            yield analysis.arm, site, analysis.column, *analysis.photographs, *analysis.means, analysis.p


def _generate_reader_rows(summary: Summary) -> _Rows:
    for site, evaluation in summary.findings.items():
        for reader in evaluation.readers:
            yield from ((site, reader.number, *row) for row in _generate_reader_metrics(reader))


def _generate_reader_metrics(reader: ReaderResult) -> _Rows:
    for rater, performance in [("reader", reader.performance), *reader.arms.items()]:
        has_decisions = reader.decides or rater != "reader"
        for metric in ("auc", "sensitivity", "specificity") if has_decisions else ("auc",):
            yield rater, metric, *_to_cells(performance.get_metrics()[metric]), None
    for arm, difference in reader.differences.items():
        yield arm, "auc_minus_reader", *_to_cells(difference.to_estimate()), difference.p_value
