"""Small image files to test with."""

import io

import numpy as np
from PIL import Image

from mdsdi.util.seeds import stream


def picture(*names, bright=False, size=12, format="PNG"):
    """Noise, seeded by `names`, that is dark or bright."""
    pixels = stream(*names).randint(0, 100, (size, size, 3)) + 155 * bright
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, format)
    return file.getvalue()


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def dicom(pixels, **tags):
    """A CT slice of these 16-bit values, or a colour picture of 8-bit ones."""
    import pydicom

    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    file.set_pixel_data(
        pixels,
        "RGB" if pixels.dtype == np.uint8 and pixels.ndim == 3 else "MONOCHROME2",
        8 * pixels.itemsize,
        generate_instance_uid=False,
    )
    file.update(tags)
    file.save_as(content := io.BytesIO(), enforce_file_format=True)
    return content.getvalue()


def layout(domains=("a", "b", "c", "d"), classes=("cat", "dog"), count=11):
    """Files by path. The first class is dark and the others are bright."""
    return {
        f"{domain}/{label}/{index}.png": picture(domain, label, index, bright=label != classes[0])
        for domain in domains
        for label in classes
        for index in range(count)
    }


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def make_folder(root, **options):
    return write_files(root, layout(**options))
