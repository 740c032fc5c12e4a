"""The requests that give a deployed site the results of a finished study. The reply to each is `Done`."""

from pydantic import Field

from glaucofed_common.models.card import ModelCard
from glaucofed_common.wire.requests import Request, WeightsRequest


class StoreModel(WeightsRequest):
    """Store the calibrated core model of `context.trial`."""

    message_type = "query.store_model"
    card: ModelCard


class StoreReport(Request):
    """Render the study's report from its summary, and store it. This is the last request of a study."""

    message_type = "query.store_report"
    summary_json: str = Field(repr=False)
    """The server's `Summary`, which the renderer parses and validates."""
