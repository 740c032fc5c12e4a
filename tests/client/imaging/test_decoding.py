"""Each file is decoded to the expected pixels or rejected with the expected reason."""

import hashlib
from io import BytesIO
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import simplejpeg
from PIL import ExifTags, Image, ImageCms, ImageOps
from pydicom import dcmread, uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate

from glaucofed_client.discs.disc import Disc
from glaucofed_client.imaging.dicom import read_patient_tags
from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.reader import read_image
from glaucofed_client.photographs.cache import CropCache
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import SILENT
from support.image_files import encode_image, save_dicom

ROWS, COLUMNS = np.indices((96, 120))
PIXELS = np.dstack([120 + ROWS, 60 + 30 * np.sin(COLUMNS / 6), 20 + COLUMNS // 3]).astype(np.uint8)
PIXELS_12_BIT = PIXELS.astype(np.uint16) << 4
JPEG = encode_image(PIXELS, "JPEG", quality=95)
SCAN_OFFSET = JPEG.index(b"\xff\xda")
JPEG_WITHOUT_JFIF = JPEG[:2] + JPEG[20:]
LOSSLESS_JPEG = bytes(imagecodecs.jpeg8_encode(PIXELS, lossless=True))
SECOND_FRAME = {"save_all": True, "append_images": [Image.fromarray(PIXELS[::-1])]}
BASELINE = {"syntax": uid.JPEGBaseline8Bit, "PhotometricInterpretation": "YBR_FULL_422"}
ADOBE_RGB = bytes(imagecodecs.cms_profile("adobergb"))


def decode_content(content):
    return read_image(BytesIO(content))


def compute_mean_error(image):
    return abs(image.pixels.astype(int) - PIXELS).mean()


def compute_digest(pixels):
    return hashlib.sha256(np.asarray(pixels).tobytes()).hexdigest()[:32]


@pytest.fixture
def decode_dicom(tmp_path):
    def decode_file(pixels=PIXELS, **options):
        save_dicom(tmp_path / "image.dcm", pixels, **options)
        return read_image(tmp_path / "image.dcm")

    return decode_file


PNG = encode_image(PIXELS, "PNG")
REJECTED_FILES = {
    "missing block": (JPEG[: SCAN_OFFSET + 200] + JPEG[SCAN_OFFSET + 712 :], ImageRejection.CORRUPT),
    "repeated block": (JPEG[: SCAN_OFFSET + 712] + JPEG[SCAN_OFFSET + 200 :], ImageRejection.CORRUPT),
    "early end marker": (JPEG[:-500] + JPEG[-2:], ImageRejection.CORRUPT),
    "lossless early end marker": (LOSSLESS_JPEG[:2000] + JPEG[-2:], ImageRejection.CORRUPT),
    "png crc": (PNG[:-16] + bytes(4) + PNG[-12:], ImageRejection.CORRUPT),
    "tiff pages": (encode_image(PIXELS, "TIFF", **SECOND_FRAME), ImageRejection.MULTIPLE_IMAGES),
    "animated png": (encode_image(PIXELS, "PNG", **SECOND_FRAME), ImageRejection.MULTIPLE_IMAGES),
    "animated webp": (encode_image(PIXELS, "WEBP", **SECOND_FRAME), ImageRejection.MULTIPLE_IMAGES),
    "stereo jpeg": (encode_image(PIXELS, "MPO", **SECOND_FRAME), ImageRejection.MULTIPLE_IMAGES),
    "empty heic": (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic" + bytes(200), ImageRejection.CORRUPT),
}


@pytest.mark.parametrize("name", REJECTED_FILES)
def test_file_rejection_reason(name):
    content, reason = REJECTED_FILES[name]
    with pytest.raises(ImageRejectedError, match=reason):
        decode_content(content)


TOLERATED_JPEG_DEVIATIONS = {
    "padded scan": JPEG[:-2] + bytes(40) + JPEG[-2:],
    "trailer": JPEG + b"camera data",
    "padded header": JPEG[:SCAN_OFFSET] + bytes(3) + JPEG[SCAN_OFFSET:],
    "zero scan parameters": JPEG[: SCAN_OFFSET + 11] + bytes(3) + JPEG[SCAN_OFFSET + 14 :],
    "unknown jfif version": JPEG[:11] + b"\x02" + JPEG[12:],
    "srgb profile": encode_image(PIXELS, "JPEG", quality=95, icc_profile=bytes(imagecodecs.cms_profile("srgb"))),
    "placeholder density": encode_image(PIXELS, "JPEG", quality=95, dpi=(300, 1)),
}


@pytest.mark.parametrize("name", TOLERATED_JPEG_DEVIATIONS)
def test_tolerated_jpeg_deviation_preserves_pixels(name):
    assert np.array_equal(decode_content(TOLERATED_JPEG_DEVIATIONS[name]).pixels, Image.open(BytesIO(JPEG)))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = encode_image(PIXELS, "JPEG", exif=exif)
    assert decode_content(content).digest == compute_digest(ImageOps.exif_transpose(Image.open(BytesIO(content))))


LOSSLESS_FILES = {
    "12-bit ppm": b"P6 120 96 65535\n" + PIXELS_12_BIT.astype(">u2").tobytes(),
    "12-bit plain ppm": b"P3 120 96 65535\n" + " ".join(map(str, PIXELS_12_BIT.ravel())).encode(),
    "8 bits in 16": imagecodecs.png_encode(PIXELS.astype(np.uint16)),
    "planar tiff": imagecodecs.tiff_encode(
        np.ascontiguousarray(PIXELS_12_BIT.transpose(2, 0, 1)), photometric="rgb", planarconfig="separate"
    ),
    "preview last": encode_image(PIXELS, "TIFF", save_all=True, append_images=[Image.fromarray(PIXELS[::2, ::2])]),
    "preview first": encode_image(PIXELS[::2, ::2], "TIFF", save_all=True, append_images=[Image.fromarray(PIXELS)]),
}


@pytest.mark.parametrize("name", LOSSLESS_FILES)
def test_lossless_file_decodes_exactly(name):
    image = decode_content(bytes(LOSSLESS_FILES[name]))
    assert np.array_equal(image.pixels, PIXELS)
    assert image.digest != compute_digest(np.zeros_like(PIXELS))


def test_adobe_rgb_conversion_preserves_digest(decode_dicom):
    srgb_profile = ImageCms.createProfile("sRGB")
    samples = np.asarray(ImageCms.profileToProfile(Image.fromarray(PIXELS), srgb_profile, BytesIO(ADOBE_RGB)))
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    assert compute_mean_error(decode_content(encode_image(samples, "PNG"))) > 5
    for image in (
        decode_content(encode_image(samples, "PNG", icc_profile=ADOBE_RGB)),
        decode_content(encode_image(samples, "PNG", exif=exif)),
        decode_dicom(samples, ICCProfile=ADOBE_RGB),
        decode_dicom(samples, ColorSpace="ADOBERGB"),
    ):
        assert compute_mean_error(image) < 1
        assert image.digest == compute_digest(samples)


def test_non_square_pixels_are_resampled(decode_dicom):
    samples = np.asarray(Image.fromarray(PIXELS).resize((80, 96)))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for image in (
        decode_dicom(samples, PixelAspectRatio=[2, 3]),
        decode_dicom(samples, PixelSpacing=[0.01, 0.015]),
        *(decode_content(encode_image(samples, name, dpi=(200, 300), quality=95)) for name in ("JPEG", "PNG", "BMP")),
        decode_content(encode_image(samples, "TIFF", dpi=(200, 300))),
        decode_content(encode_image(np.rot90(samples), "PNG", dpi=(300, 200), exif=exif)),
    ):
        assert compute_mean_error(image) < 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"PlanarConfiguration": 1},
        {"syntax": uid.JPEGExtended12Bit},
        {"Rows": 120, "Columns": 96},
        {"PhotometricInterpretation": "RGB", "stream": JPEG_WITHOUT_JFIF},
    ],
)
def test_jpeg_stream_takes_precedence_over_dicom_tags(tmp_path, decode_dicom, options):
    save_dicom(tmp_path / "reference.dcm", PIXELS, stream=JPEG, **BASELINE)
    expected_digest = compute_digest(dcmread(tmp_path / "reference.dcm").pixel_array)
    assert decode_dicom(**{"stream": JPEG} | BASELINE | options).digest == expected_digest


