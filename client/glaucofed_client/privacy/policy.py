"""The site's policy, which overrides any request from the server."""

from typing import Literal, get_args

from pydantic import Field, PositiveInt

from glaucofed_common.core.enums import Arm, Protocol
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.settings.study import Study
from glaucofed_common.wire.replies import Failure, RejectedError
from glaucofed_common.wire.requests import Request

PRIVACY_LEDGER_FILE = "privacy-spent.json"

Job = Literal["federated", "finetuned", "local", "evaluation"]


# The docstrings of this class and its fields become the comments in a new policy.toml, so each must be one line.
class Policy(ImmutableModel):
    """This hospital's rules. They override the coordinator's study, and a change applies from the next message."""

    test_only: bool = False
    """Be an external validation site: test models on all patients, and never train, calibrate or choose a round."""
    require_approval: bool = False
    """Take part in a study only after `glaucofed client approve` has accepted its settings."""
    smallest_group: PositiveInt = 10
    """The minimum number of patients in any statistic, bin or subgroup that is sent. A study can only raise it."""
    jobs: tuple[Job, ...] = ("federated", "finetuned", "local", "evaluation")
    """The training jobs that may run. A study that needs another is rejected. Testing alone is `evaluation`."""
    require_secure_aggregation: bool = True
    """Send only masked updates. In a federation of two, both hospitals must set this to false."""
    fewest_participants: int = Field(3, ge=3)
    """The minimum number of hospitals in a masked sum, and the minimum number needed to unmask it."""
    allow_participant_changes: bool = False
    """Join a masked sum even if an earlier study from the same weights had other hospitals, which exposes those."""
    epsilon_limit: float | None = Field(None, gt=0)
    """Require differential privacy, and reject a study that would take the total epsilon of all studies above this."""
    delta: float = Field(1e-5, gt=0, lt=1)
    """The delta at which `epsilon_limit` applies."""

    def check_request(
        self, study: Study, job: Job, *, sends_unmasked_weights: bool, is_evaluation: bool = False
    ) -> None:
        """Check a request and its study against the rules.

        Args:
            study: The study in the request.
            job: The job that the request's type belongs to.
            sends_unmasked_weights: Whether the reply would contain weights without a mask.
            is_evaluation: Whether the run only tests a model, so that no arm of `study` is trained.

        Raises:
            RejectedError: If the request or its study violates a rule.
        """
        if self.test_only or is_evaluation:
            if job != "evaluation":
                raise RejectedError(
                    Failure.JOB_DECLINED, f"The request is for the job {job}, but this site only tests."
                )
            if not self.test_only and job not in self.jobs:
                raise RejectedError(Failure.JOB_DECLINED, "The study needs: evaluation. See jobs in policy.toml.")
            return
        required_jobs = {"federated"} if study.core_arm else set()
        required_jobs |= {str(arm) for arm in study.arms if arm in (Arm.LOCAL, Arm.FINETUNED)}
        if declined_jobs := (required_jobs or {"evaluation"}) - set(self.jobs):
            raise RejectedError(
                Failure.JOB_DECLINED, f"The study needs: {', '.join(sorted(declined_jobs))}. See jobs in policy.toml."
            )
        if job not in {*required_jobs, "evaluation"}:
            raise RejectedError(Failure.JOB_DECLINED, f"The request is for the job {job}, which its study lacks.")
        is_unmasked = sends_unmasked_weights or not study.federation.secure_aggregation
        if self.require_secure_aggregation and study.core_arm and is_unmasked:
            raise RejectedError(Failure.NEEDS_SECURE_AGGREGATION, "See require_secure_aggregation in policy.toml.")
        is_secure = study.core_arm and self.require_secure_aggregation
        if is_secure and study.protocol == Protocol.LEAVE_ONE_OUT and not self.allow_participant_changes:
            raise RejectedError(Failure.LEAVE_ONE_OUT_DECLINED)
        if self.epsilon_limit and study.core_arm and not study.privacy.epsilon:
            raise RejectedError(Failure.NEEDS_PRIVACY, "See epsilon_limit in policy.toml.")

    def restrict_request[RequestType: Request](self, request: RequestType) -> RequestType:
        """Return a copy of a request whose study has at least this policy's `smallest_group`.

        Args:
            request: A request from the server.
        """
        study = request.context.study
        study = study.model_copy(update={"smallest_group": max(study.smallest_group, self.smallest_group)})
        return request.model_copy(update={"context": request.context.model_copy(update={"study": study})})


SIMULATION_POLICY = Policy(smallest_group=1, jobs=get_args(Job), require_secure_aggregation=False)
