"""The state directory of a deployed site."""

import json
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec

from glaucofed_client.adaptation.checkpoints import CHECKPOINT_DIRECTORY
from glaucofed_client.data.signature_store import SIGNATURE_FILE
from glaucofed_client.evaluation.score_store import remove_example_images
from glaucofed_client.privacy.policy import PRIVACY_LEDGER_FILE, Policy
from glaucofed_client.runtime.approvals import ApprovalStore
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.schema import read_toml
from glaucofed_common.core.storage import acquire_exclusive_lock, create_private_directory, write_atomically
from glaucofed_common.deployment.keys import load_or_create_private_key, serialize_public_key


@dataclass(frozen=True)
class StateDirectory:
    """Holds a site's key, policy, crops, logs and runs. Only its owner can read it.

    Args:
        path: The value of `--state`.
    """

    path: Path

    @property
    def public_key_path(self) -> Path:
        return self.path / "site.pub"

    @property
    def policy_path(self) -> Path:
        return self.path / "policy.toml"

    @property
    def audit_log_path(self) -> Path:
        return self.path / "audit.log"

    @property
    def node_id_path(self) -> Path:
        return self.path / "node-id"

    @property
    def runs_directory(self) -> Path:
        return self.path / "runs"

    @property
    def approvals(self) -> ApprovalStore:
        return ApprovalStore(self.path / "approvals")

    def create_missing_files(self) -> ec.EllipticCurvePrivateKey:
        """Create the directory, the key pair and the policy file if they are missing, and return the private key."""
        private_key = load_or_create_private_key(create_private_directory(self.path) / "site.key")
        public_pem = serialize_public_key(private_key.public_key())
        if not self.public_key_path.exists() or self.public_key_path.read_text() != public_pem:
            write_atomically(self.public_key_path, public_pem, private=False)
        if not self.policy_path.exists():
            write_atomically(self.policy_path, _format_default_policy())
        return private_key

    def load_policy(self) -> Policy:
        """Read the policy file.

        Raises:
            GlaucofedError: If it is invalid.
        """
        return Policy.from_mapping(read_toml(self.policy_path), self.policy_path)

    def compute_spent_epsilon(self) -> float | None:
        """Return the total epsilon of all studies at the policy's `delta`, or None if no private study has run."""
        if not (ledger_path := self.path / PRIVACY_LEDGER_FILE).exists():
            return None
        # The accountant needs Opacus, which is optional.
        from glaucofed_client.privacy.accountant import PrivacyLedger, compute_epsilon

        policy = self.load_policy()
        return compute_epsilon(PrivacyLedger(ledger_path, policy).load_charges().values(), policy.delta)

    def check_exists(self) -> None:
        """Check that the directory exists.

        Raises:
            GlaucofedError: If it does not.
        """
        if not self.path.is_dir():
            raise GlaucofedError(
                f"There is no state directory {self.path}. Set --state to the directory that the client runs with."
            )

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Return a context manager that excludes other clients from the directory.

        Raises:
            GlaucofedError: On entry, if another process holds the lock.
        """
        error_message = f"A client is running on {self.path}. Stop it first, or give each hospital its own --state."
        return acquire_exclusive_lock(self.path / ".lock", error_message)

    def purge_patient_data(self) -> int:
        """Delete the crop cache, the fine-tuning checkpoints, the vessel signatures and each run's example images.

        Returns:
            The size of the crop cache and the checkpoints, in bytes.

        Raises:
            GlaucofedError: If the directory does not exist, or a client is running on it.
        """
        self.check_exists()
        with self.acquire_lock():
            directories = [path for name in ("crops", CHECKPOINT_DIRECTORY) if (path := self.path / name).exists()]
            byte_count = sum(file.stat().st_size for path in directories for file in path.rglob("*") if file.is_file())
            for directory in directories:
                shutil.rmtree(directory)
            for path in self.path.glob(f"hospitals/*/{SIGNATURE_FILE}"):
                path.unlink()
            # A trial's directory is a subdirectory of its run's.
            for directory in (*self.runs_directory.glob("*/"), *self.runs_directory.glob("*/*/")):
                remove_example_images(directory)
        return byte_count


def _format_default_policy() -> str:
    lines = [f"# {Policy.__doc__}"]
    for name, value in Policy().model_dump(mode="json").items():
        setting = f"# {name} = 8" if value is None else f"{name} = {json.dumps(value)}"
        lines.append(f"\n# {Policy.model_fields[name].description}\n{setting}")
    return "\n".join(lines) + "\n"
