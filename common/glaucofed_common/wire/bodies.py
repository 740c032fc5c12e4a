"""Base classes of the message bodies that have fields outside their JSON. This module does not import Flower."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from glaucofed_common.core.schema import ImmutableModel


class ArrayBody(ImmutableModel):
    """A body with one flat array. Flower transfers each array separately, so one per tensor is many times slower."""

    model_config = ConfigDict(arbitrary_types_allowed=True)
    array: NDArray[Any] = Field(exclude=True, repr=False)


class SecureAggregationBody(ImmutableModel):
    """A body with the fields of one stage of SecAgg+."""

    protocol_fields: Mapping[str, Any] = Field(exclude=True, repr=False)
