"""The salt of each masked round, and the participant sets that a site admits."""

import json

import numpy as np
import pytest

from glaucofed_client.privacy.batch_secrets import BATCH_SECRET_FILE, load_batch_secret
from glaucofed_client.privacy.submissions import SubmissionLog
from glaucofed_common.models.card import RunContext
from glaucofed_common.wire.replies import Failure, RejectedError
from glaucofed_common.wire.requests import MaskingStage
from support.studies import create_test_study

SECRET = bytes(32)
WEIGHTS = np.ones(4, np.float32)


def create_log(directory, names, run_index=1):
    context = RunContext(run=f"{run_index:016x}", study=create_test_study())
    request = MaskingStage(context=context, round=1, site_weights=dict.fromkeys(names, 0.25), protocol_fields={})
    return SubmissionLog(directory, request)


def admit_participants(directory, names, run_index, weights=WEIGHTS):
    log = create_log(directory, names, run_index)
    log.record_announcement()
    log.admit_participants(weights, allow_changes=False)


def assert_rejected(directory, names, run_index):
    with pytest.raises(RejectedError) as raised:
        admit_participants(directory, names, run_index)
    assert raised.value.failure == Failure.PARTICIPANTS_CHANGED


def test_batch_secret_is_random_stored_and_owner_only(tmp_path):
    secret = load_batch_secret(tmp_path / "first")
    assert load_batch_secret(tmp_path / "first") == secret != load_batch_secret(tmp_path / "second")
    assert (tmp_path / "first" / BATCH_SECRET_FILE).stat().st_mode & 0o777 == 0o600


def test_salt_depends_on_secret_and_participant_set(tmp_path):
    inputs = [("abcd", SECRET), ("abc", SECRET), ("abcd", b"other secret")]
    assert len({create_log(tmp_path, names).get_salt(secret) for names, secret in inputs}) == 3


def test_late_dropout_binds_salt_to_remaining_sites(tmp_path):
    announced, remaining = create_log(tmp_path, "abcd"), create_log(tmp_path, "abc")
    salt, _ = announced.get_salt(SECRET)
    announced.record_submission(salt, announced.request.site_weights)
    assert announced.get_salt(SECRET) == (salt, True)
    announced.record_submission(salt, remaining.request.site_weights)
    assert remaining.get_salt(SECRET) == (salt, True)
    assert announced.get_salt(SECRET)[0] != salt


@pytest.mark.parametrize("names", ["abc", "abcde", "abce"])
def test_changed_set_is_rejected_only_for_same_weights(tmp_path, names):
    admit_participants(tmp_path, "abcd", run_index=1)
    assert_rejected(tmp_path, names, run_index=2)
    assert_rejected(tmp_path, names, run_index=2)
    admit_participants(tmp_path, "abcd", run_index=2)
    admit_participants(tmp_path, names, run_index=3, weights=2 * WEIGHTS)


def test_key_exchange_admits_dropout_but_not_addition(tmp_path):
    admit_participants(tmp_path, "abcd", run_index=1)
    create_log(tmp_path, "abcd", run_index=2).record_announcement()
    assert_rejected(tmp_path, "abcde", run_index=2)
    admit_participants(tmp_path, "abc", run_index=2)


def test_records_of_version_0_2_still_apply(tmp_path):
    record = {"format_version": 1, "run": f"{1:016x}", "round": 1, "shares": dict.fromkeys("abcd", 0.25)}
    (tmp_path / f"{'0' * 64}.json").write_text(json.dumps(record | {"unmasked": True}))
    assert_rejected(tmp_path, "abc", run_index=2)
    admit_participants(tmp_path, "abcd", run_index=1)
    assert create_log(tmp_path, "abcd").get_salt(SECRET) == ("", True)
    assert create_log(tmp_path, "abc").get_salt(SECRET)[0]
