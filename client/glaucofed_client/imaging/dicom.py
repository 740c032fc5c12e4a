"""DICOM files: the pixels of a colour fundus image, and the tags that identify its patient and eye."""

import re
import struct
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread, uid
from pydicom.encaps import generate_fragments, parse_basic_offsets
from pydicom.pixels.processing import convert_color_space
from pydicom.pixels.utils import pixel_array

from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.jpeg import START_OF_IMAGE, decode_jpeg, parse_jpeg
from glaucofed_client.imaging.pixels import check_size, convert_to_8_bit
from glaucofed_client.imaging.rendering import (
    MAX_PIXEL_ASPECT,
    DecodedImage,
    create_adobe_rgb_profile,
    render_image,
)

SIGNATURE_LENGTH = 132
# The prefix after the preamble or, without a preamble, a first element of group 0002 or 0008.
_SIGNATURE = re.compile(rb".{128}DICM|[\x02\x08]\x00[\x00-\x16]\x00([A-Z]{2}|.\x00\x00\x00)", re.DOTALL)
_SUPPORTED_CLASSES = (
    uid.OphthalmicPhotography8BitImageStorage,
    uid.OphthalmicPhotography16BitImageStorage,
    uid.VLPhotographicImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
)
_WIDE_FIELD_CLASSES = (
    uid.WideFieldOphthalmicPhotographyStereographicProjectionImageStorage,
    uid.WideFieldOphthalmicPhotography3DCoordinatesImageStorage,
)
_UNSUPPORTED_MODALITIES = ("OPT", "OCT", "OPM", "OPV", "DOC")
_NON_COLOUR_IMAGE_TYPES = frozenset({"FA", "ICG", "REDFREE", "RED", "BLUE"})
_PYDICOM_SYNTAXES = (*uid.UncompressedTransferSyntaxes, uid.RLELossless)
_JPEG_2000_SYNTAXES = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
_SUPPORTED_SYNTAXES = (*_PYDICOM_SYNTAXES, *uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *_JPEG_2000_SYNTAXES)
_YBR = ("YBR_FULL", "YBR_FULL_422")
_COLOUR_SPACES = ("RGB", *_YBR, "YBR_ICT", "YBR_RCT")
_JPEG_LS_FRAME = 0xF7
_JPEG_2000_START, _JPEG_2000_CODING_STYLE = b"\xff\x4f\xff\x51", b"\xff\x52"
_JP2_SYCC_BOX = b"colr\x01\x00\x00\x00\x00\x00\x12"
_SPACING_TAGS = ("PixelSpacing", "PixelAspectRatio", "ImagerPixelSpacing", "NominalScannedPixelSpacing")
_PATIENT_TAGS = ["PatientID", "ImageLaterality", "Laterality", "IssuerOfPatientID", "PatientBirthDate", "PatientName"]


class PatientTags(NamedTuple):
    """The tags that identify a patient and an eye. An absent tag gives an empty string."""

    patient_id: str = ""
    laterality: str = ""
    issuer: str = ""
    birth_date: str = ""
    name: str = ""


def has_dicom_signature(prefix: bytes) -> bool:
    """Return whether `prefix`, the first `SIGNATURE_LENGTH` bytes of a file, starts a DICOM file.

    Args:
        prefix: The start of a file, which may be shorter than `SIGNATURE_LENGTH`.
    """
    return _SIGNATURE.match(prefix) is not None


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a readable regular file with a DICOM signature, whatever its suffix.

    Args:
        path: Any path, which need not exist.
    """
    try:
        if not path.is_file():
            return False
        with path.open("rb", buffering=0) as file:
            return has_dicom_signature(file.read(SIGNATURE_LENGTH))
    except OSError:
        return False


def read_patient_tags(path: Path) -> PatientTags | None:
    """Return the tags of the file at `path`, or None unless it is a DICOM file whose tags can be parsed.

    Args:
        path: A file of any format.
    """
    if not is_dicom(path):
        return None
    try:
        tags = dcmread(path, stop_before_pixels=True, force=True, specific_tags=list(_PATIENT_TAGS))
        values = [str(tags.get(name) or "").strip() for name in _PATIENT_TAGS]
    except Exception:  # pydicom has no common exception type for a corrupt file.
        return None
    patient_id, image_laterality, series_laterality, issuer, birth_date, name = values
    return PatientTags(patient_id, image_laterality or series_laterality, issuer, birth_date, name)


def read_dicom(file: BinaryIO) -> DecodedImage:
    """Decode a DICOM file. Where a compressed stream contradicts the tags, the stream takes precedence.

    Args:
        file: A seekable file, positioned at its start.

    Raises:
        ImageRejectedError: If the file is not one colour fundus image in a supported encoding.
        Exception: The decoder's own error, if the file is corrupt.
    """
    dataset = dcmread(file, force=True, defer_size="1 MB")
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit_vr, _ = dataset.original_encoding
        syntax = uid.ImplicitVRLittleEndian if is_implicit_vr else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    _check_supported(dataset)
    samples = _decode_pixel_data(dataset)
    if samples.ndim > 3:
        raise ImageRejectedError(ImageRejection.MULTIPLE_IMAGES)
    if samples.shape[2:] != (3,):
        raise ImageRejectedError(ImageRejection.NO_COLOUR)
    if samples.dtype.kind == "i" and samples.min() < 0:
        raise ImageRejectedError(ImageRejection.DICOM_ENCODING)
    pixels = convert_to_8_bit(samples)
    named_profile = create_adobe_rgb_profile() if dataset.get("ColorSpace") == "ADOBERGB" else None
    icc_profile = dataset.get("ICCProfile") or named_profile
    return render_image(DecodedImage(pixels, pixels, "DICOM"), icc_profile, _get_pixel_aspect(dataset))


def _check_supported(dataset: Dataset) -> None:
    if dataset.SOPClassUID in _WIDE_FIELD_CLASSES:
        raise ImageRejectedError(ImageRejection.WIDE_FIELD)
    if (
        dataset.SOPClassUID not in _SUPPORTED_CLASSES
        or dataset.get("Modality") in _UNSUPPORTED_MODALITIES
        or _NON_COLOUR_IMAGE_TYPES & set(dataset.get("ImageType") or ())
    ):
        raise ImageRejectedError(ImageRejection.OTHER_DICOM)
    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise ImageRejectedError(ImageRejection.MULTIPLE_IMAGES)
    check_size(dataset.Columns, dataset.Rows)
    if dataset.PhotometricInterpretation.startswith("MONOCHROME"):
        raise ImageRejectedError(ImageRejection.NO_COLOUR)
    if (
        dataset.file_meta.TransferSyntaxUID not in _SUPPORTED_SYNTAXES
        or dataset.PhotometricInterpretation not in _COLOUR_SPACES
        or dataset.SamplesPerPixel != 3
        or dataset.BitsAllocated > 16
    ):
        raise ImageRejectedError(ImageRejection.DICOM_ENCODING)


def _get_pixel_aspect(dataset: Dataset) -> float:
    """Return a pixel's width divided by its height, from the first tag that has two positive values."""
    for tag in _SPACING_TAGS:
        if tag in dataset and dataset[tag].VM == 2:
            pixel_height, pixel_width = (float(value or 0) for value in dataset[tag].value)
            if pixel_height > 0 and pixel_width > 0:
                if not 1 / MAX_PIXEL_ASPECT <= pixel_width / pixel_height <= MAX_PIXEL_ASPECT:
                    raise ImageRejectedError(ImageRejection.PIXEL_ASPECT)
                return pixel_width / pixel_height
    return 1.0


