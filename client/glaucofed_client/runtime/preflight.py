"""The checks of `glaucofed client check`, which test whether a site can take part in a study."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

import httpx
import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec

from glaucofed_client.compute.device import select_device
from glaucofed_client.compute.executor import NetworkExecutor
from glaucofed_client.data.samples import count_patients
from glaucofed_client.data.site import Site
from glaucofed_client.labels.entries import count_labels
from glaucofed_client.runtime import connection
from glaucofed_client.runtime.state_directory import StateDirectory
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import Progress
from glaucofed_common.deployment.http import VERSION_HEADER, describe_release
from glaucofed_common.deployment.keys import compute_fingerprint
from glaucofed_common.deployment.kit import Kit
from glaucofed_common.deployment.proxies import ProxySettingError
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.settings.machine import Machine
from glaucofed_common.settings.study import Study
from glaucofed_common.wire.protocol import RELEASE_HEADERS

_SERVER_SUBJECTS = ("connection", "certificate", "clock", "key")


@dataclass(frozen=True)
class CheckResult:
    """The result of one check. `passed` is None if an earlier failure prevented the check."""

    subject: str
    passed: bool | None
    message: str


def run_preflight_checks(
    kit: Kit, site: Site, state_directory: StateDirectory, progress: Progress
) -> Iterator[CheckResult]:
    """Yield the results for the data, device, policy, connection, certificate, clock and key, in that order.

    Args:
        kit: The site's kit.
        site: The site's data directory and machine settings.
        state_directory: Its key and policy file are created if they are missing.
        progress: Receives progress updates while the data are loaded.
    """
    private_key = state_directory.create_missing_files()
    yield _run_check("data", lambda: _check_data(site, progress))
    yield _run_check("device", lambda: _check_device(site.machine))
    yield _run_check("policy", lambda: _check_policy(state_directory))
    results = {result.subject: result for result in check_server(kit, private_key)}
    for subject in _SERVER_SUBJECTS:
        yield results.get(subject, CheckResult(subject, None, "not tested"))


def require_data_directory(site: Site) -> None:
    """Check that a site's data directory exists.

    Args:
        site: The site.

    Raises:
        GlaucofedError: If it does not.
    """
    if not site.data_directory.is_dir():
        raise GlaucofedError(
            f"There is no directory {site.data_directory}. Set --data to this hospital's data directory."
        )


def check_server(kit: Kit, private_key: ec.EllipticCurvePrivateKey) -> Iterator[CheckResult]:
    """Yield the results for the connection, certificate, clock and key. A failure of the first two ends the checks.

    Args:
        kit: The site's kit.
        private_key: The site's key.
    """
    try:
        try:
            response = connection.probe_server(kit, private_key)
        except httpx.HTTPError as error:
            connection.raise_if_untrusted(error, kit)
            yield CheckResult("connection", False, connection.describe_connection_error(error, kit))
            return
    except ProxySettingError as error:
        yield CheckResult("connection", False, str(error))
        return
    except connection.UntrustedServerError as error:
        yield CheckResult("connection", True, f"{kit.address} answers")
        yield CheckResult("certificate", False, str(error))
        return
    if VERSION_HEADER not in response.headers:
        message = f"{kit.address} answered {response.status_code}, and is not a glaucofed coordinator."
        yield CheckResult("connection", False, message)
        return
    releases = f"{describe_release(response.headers)}, and this hospital has {describe_release(RELEASE_HEADERS)}"
    yield CheckResult("connection", True, f"{kit.address} answers with {releases}")
    remaining_days = (kit.certificate.not_valid_after_utc - datetime.now(UTC)).days
    message = f"signed by the kit's authority {kit.fingerprint}, which lasts {remaining_days} more days"
    yield CheckResult("certificate", True, message)
    clock_error = connection.describe_clock_skew(response)
    yield CheckResult("clock", not clock_error, clock_error or "agrees with the coordinator's")

    def check_key() -> str:
        connection.raise_if_rejected(response, kit)
        return f"{compute_fingerprint(private_key.public_key())} is registered for {kit.site}"

    yield _run_check("key", check_key)


def _run_check(subject: str, check: Callable[[], str]) -> CheckResult:
    try:
        return CheckResult(subject, True, check())
    except (GlaucofedError, OSError) as error:
        return CheckResult(subject, False, str(error))


def _check_data(site: Site, progress: Progress) -> str:
    require_data_directory(site)
    dataset = site.load_dataset(Study(), progress)
    patients = f"{count_patients(dataset.samples)} patients" if dataset.has_patient_ids else "no patient ids"
    return (
        f"{count_labels(sample.entry for sample in dataset.samples)}; {patients}; "
        f"{len(dataset.exclusions)} files left out. `glaucofed check` gives a full audit."
    )


def _check_device(machine: Machine) -> str:
    device, study = select_device(machine), Study()
    try:
        executor = NetworkExecutor(Classifier(study.backbone, study.input_size), device)
        executor.predict_logits(np.zeros((2, study.input_size, study.input_size, 3), np.uint8), full_precision=False)
    except RuntimeError as error:
        raise GlaucofedError(
            f"{device} cannot run a network ({error}). Update its driver, or use --device cpu."
        ) from error
    return str(device)


def _check_policy(state_directory: StateDirectory) -> str:
    policy = state_directory.load_policy()
    rules = [f"secure aggregation {'required' if policy.require_secure_aggregation else 'not required'}"]
    if policy.require_approval:
        rules.append("each study needs approval")
    if policy.test_only:
        rules.append("test-only")
    if (spent_epsilon := state_directory.compute_spent_epsilon()) is not None:
        rules.append(f"epsilon {spent_epsilon:.2f} spent")
    return (
        f"{state_directory.policy_path}: {'; '.join(rules)}. Test figures can be sent "
        f"for each class that has {policy.smallest_group} or more test patients (smallest_group). How many are tested "
        "depends on the study's split, or on the label sheet's split column if there is one."
    )