DICOM_STREAMS = {
    "jpeg-ls": (uid.JPEGLSLossless, "RGB", imagecodecs.jpegls_encode(PIXELS)),
    "12-bit lossless": (
        uid.JPEGLosslessSV1,
        "RGB",
        imagecodecs.jpeg8_encode(PIXELS_12_BIT, lossless=True, bitspersample=12),
    ),
    "htj2k": (uid.HTJ2KLossless, "YBR_RCT", imagecodecs.htj2k_encode(PIXELS, reversible=True)),
    "mistagged jpeg 2000": (uid.JPEG2000Lossless, "YBR_FULL", encode_image(PIXELS, "JPEG2000", no_jp2=True, mct=1)),
}


@pytest.mark.parametrize("name", DICOM_STREAMS)
def test_lossless_dicom_stream_decodes_exactly(decode_dicom, name):
    syntax, colour_space, stream = DICOM_STREAMS[name]
    image = decode_dicom(stream=bytes(stream), syntax=syntax, PhotometricInterpretation=colour_space)
    assert np.array_equal(image.pixels, PIXELS)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"stream": JPEG[:-500] + JPEG[-2:], **BASELINE}, ImageRejection.CORRUPT),
        ({"stream": JPEG, "PixelData": encapsulate([JPEG, JPEG]), **BASELINE}, ImageRejection.MULTIPLE_IMAGES),
        ({"PixelData": 2 * PIXELS.tobytes()}, ImageRejection.MULTIPLE_IMAGES),
        ({"PhotometricInterpretation": "YBR_PARTIAL_422"}, ImageRejection.DICOM_ENCODING),
        ({"PixelAspectRatio": [1, 100]}, ImageRejection.PIXEL_ASPECT),
        ({"SOPClassUID": uid.WideFieldOphthalmicPhotography3DCoordinatesImageStorage}, ImageRejection.WIDE_FIELD),
    ],
)
def test_dicom_rejection_reason(decode_dicom, options, reason):
    with pytest.raises(ImageRejectedError, match=reason):
        decode_dicom(**options)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
