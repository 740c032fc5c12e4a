"""The directory from which an interrupted `finetune` resumes."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from glaucofed_client.data.ledger import hash_path
from glaucofed_common.core.storage import acquire_exclusive_lock, create_private_directory

CHECKPOINT_DIRECTORY = "finetuning"


@contextmanager
def open_checkpoint_directory(state_directory: Path, output_path: Path, job_id: str) -> Iterator[Path]:
    """Yield a private directory that persists after a failure, and is removed when the block succeeds.

    Args:
        state_directory: The machine's state directory.
        output_path: The model file to write. Checkpoints of an earlier job for this path are obsolete, and removed.
        job_id: A hash of all inputs of the training.

    Raises:
        GlaucofedError: If another process is fine-tuning with the same `output_path`.
    """
    jobs_directory = create_private_directory(state_directory / CHECKPOINT_DIRECTORY) / hash_path(output_path)
    error_message = f"Another finetune is writing {output_path}. Wait for it, or choose another --out."
    with acquire_exclusive_lock(jobs_directory.with_suffix(".lock"), error_message):
        for job_directory in list(jobs_directory.glob("*")):
            if job_directory.name != job_id:
                shutil.rmtree(job_directory)
        yield create_private_directory(jobs_directory / job_id)
        shutil.rmtree(jobs_directory)
