"""A site's record of its masked updates: which participant set received each one, and from which starting weights.

Two sums that differ by one site expose its update to the extent that the other updates repeat. Updates are identified
by run, trial and round, never by their values, which vary with settings, thread count and device.
"""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.state import Weights
from glaucofed_common.wire.replies import Failure, RejectedError
from glaucofed_common.wire.requests import MaskingStage

ParticipantSet = tuple[str, ...]


class _Submission(ImmutableModel):
    salt: str
    """The secret seed of the update's batches."""
    shares: Mapping[str, float]
    """The announced participants' weights or, once the sum is unmasked, those of the participants in it."""


class _RoundRecord(ImmutableModel):
    format_version: Literal[1] = 1
    announced_sets: tuple[ParticipantSet, ...] = ()
    submissions: tuple[_Submission, ...] = ()


class _WeightsRecord(ImmutableModel):
    format_version: Literal[1] = 1
    participant_sets: Mapping[str, tuple[ParticipantSet, ...]] = {}
    """By run id."""


class _LegacyRecord(ImmutableModel):
    """The record of one update in glaucofed 0.2, which names neither its starting weights nor its salt."""

    format_version: Literal[1] = 1
    run: str
    round: int
    shares: Mapping[str, float]
    unmasked: bool


@dataclass(frozen=True)
class SubmissionLog:
    """Reads and writes the records in `directory` for the round and participant set of `request`."""

    directory: Path
    request: MaskingStage

    def record_announcement(self) -> None:
        """Store the participant set of a key exchange, so that a later subset is known to follow a dropout."""
        record = self._load_round()
        if self._participant_set not in record.announced_sets:
            self._update_round(announced_sets=(*record.announced_sets, self._participant_set))

    def admit_participants(self, weights: Weights, *, allow_changes: bool) -> None:
        """Check the participant set against those of earlier runs from the same weights, and record it.

        Within one run the set changes only as sites drop out and return, which is always admitted.

        Args:
            weights: The round's starting weights.
            allow_changes: The policy's `allow_participant_changes`.

        Raises:
            RejectedError: If earlier runs from `weights` had only other sets, and no dropout explains the difference.
        """
        path = self.directory / "weights" / f"{hashlib.sha256(weights.data).hexdigest()}.json"
        stored_sets = _WeightsRecord.load_json(path).participant_sets if path.exists() else {}
        earlier_sets = stored_sets or self._load_legacy_sets()
        run, participants = self.request.context.run, self._participant_set
        if earlier_sets and run not in earlier_sets and not allow_changes:
            recorded_sets = {names for sets in earlier_sets.values() for names in sets}
            supersets = (names for names in self._load_round().announced_sets if set(participants) <= set(names))
            if recorded_sets.isdisjoint({participants, *supersets}):
                raise RejectedError(
                    Failure.PARTICIPANTS_CHANGED,
                    f"The participants are {', '.join(participants)}; "
                    f"earlier they were {', '.join(max(recorded_sets))}.",
                )
        if participants not in (run_sets := stored_sets.get(run, ())):
            _WeightsRecord(participant_sets={**stored_sets, run: (*run_sets, participants)}).save_json(path)

    def get_salt(self, secret: bytes) -> tuple[str, bool]:
        """Return the salt of this round and participant set, and whether an update from it was already submitted.

        Args:
            secret: The site's batch secret for the run.
        """
        submissions = self._load_round().submissions
        for submission in submissions:
            if submission.shares == self.request.site_weights:
                return submission.salt, True
        # The count distinguishes a set that is announced again after a dropout moved its update to a subset.
        identity = (self.request.context.trial.name, self.request.round, self._participant_set, len(submissions))
        return hmac.new(secret, ascii(identity).encode(), "sha256").hexdigest()[:32], False

    def record_submission(self, salt: str, site_weights: Mapping[str, float]) -> None:
        """Bind the update from `salt` to one sum.

        Args:
            salt: A value from `get_salt`.
            site_weights: The weight of each participant in the sum.
        """
        submissions = {submission.salt: submission for submission in self._load_round().submissions}
        submissions[salt] = _Submission(salt=salt, shares=site_weights)
        self._update_round(submissions=tuple(submissions.values()))

    @property
    def _participant_set(self) -> ParticipantSet:
        return tuple(sorted(self.request.site_weights))

    @property
    def _round_path(self) -> Path:
        context = self.request.context
        return self.directory / "rounds" / context.run / context.trial.name / f"{self.request.round:05}.json"

    def _load_round(self) -> _RoundRecord:
        if self._round_path.exists():
            return _RoundRecord.load_json(self._round_path)
        records = [record for record in self._load_legacy_records() if record.run == self.request.context.run]
        # In 0.2 a round's first update had no salt. With several records, the first cannot be identified.
        is_unsalted = len(records) == 1 and not self.request.context.trial.name
        return _RoundRecord(submissions=(_Submission(salt="", shares=records[0].shares),) if is_unsalted else ())

    def _update_round(self, **fields: object) -> None:
        self._load_round().model_copy(update=fields).save_json(self._round_path)

    def _load_legacy_records(self) -> list[_LegacyRecord]:
        records = map(_LegacyRecord.load_json, self.directory.glob("*.json"))
        return [record for record in records if record.round == self.request.round]

    def _load_legacy_sets(self) -> dict[str, tuple[ParticipantSet, ...]]:
        """Assume that every first round of 0.2 had the same starting weights, as studies of one backbone do."""
        sets: dict[str, tuple[ParticipantSet, ...]] = {}
        for record in self._load_legacy_records() if self.request.round == 1 else ():
            sets[record.run] = (*sets.get(record.run, ()), tuple(sorted(record.shares)))
        return sets
