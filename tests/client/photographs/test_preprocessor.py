"""One generated eye, saved in many formats, gives the same crop or the expected rejection."""

import hashlib
from dataclasses import astuple, replace
from io import BytesIO

import cv2
import numpy as np
import pytest
from matplotlib import colormaps
from PIL import ExifTags, Image
from pydicom import uid
from sklearn.datasets import load_sample_image

from glaucofed_client.discs.disc import Disc
from glaucofed_client.discs.fundus import CLOSE_UP_DIAMETERS, CLOSE_UP_SIZE, get_rejection_reason
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.imaging.geometry import Window
from glaucofed_client.imaging.reader import read_image
from glaucofed_client.photographs.crops import crop_pixels, make_crop
from glaucofed_client.photographs.preprocessor import Preprocessor
from support.image_files import encode_image, save_dicom
from support.images import write_eye_image


@pytest.fixture(scope="module")
def preprocessor():
    return Preprocessor(1.4, "network")


@pytest.fixture(scope="module")
def reference_path(tmp_path_factory):
    write_eye_image(path := tmp_path_factory.mktemp("reference") / "eye.png", 3)
    return path


@pytest.fixture
def pixels(reference_path):
    return read_image(reference_path).pixels.copy()


@pytest.fixture(scope="module")
def reference_crop(reference_path, preprocessor):
    return make_crop(reference_path, preprocessor.localizer, 1.4)


@pytest.fixture
def process_file(tmp_path, preprocessor):
    def write_and_process(name, write_file, pixels):
        write_file(tmp_path / name, pixels)
        (result,) = preprocessor.process_images([tmp_path / name])
        return result

    return write_and_process


def create_raster_writer(image_format, transform=lambda pixels: pixels, **options):
    return lambda path, pixels: path.write_bytes(encode_image(transform(pixels), image_format, **options))


def encode_16_bit(pixels, suffix, bit_depth, *options):
    return cv2.imencode(suffix, pixels[..., ::-1].astype(np.uint16) << (bit_depth - 8), options)[1].tobytes()


def create_16_bit_writer(suffix, bit_depth):
    return lambda path, pixels: path.write_bytes(encode_16_bit(pixels, suffix, bit_depth))


