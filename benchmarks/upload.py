"""Bytes that one site sends over the default study's rounds, on real updates. No test patient is scored."""

from collections import Counter
from pathlib import Path
from unittest.mock import patch

from benchmarks.training import record_validation_curve
from glaucofed_simulations.engines.in_process import InProcessGrid


def measure_upload(data_directory: Path, output_directory: Path, **federation) -> tuple[float, float]:
    """Return the megabytes of the site with the largest upload, and the best mean validation AUC."""
    sent_bytes, pull_messages = Counter(), InProcessGrid.pull_messages

    def count_reply_bytes(*arguments, **options):
        for reply in pull_messages(*arguments, **options):
            sent_bytes[reply.metadata.src_node_id] += sum(record.count_bytes() for record in reply.content.values())
            yield reply

    with patch.object(InProcessGrid, "pull_messages", count_reply_bytes):
        curve = record_validation_curve(data_directory, output_directory, federation=federation)
    return max(sent_bytes.values()) / 1e6, max(auc for _, auc in curve)
