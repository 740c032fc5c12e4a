"""Image files in the formats that cameras and archives use."""

import io

import numpy as np
from PIL import Image
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate


def encode_image(pixels, image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


def save_dicom(path, pixels, *, stream=None, syntax=uid.ExplicitVRLittleEndian, **tags):
    """Write a DICOM file. `stream` is the compressed frame that an encapsulated transfer `syntax` requires."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.OphthalmicPhotography8BitImageStorage, "1.2.3"
    colour_space = "RGB" if pixels.ndim == 3 else "MONOCHROME2"
    dataset.set_pixel_data(np.ascontiguousarray(pixels), colour_space, 8 * pixels.itemsize, generate_instance_uid=False)
    dataset.file_meta.TransferSyntaxUID = syntax
    if stream:
        dataset.PixelData = encapsulate([stream])
        dataset["PixelData"].VR = "OB"
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