def create_rotated_writer(image_format, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return create_raster_writer(image_format, np.rot90, exif=exif, **options)


def create_dicom_writer(transform=lambda pixels: pixels, compress=lambda pixels: None, **tags):
    return lambda path, pixels: save_dicom(path, transform(pixels), stream=compress(pixels), **tags)


def create_truncating_writer(write_file):
    def write_truncated(path, pixels):
        write_file(path, pixels)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    return write_truncated


def make_background_transparent(pixels):
    """Image editors store white under a transparent background."""
    background = ~pixels.any(axis=2, keepdims=True)
    return np.dstack([np.where(background, 255, pixels), 255 * ~background]).astype(np.uint8)


def convert_to_ybr(pixels):
    return np.asarray(Image.fromarray(pixels).convert("YCbCr"))


def extract_green(pixels):
    return cv2.normalize(pixels[..., 1], None, 0, 255, cv2.NORM_MINMAX)


def extract_close_up(pixels, disc):
    return Window(disc.x, disc.y, CLOSE_UP_DIAMETERS * disc.diameter).extract_pixels(pixels, CLOSE_UP_SIZE)


JPEG_DICOM_WRITER = create_dicom_writer(
    compress=lambda pixels: encode_image(pixels, "JPEG", quality=95, subsampling="4:2:2"),
    syntax=uid.JPEGBaseline8Bit,
    PhotometricInterpretation="YBR_FULL_422",
)
LOSSLESS_WRITERS = {
    "eye.BMP": create_raster_writer("BMP"),
    "eye.TIF": create_raster_writer("TIFF", compression="tiff_lzw"),
    "png content, é.jpg": create_raster_writer("PNG"),
    "16.png": create_16_bit_writer(".png", 16),
    "16.tiff": create_16_bit_writer(".tiff", 16),
    "12 in 16.png": create_16_bit_writer(".png", 12),
    "12 in 16.tif": create_16_bit_writer(".tiff", 12),
    "opaque.png": create_raster_writer("PNG", lambda pixels: cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)),
    "transparent.png": create_raster_writer("PNG", make_background_transparent),
    "rotated.png": create_rotated_writer("PNG"),
    "rotated.tif": create_rotated_writer("TIFF"),
    "eye.dcm": create_dicom_writer(),
    "IM0001": create_dicom_writer(SOPClassUID=uid.VLPhotographicImageStorage, syntax=uid.ImplicitVRLittleEndian),
    "1.2.840.5": create_dicom_writer(SOPClassUID=uid.SecondaryCaptureImageStorage),
    "planes.dcm": create_dicom_writer(
        lambda pixels: pixels.transpose(2, 0, 1).reshape(pixels.shape), PlanarConfiguration=1
    ),
    "12.dcm": create_dicom_writer(lambda pixels: pixels.astype(np.uint16) << 4, BitsStored=12, HighBit=11),
    "2000.dcm": create_dicom_writer(
        compress=lambda pixels: encode_image(pixels, "JPEG2000", no_jp2=True), syntax=uid.JPEG2000Lossless
    ),
    "2000 rct.dcm": create_dicom_writer(
        compress=lambda pixels: encode_image(pixels, "JPEG2000", no_jp2=True, mct=1),
        syntax=uid.JPEG2000Lossless,
        PhotometricInterpretation="YBR_RCT",
    ),
    "2000 16-bit.dcm": create_dicom_writer(
        lambda pixels: pixels.astype(np.uint16),
        lambda pixels: encode_16_bit(pixels, ".jp2", 16, cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000),
        syntax=uid.JPEG2000Lossless,
    ),
}
LOSSY_WRITERS = {
    "eye.JPEG": create_raster_writer("JPEG", quality=95),
    "progressive.png": create_raster_writer("JPEG", quality=95, progressive=True),
    "rotated.jpg": create_rotated_writer("JPEG", quality=95),
    "borders.png": create_raster_writer("PNG", lambda pixels: np.pad(pixels, ((300, 200), (700, 900), (0, 0)))),
    "ybr.dcm": create_dicom_writer(convert_to_ybr, PhotometricInterpretation="YBR_FULL"),
    "jpeg.dcm": JPEG_DICOM_WRITER,
}
REJECTED_FILES = {
    "truncated.jpg": (create_truncating_writer(create_raster_writer("JPEG")), ImageRejection.CORRUPT),
    "truncated.png": (create_truncating_writer(create_16_bit_writer(".png", 12)), ImageRejection.CORRUPT),
    "truncated.dcm": (create_truncating_writer(create_dicom_writer()), ImageRejection.CORRUPT),
    "truncated jpeg.dcm": (create_truncating_writer(JPEG_DICOM_WRITER), ImageRejection.CORRUPT),
    "report.pdf": (create_raster_writer("PDF"), ImageRejection.NOT_AN_IMAGE),
    "report.dcm": (create_dicom_writer(SOPClassUID=uid.EncapsulatedPDFStorage), ImageRejection.OTHER_DICOM),
    "oct.dcm": (
        create_dicom_writer(extract_green, SOPClassUID=uid.OphthalmicTomographyImageStorage),
        ImageRejection.OTHER_DICOM,
    ),
    "captured oct.dcm": (
        create_dicom_writer(SOPClassUID=uid.SecondaryCaptureImageStorage, Modality="OPT"),
        ImageRejection.OTHER_DICOM,
    ),
    "tagged angiogram.dcm": (
        create_dicom_writer(ImageType=["ORIGINAL", "PRIMARY", "", "FA"]),
        ImageRejection.OTHER_DICOM,
    ),
    "angiogram.dcm": (create_dicom_writer(extract_green), ImageRejection.NO_COLOUR),
    "angiogram.jpg": (
        create_raster_writer("JPEG", lambda pixels: np.dstack(3 * [extract_green(pixels)])),
        ImageRejection.NO_COLOUR,
    ),
    "angiogram.tif": (
        create_raster_writer("TIFF", lambda pixels: extract_green(pixels).astype(np.uint16) << 4),
        ImageRejection.NO_COLOUR,
    ),
    "mpeg.dcm": (create_dicom_writer(compress=lambda _: b"..", syntax=uid.MPEG2MPML), ImageRejection.DICOM_ENCODING),
    "oversized.dcm": (create_dicom_writer(Rows=10_000, Columns=9_000), ImageRejection.TOO_LARGE),
}
NON_FUNDUS_TRANSFORMS = {
    "sepia": lambda pixels: (extract_green(pixels)[..., None] * [1, 0.8, 0.55]).astype(np.uint8),
    "red-free": lambda pixels: (extract_green(pixels)[..., None] * [0.3, 1, 0.3]).astype(np.uint8),
    "false colour": lambda pixels: colormaps["jet"](extract_green(pixels), bytes=True)[..., :3],
    "flower": lambda _: load_sample_image("flower.jpg"),
}


