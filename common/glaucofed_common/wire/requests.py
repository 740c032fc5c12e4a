"""Every request that the server can send to a site."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.state import Weights
from glaucofed_common.models.card import ModelCard, RunContext
from glaucofed_common.settings.study import SiteName
from glaucofed_common.settings.trials import Trial
from glaucofed_common.statistics.calibration import Calibration
from glaucofed_common.wire.bodies import ArrayBody, SecureAggregationBody


class Request(ImmutableModel):
    """The base class of all requests. `message_type` is Flower's `category.action`."""

    message_type: ClassVar[str]
    context: RunContext


class WeightsRequest(Request, ArrayBody):
    """A request whose array is a model's flat weights."""

    array: Weights = Field(exclude=True, repr=False)


class Describe(Request):
    """Split the site's patients, and reply with their counts."""

    message_type = "query.describe"
    has_joined: bool = False
    """Whether the server already has this site's description for the run. If so, the site must have the run's state."""
    trials: tuple[Trial, ...] = ()
    """All trials of the run, including the final one of `kfold`. The privacy budget must cover them together."""


class TrainRound(WeightsRequest):
    """Train one round from the global weights, and reply with the update."""

    message_type = "train.round"
    round: PositiveInt


class MaskingStage(Request, SecureAggregationBody):
    """Run a stage of SecAgg+ that exchanges public keys or secret shares."""

    message_type = "train.masking"
    round: PositiveInt
    site_weights: Mapping[SiteName, Annotated[float, Field(gt=0, le=1)]]
    """Each participant's weight in the sum. Participant indices follow the sorted order of the names."""


class TrainMasked(MaskingStage, WeightsRequest):
    """Run the stage of SecAgg+ in which a site trains, and reply with the masked update."""

    message_type = "train.masked"
    bit_width: int = Field(32, ge=1, le=32)
    """The number of low bits of each masked value that the sum needs. See `MaskedLayout`."""


class UploadLocalParameters(WeightsRequest):
    """Reply with the update that sets the entries of `Strategy.get_local_mask` to this site's values after `round`."""

    message_type = "train.batch_norm"
    round: PositiveInt


class Validate(WeightsRequest):
    """Validate the global weights after `round`. If it is None, validate the final core model and add a histogram."""

    message_type = "evaluate.validate"
    round: int | None


class ValidateOutOfFold(Request):
    """Reply with the AUC and the histogram of the core models' uncalibrated test scores in all folds."""

    message_type = "evaluate.out_of_fold"
    calibrations: tuple[Calibration, ...]
    """The calibration of each fold's core model, which the stored scores include."""


class TrainLocal(WeightsRequest):
    """Train on this site's data only, from the initial weights. The model stays at the site."""

    message_type = "train.local"


class Finetune(WeightsRequest):
    """Fine-tune the core model. The result stays at the site."""

    message_type = "train.finetune"
    card: ModelCard


class ScoreTestSet(WeightsRequest):
    """Score the test patients with a model of the server, and store the scores at the site."""

    message_type = "evaluate.score"
    card: ModelCard


class FinishTrial(Request):
    """Score the test patients with the site's own models, store the scores, and delete the checkpoints."""

    message_type = "evaluate.finish"


class Summarize(Request):
    """Reply with the statistics of every arm on the test patients of all `trials`."""

    message_type = "evaluate.summarize"
    trials: tuple[Trial, ...]
