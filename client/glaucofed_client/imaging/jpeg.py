"""Strict JPEG decoding. libjpeg only warns about a corrupt scan, and returns shifted or grey pixels for it."""

import re
import struct
from dataclasses import dataclass

import imagecodecs
import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from numpy.typing import NDArray

from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.pixels import check_size

START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_SEGMENT_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")
_APP0, _APP14, _APP15, _START_OF_SCAN = 0xE0, 0xEE, 0xEF, 0xDA
_SEQUENTIAL_FRAMES = frozenset({0xC0, 0xC1, 0xC9})
_DCT_FRAMES = _SEQUENTIAL_FRAMES | {0xC2, 0xCA}
_FRAMES = _DCT_FRAMES | {0xC3, 0xCB, 0xF7}  # 0xF7 is JPEG-LS
_STANDARD_LUMA_SAMPLING = frozenset(b"\x11\x21\x22\x12\x41\x14")
_EXTRANEOUS_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


@dataclass(frozen=True)
class JpegStream:
    """A JPEG or JPEG-LS stream without its metadata segments and without padding between its header segments."""

    header: bytes
    scans: memoryview
    frame_marker: int
    precision: int
    component_ids: bytes
    sampling_factors: bytes
    has_jfif_marker: bool
    adobe_transform: int | None

    @property
    def is_lossy(self) -> bool:
        return self.frame_marker in _DCT_FRAMES

    @property
    def declares_ycbcr(self) -> bool | None:
        """Whether the components are YCbCr, by libjpeg's order of precedence. None if it is not declared."""
        if self.has_jfif_marker and self.is_lossy and len(self.component_ids) == 3:
            return True
        if self.adobe_transform is not None:
            return self.adobe_transform != 0
        if self.component_ids.upper() == b"RGB":
            return False
        return True if len(set(self.sampling_factors)) > 1 else None


def parse_jpeg(content: bytes) -> JpegStream:
    """Parse the header of a JPEG or JPEG-LS stream.

    Args:
        content: The whole stream, from its start-of-image marker.

    Raises:
        ImageRejectedError: If the header is incomplete, or the image size is outside the limits.
    """
    segments, offset = [], len(START_OF_IMAGE)
    frame, frame_marker, has_jfif_marker, adobe_transform = b"", 0, False, None
    while match := _SEGMENT_MARKER.search(content, offset):
        marker = match[1][0]
        offset = match.end() + int.from_bytes(content[match.end() : match.end() + 2])
        segment = content[match.start() : offset]
        payload = segment[4:]
        has_jfif_marker |= marker == _APP0 and payload.startswith(b"JFIF\0")
        if marker == _APP14 and payload.startswith(b"Adobe") and len(payload) >= 12:
            adobe_transform = payload[11]
        if marker in _FRAMES:
            frame, frame_marker = payload, marker
        if marker == _START_OF_SCAN and frame_marker in _SEQUENTIAL_FRAMES:
            # Some phones write zeros for these fixed parameters. libjpeg ignores the values, but warns about them.
            segment = segment[:-3] + b"\x00\x3f\x00"
        if not _APP0 <= marker <= _APP15:
            segments.append(segment)
        if marker == _START_OF_SCAN and len(frame) > 6:
            precision, height, width = struct.unpack_from(">BHH", frame)
            check_size(width, height)
            header, scans = b"".join(segments), memoryview(content)[offset:]
            return JpegStream(
                header, scans, frame_marker, precision, frame[6::3], frame[7::3], has_jfif_marker, adobe_transform
            )
    raise ImageRejectedError(ImageRejection.CORRUPT)


def decode_jpeg(stream: JpegStream, *, convert_ycbcr: bool) -> NDArray[np.integer]:
    """Decode `stream` to an array of shape (height, width, component_count).

    Args:
        stream: A stream of three components, or of four for CMYK.
        convert_ycbcr: Whether to convert from YCbCr. If false, the components are returned as they are stored.

    Raises:
        ImageRejectedError: If the stream is truncated or has no colour.
        ValueError: If libjpeg reports a corrupt scan.
    """
    component_count = len(stream.component_ids)
    if component_count < 3:
        raise ImageRejectedError(ImageRejection.NO_COLOUR)
    # An Adobe segment selects libjpeg's colour conversion: 0 is none, 1 is from YCbCr and 2 is from YCCK.
    transform = component_count - 2 if convert_ycbcr else 0
    adobe_segment = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00" + bytes([transform])
    content = b"".join([START_OF_IMAGE, adobe_segment, stream.header, stream.scans])
    luma_sampling, *chroma_sampling = stream.sampling_factors[:3]
    has_standard_sampling = luma_sampling in _STANDARD_LUMA_SAMPLING and chroma_sampling == [0x11, 0x11]
    if stream.is_lossy and stream.precision == 8 and (has_standard_sampling or component_count == 4):
        return _decode_strictly(content, "RGB" if component_count == 3 else "CMYK")
    # TurboJPEG's strict decoder supports neither lossless or 12-bit JPEG nor other sampling factors.
    samples = np.asarray(imagecodecs.jpeg8_decode(content))
    # libjpeg fills the rows for which a scan has no data with the middle level.
    has_filled_rows = (samples[-1, -8:] == 1 << (stream.precision - 1)).all()
    if has_filled_rows or content.find(_END_OF_IMAGE, len(content) - len(stream.scans)) < 0:
        raise ImageRejectedError(ImageRejection.CORRUPT)
    return samples


def _decode_strictly(content: bytes, colour_space: str) -> NDArray[np.integer]:
    try:
        return np.asarray(simplejpeg.decode_jpeg(content, colour_space, strict=True))
    except ValueError as error:
        # Some cameras pad a complete scan with zeros. Other leftover bytes mean that decoding lost synchronization.
        match = _EXTRANEOUS_BYTES.search(str(error))
        if not match or bytes(int(match[1])) + _END_OF_IMAGE not in content:
            raise
    return np.asarray(simplejpeg.decode_jpeg(content, colour_space, strict=False))
