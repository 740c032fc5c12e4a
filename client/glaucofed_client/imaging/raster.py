"""JPEG, PNG, BMP, TIFF, PPM and WebP files. Pillow parses the header, which selects one decoder."""

import re
from contextlib import suppress
from io import BytesIO
from typing import BinaryIO, cast

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.TiffImagePlugin import TiffImageFile

from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.jpeg import decode_jpeg, parse_jpeg
from glaucofed_client.imaging.pixels import Pixels, check_size, convert_to_8_bit
from glaucofed_client.imaging.rendering import (
    MAX_PIXEL_ASPECT,
    DecodedImage,
    create_adobe_rgb_profile,
    render_image,
)

Samples = NDArray[np.integer]

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "PPM", "WEBP")
_PNG_BIT_DEPTH_OFFSET = 24
_PNG_ORIENTATION_KEYWORDS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_TIFF_PREVIEW_OR_MASK = 0b101
_MP_ENTRIES = 0xB002
_UNCALIBRATED_COLOUR_SPACE = 0xFFFF
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}


def read_raster(file: BinaryIO) -> DecodedImage:
    """Decode an image in one of `_FORMATS`.

    Args:
        file: A seekable file, positioned at its start.

    Raises:
        ImageRejectedError: If the image is outside the size limits, or the file holds several images.
        Exception: The decoder's own error, if the file is corrupt or has another format.
    """
    with Image.open(file, formats=_FORMATS) as image:
        _select_frame(image)
        check_size(*image.size)
        file.seek(0)
        content = file.read()
        image_format = "JPEG" if image.format == "MPO" else str(image.format)
        if image_format == "PNG":
            # Decoding does not verify the CRCs of the pixel data.
            Image.open(BytesIO(content), formats=["PNG"]).verify()
        # For a PNG, `getexif` decodes the whole image, in case metadata follows the pixels.
        has_metadata = image_format != "PNG" or any(keyword in content for keyword in _PNG_ORIENTATION_KEYWORDS)
        exif = image.getexif() if has_metadata else Image.Exif()
        orientation = exif.get(ExifTags.Base.Orientation, 1)
        icc_profile, pixel_aspect = _get_icc_profile(image, exif), _get_pixel_aspect(image)
        if image_format == "JPEG":
            samples = stored = _apply_orientation(_decode_jpeg_file(content), orientation)
        elif image_format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name != "raw":
            samples, stored = _decode_scaled_ppm(image, content)
        elif _has_16_bit_colour(image, content):
            samples_16_bit = _apply_orientation(_decode_16_bit_samples(image, content), orientation)
            samples, stored = samples_16_bit, np.right_shift(samples_16_bit[..., :3], 8).astype(np.uint8, order="C")
        else:
            ImageOps.exif_transpose(image, in_place=True)
            mode = "RGBA" if image.has_transparency_data else "RGB"
            samples = np.asarray(image if image.mode == mode else image.convert(mode))
            stored = samples[..., :3]
        pixels = convert_to_8_bit(samples[..., :3])
        # With 8 bits stored in 16, the high bytes of all images are zero and cannot identify one.
        stored_pixels = convert_to_8_bit(stored) if samples.itemsize == 1 or stored.any() else pixels
        if samples.shape[2] > 3 and image.has_transparency_data:
            alpha = samples[..., 3]
            pixels = pixels * (alpha >= alpha.max() / 2)[..., None]
    if orientation in _TRANSPOSED_ORIENTATIONS:
        pixel_aspect = 1 / pixel_aspect
    return render_image(DecodedImage(pixels, stored_pixels, image_format), icc_profile, pixel_aspect)


