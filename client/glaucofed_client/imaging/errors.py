"""The reasons for rejecting an image file, and the detection of failed allocations."""

import errno
import re
from enum import StrEnum

_OUT_OF_MEMORY_MESSAGE = re.compile(
    r"(insufficient|out of|not enough) memory|(can't|cannot|failed to) allocate|allocation fail", re.IGNORECASE
)


class ImageRejection(StrEnum):
    """The reason that a file gives no crop. The values are statuses in CSV files; the crop cache stores the names."""

    UNREADABLE = "cannot be opened"
    NOT_AN_IMAGE = "not a supported image file"
    CORRUPT = "corrupt or truncated"
    TOO_LARGE = "over 80 megapixels or 500 MB"
    TOO_SMALL = "under 48 pixels on a side"
    NO_COLOUR = "not a colour photograph"
    OTHER_DICOM = "DICOM of a scan, angiogram, report or video"
    DICOM_ENCODING = "DICOM in an unsupported encoding"
    WIDE_FIELD = "DICOM of a wide-field photograph, which is not supported"
    PIXEL_ASPECT = "DICOM with an invalid pixel aspect ratio"
    MULTIPLE_IMAGES = "several images in one file; export each as its own file"
    NO_FUNDUS = "not a fundus photograph"
    NO_DISC = "no disc found"
    MARKED_OUTSIDE = "the corrected disc does not fit the photograph"
    LEGACY_REJECTED = "rejected by the version that began this run"
    BLURRED = "ungradable: the disc is out of focus"
    HAZY = "ungradable: the disc is hazy"
    UNDEREXPOSED = "ungradable: the disc is underexposed"
    OVEREXPOSED = "ungradable: the disc is overexposed"
    LOW_RESOLUTION = "ungradable: too few pixels across the disc"
    DISC_CUT_OFF = "ungradable: the disc is cut by the edge of the field"
    MULTIPLE_DISCS = "ungradable: two discs in one photograph"
    REFLEX = "ungradable: a reflex instead of a disc"
    ULTRA_WIDE_FIELD = "ungradable: an ultra-wide field"

    @property
    def is_ungradable(self) -> bool:
        """Whether the file is a readable colour image in which no disc can be judged."""
        return self in _RETAKE_HINTS

    @property
    def retake_hint(self) -> str | None:
        """One sentence on how to get a gradable image, or None unless `is_ungradable`."""
        return _RETAKE_HINTS.get(self)


_RETAKE_HINTS = {
    ImageRejection.NO_FUNDUS: "Take a colour photograph of the fundus that shows the optic disc.",
    ImageRejection.NO_DISC: "Aim the camera so that the whole optic disc is visible.",
    ImageRejection.BLURRED: "Focus on the vessels of the disc, and hold the camera still.",
    ImageRejection.HAZY: "Clean the lens, centre the camera on the pupil, and consider dilating it.",
    ImageRejection.UNDEREXPOSED: "Raise the flash, or dilate the pupil.",
    ImageRejection.OVEREXPOSED: "Lower the flash.",
    ImageRejection.LOW_RESOLUTION: "Export the photograph at its original size.",
    ImageRejection.DISC_CUT_OFF: "Aim the camera so that the disc is nearer to the centre.",
    ImageRejection.MULTIPLE_DISCS: "Export each eye as its own file.",
    ImageRejection.REFLEX: "Change the camera's distance to remove the reflex, and aim at the disc.",
    ImageRejection.ULTRA_WIDE_FIELD: "Use a camera with a field of 20 to 60 degrees.",
}


class ImageRejectedError(Exception):
    """One image cannot be processed. Commands report `reason` as the file's status and continue."""

    def __init__(self, reason: ImageRejection) -> None:
        super().__init__(reason)
        self.reason = reason


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation in Python, OpenCV, torch or a codec.

    These libraries raise the same exception types for a failed allocation and for a corrupt file.

    Args:
        error: An exception raised while processing an image.
    """
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY_MESSAGE.search(str(error)))