def _decode_pixel_data(dataset: Dataset) -> NDArray[np.integer]:
    is_ybr = dataset.PhotometricInterpretation in _YBR
    if dataset.file_meta.TransferSyntaxUID in _PYDICOM_SYNTAXES:
        if not is_ybr and dataset.PhotometricInterpretation != "RGB":
            raise ImageRejectedError(ImageRejection.DICOM_ENCODING)
        samples = pixel_array(dataset, raw=True)
    elif (frame := _extract_frame(dataset.PixelData)).startswith(START_OF_IMAGE):
        samples, is_ybr = _decode_jpeg_frame(frame, is_tagged_ybr=is_ybr)
    else:
        samples, is_ybr = _decode_jpeg_2000_frame(frame, is_tagged_ybr=is_ybr)
    if is_ybr and samples.dtype != np.uint8:
        raise ImageRejectedError(ImageRejection.DICOM_ENCODING)
    return convert_color_space(samples, "YBR_FULL", "RGB") if is_ybr else samples


def _extract_frame(pixel_data: bytes) -> bytes:
    buffer = BytesIO(pixel_data)
    offsets, fragments = parse_basic_offsets(buffer), list(generate_fragments(buffer))
    if len(offsets) > 1 or any(fragment.startswith((START_OF_IMAGE, _JPEG_2000_START)) for fragment in fragments[1:]):
        raise ImageRejectedError(ImageRejection.MULTIPLE_IMAGES)
    return b"".join(fragments)


def _decode_jpeg_frame(frame: bytes, *, is_tagged_ybr: bool) -> tuple[NDArray[np.integer], bool]:
    """Return the samples of a JPEG or JPEG-LS `frame`, and whether they still need conversion from YBR."""
    stream = parse_jpeg(frame)
    is_ybr = is_tagged_ybr if stream.declares_ycbcr is None else stream.declares_ycbcr
    if stream.frame_marker == _JPEG_LS_FRAME:
        return np.asarray(imagecodecs.jpegls_decode(frame, planar=False)), is_ybr
    # libjpeg and pydicom round the conversion differently. Stored digests depend on which of them converts.
    convert_ycbcr = is_ybr and stream.is_lossy and (stream.adobe_transform is not None or stream.precision > 8)
    return decode_jpeg(stream, convert_ycbcr=convert_ycbcr), is_ybr and not convert_ycbcr


def _decode_jpeg_2000_frame(frame: bytes, *, is_tagged_ybr: bool) -> tuple[NDArray[np.integer], bool]:
    """Return the samples of a JPEG 2000 `frame`, and whether they still need conversion from YBR."""
    start = frame.index(_JPEG_2000_START)
    size_length, _, right, bottom, left, top = struct.unpack_from(">HHIIII", frame, start + 4)
    check_size(right - left, bottom - top)
    # The decoder returns RGB after a multiple component transform, and for sYCC, which subsampled chroma implies.
    has_component_transform = frame[frame.index(_JPEG_2000_CODING_STYLE, start + 4 + size_length) + 8] != 0
    is_sycc = _JP2_SYCC_BOX in frame[:start] or frame[start + 46] > 1
    samples = np.asarray(imagecodecs.jpeg2k_decode(frame, planar=False))
    return samples, is_tagged_ybr and not has_component_transform and not is_sycc