@pytest.mark.parametrize("name", LOSSLESS_WRITERS)
def test_lossless_format_gives_identical_crop(process_file, pixels, reference_crop, name):
    assert process_file(name, LOSSLESS_WRITERS[name], pixels).encoded == reference_crop.encoded


@pytest.mark.parametrize("name", LOSSY_WRITERS)
def test_lossy_format_gives_similar_crop(process_file, pixels, reference_crop, name):
    actual = crop_pixels(process_file(name, LOSSY_WRITERS[name], pixels).encoded, 16)
    expected = crop_pixels(reference_crop.encoded, 16)
    # The disc is 60 pixels wide, so a rounding difference of one pixel in the window is a measurable shift.
    assert cv2.absdiff(actual, expected).mean() < 5
    assert actual.mean(axis=(0, 1)) == pytest.approx(expected.mean(axis=(0, 1)), abs=2.5)


def test_reflection_padding_excludes_black_border(process_file, pixels, reference_crop):
    disc = reference_crop.disc
    cropped_pixels = Window(disc.x + 14, disc.y, 1.5 * disc.diameter).extract_pixels(pixels, 200)
    expected = process_file("cropped.png", create_raster_writer("PNG"), cropped_pixels)
    actual = process_file("borders.png", LOSSY_WRITERS["borders.png"], cropped_pixels)
    assert expected.padding > 0
    assert (actual.encoded, actual.disc) == (expected.encoded, expected.disc.translate_by(700, 300))


@pytest.mark.parametrize("name", REJECTED_FILES)
def test_rejection_reason(process_file, pixels, name):
    write_file, reason = REJECTED_FILES[name]
    assert process_file(name, write_file, pixels) == reason


@pytest.mark.parametrize("name", NON_FUNDUS_TRANSFORMS)
def test_non_fundus_colours_are_rejected(process_file, pixels, reference_crop, name):
    transformed = np.ascontiguousarray(NON_FUNDUS_TRANSFORMS[name](pixels))
    result = process_file("image.jpg", create_raster_writer("JPEG", quality=95), transformed)
    assert result in (ImageRejection.NO_FUNDUS, ImageRejection.NO_DISC)
    assert get_rejection_reason(extract_close_up(transformed, reference_crop.disc), 0.3)


def test_macula_is_rejected(pixels, reference_crop):
    disc = reference_crop.disc
    macula = disc.translate_by(np.sign(len(pixels) / 2 - disc.x) * 2.5 * disc.diameter, 0)
    assert get_rejection_reason(extract_close_up(pixels, disc), 0.3) is None
    assert get_rejection_reason(extract_close_up(pixels, macula), 0.3) is not None


@pytest.mark.parametrize("name", ["eye.JPEG", "progressive.png", "16.tiff", "12 in 16.png", "transparent.png"])
def test_digest_matches_pillow_decoding(tmp_path, pixels, name):
    """Ledgers store digests that were computed from Pillow's output."""
    (LOSSLESS_WRITERS | LOSSY_WRITERS)[name](tmp_path / name, pixels)
    with Image.open(tmp_path / name) as image:
        expected = hashlib.sha256(image.convert("RGB").tobytes()).hexdigest()[:32]
    assert read_image(tmp_path / name).digest == expected


def test_parallel_results_match_sequential(tmp_path, preprocessor):
    paths = [tmp_path / f"{seed}.jpg" for seed in range(4)]
    for seed, path in enumerate(paths):
        write_eye_image(path, seed)
    rejection, *crops = preprocessor.process_images([tmp_path / "missing", *paths])
    assert rejection == ImageRejection.UNREADABLE
    for path, crop in zip(paths, crops, strict=True):
        assert astuple(crop.disc) == pytest.approx(astuple(preprocessor.process_image(path).disc), abs=0.01)


def test_identification_is_optional(reference_path, reference_crop):
    crop = Preprocessor(1.4, "network", identify=False).process_image(BytesIO(reference_path.read_bytes()))
    assert crop == replace(reference_crop, digest="", signature=b"") != reference_crop


def test_corrected_disc_replaces_localizer(preprocessor, reference_path):
    disc = Disc(*astuple(preprocessor.process_image(reference_path).disc)[:2], 50, 1)
    assert preprocessor.process_image(reference_path, disc).disc == disc
    results = preprocessor.process_images([reference_path], {reference_path: disc.translate_by(-400, 0)})
    assert list(results) == [ImageRejection.MARKED_OUTSIDE]