def _select_frame(image: Image.Image) -> None:
    """Seek to the file's only full-size image. Previews, pyramid levels and masks do not count."""
    if isinstance(image, TiffImageFile):
        pages = []
        for index in range(image.n_frames):
            image.seek(index)
            is_primary = not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_PREVIEW_OR_MASK
            pages.append((is_primary, max(image.size), index))
        _, max_length, selected_index = max(pages, key=lambda page: page[:2])
        image_count = sum(is_primary and length > (max_length + 1) // 2 for is_primary, length, _ in pages)
        image.seek(selected_index)
    elif isinstance(image, MpoImageFile):
        image_count, primary_layout = 1, (image.size, image.mode)
        for index, entry in enumerate((image.mpinfo or {})[_MP_ENTRIES][1:], start=1):
            # An editor can remove a secondary image and leave its index entry.
            with suppress(SyntaxError, ValueError, EOFError):
                image.seek(index)
                is_preview = "Thumbnail" in entry["Attribute"]["MPType"]
                image_count += not is_preview and (image.size, image.mode) == primary_layout
        image.seek(0)
    else:
        image_count = getattr(image, "n_frames", 1)
    if image_count > 1:
        raise ImageRejectedError(ImageRejection.MULTIPLE_IMAGES)


def _get_icc_profile(image: Image.Image, exif: Image.Exif) -> bytes | None:
    if isinstance(icc_profile := image.info.get("icc_profile"), bytes):
        return icc_profile
    # Cameras that follow the DCF standard mark Adobe RGB with two tags, and embed no profile.
    exif_tags = exif.get_ifd(ExifTags.IFD.Exif)
    is_adobe_rgb = (
        exif_tags.get(ExifTags.Base.ColorSpace) == _UNCALIBRATED_COLOUR_SPACE
        and ExifTags.IFD.Interop in exif_tags
        and exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"
    )
    return create_adobe_rgb_profile() if is_adobe_rgb else None


def _get_pixel_aspect(image: Image.Image) -> float:
    """Return a pixel's width divided by its height. Zero and extreme densities are placeholders, and give 1."""
    densities = (image.info.get(name) for name in ("jfif_density", "dpi", "aspect", "resolution"))
    x_density, y_density = map(float, next(filter(None, densities), (1, 1)))
    is_plausible = x_density > 0 and 1 / MAX_PIXEL_ASPECT <= y_density / x_density <= MAX_PIXEL_ASPECT
    return y_density / x_density if is_plausible else 1.0


def _apply_orientation(samples: Samples, orientation: int) -> Samples:
    if orientation in _TRANSPOSED_ORIENTATIONS:
        samples = samples.swapaxes(0, 1)
    return np.ascontiguousarray(np.flip(samples, _FLIPPED_AXES.get(orientation, ())))


def _decode_jpeg_file(content: bytes) -> Samples:
    stream = parse_jpeg(content)
    if len(stream.component_ids) == 4:
        cmyk = decode_jpeg(stream, convert_ycbcr=bool(stream.adobe_transform))
        return np.asarray(Image.frombytes("CMYK", cmyk.shape[1::-1], cmyk.tobytes(), "raw", "CMYK;I").convert("RGB"))
    return convert_to_8_bit(decode_jpeg(stream, convert_ycbcr=stream.is_lossy and stream.declares_ycbcr is not False))


def _decode_scaled_ppm(image: ImageFile, content: bytes) -> tuple[Samples, Pixels]:
    """Return the samples of a PPM that is plain text or whose maxval is not 255, and those samples scaled by maxval."""
    codec_name, _, offset, arguments = image.tile[0]
    _, max_value = cast(tuple[str, int], arguments)
    sample_count = 3 * image.width * image.height
    if codec_name == "ppm_plain":
        samples = np.array(re.sub(rb"#[^\r\n]*", b"", content[offset:]).split()[:sample_count], dtype=np.uint16)
    else:
        samples = np.frombuffer(content, ">u2" if max_value > 255 else "u1", sample_count, offset)
    samples = samples.reshape(image.height, image.width, 3)
    scaled = np.rint(np.arange(1 << 16) / max_value * 255).clip(max=255).astype(np.uint8)[samples]
    # A maxval of 65535 is often only the size of the container, for a sensor of at most 14 bits.
    return (samples if max_value == 0xFFFF and samples.max() < 1 << 14 else scaled), scaled


def _has_16_bit_colour(image: Image.Image, content: bytes) -> bool:
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImageFile):
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return image.format == "PNG" and content[_PNG_BIT_DEPTH_OFFSET] == 16


def _decode_16_bit_samples(image: Image.Image, content: bytes) -> Samples:
    if isinstance(image, TiffImageFile):
        samples = np.asarray(imagecodecs.tiff_decode(content, index=image.tell()))
        return np.moveaxis(samples, 0, -1) if image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2 else samples
    samples = np.asarray(imagecodecs.png_decode(content))
    if samples.shape[2] < 3:
        raise ImageRejectedError(ImageRejection.NO_COLOUR)
    return samples