def test_dicom_without_preamble_is_read(tmp_path, syntax):
    save_dicom(path := tmp_path / "image", PIXELS, syntax=syntax, PatientID="P1", IssuerOfPatientID="north")
    content = path.read_bytes()
    for offset in (132, 144 + dcmread(path).file_meta.FileMetaInformationGroupLength):
        path.write_bytes(content[offset:])
        assert np.array_equal(read_image(path).pixels, PIXELS)
        assert read_patient_tags(path) == ("P1", "", "north", "", "")


def test_lossless_jpeg_dicom_matches_rle_reference():
    jpeg_path, rle_path = (get_testdata_file(f"SC_rgb_{name}.dcm", download=False) for name in ("jpeg_gdcm", "rle"))
    assert np.array_equal(read_image(Path(jpeg_path)).pixels, dcmread(rle_path).pixel_array)


def prepare_crop(directory, path):
    cache = CropCache(directory, 1.4, "hough")
    (crop,) = cache.prepare_crops([path], SILENT, discs={path: Disc(60, 48, 30, 1)}, keep_ungradable=True)
    return crop.digest, cache.load_encoded([crop.digest])


def test_changed_metadata_replaces_cached_crop(tmp_path):
    (path := tmp_path / "image.png").write_bytes(PNG)
    digest, crop = prepare_crop(tmp_path, path)
    path.write_bytes(encode_image(PIXELS, "PNG", icc_profile=ADOBE_RGB))
    assert prepare_crop(tmp_path, path) == prepare_crop(tmp_path / "empty", path) != (digest, crop)


@pytest.mark.parametrize("error", [MemoryError(), ValueError("Insufficient memory (case 4)")])
@pytest.mark.parametrize("suffix", [".jpg", ".dcm"])
def test_allocation_failure_raises_and_is_not_cached(tmp_path, monkeypatch, error, suffix):
    def raise_error(*_, **__):
        raise error

    (tmp_path / "image.jpg").write_bytes(JPEG)
    save_dicom(tmp_path / "image.dcm", PIXELS, stream=JPEG, **BASELINE)
    path = tmp_path / f"image{suffix}"
    with monkeypatch.context() as patch:
        patch.setattr(simplejpeg, "decode_jpeg", raise_error)
        with pytest.raises(GlaucofedError, match="out of memory"):
            prepare_crop(tmp_path, path)
    assert prepare_crop(tmp_path, path)[0] == read_image(path).digest


def test_large_dicom_from_file_and_buffer(tmp_path):
    expected = np.tile(PIXELS, (6, 6, 1))
    save_dicom(path := tmp_path / "image.dcm", expected)
    assert np.array_equal(read_image(path).pixels, expected)
    assert np.array_equal(decode_content(path.read_bytes()).pixels, expected)
