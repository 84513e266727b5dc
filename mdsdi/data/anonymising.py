"""A DICOM file with only what its picture needs, so that no name or id is stored."""

import io
from typing import Any

PICTURE_ELEMENTS = """
    SamplesPerPixel PhotometricInterpretation PlanarConfiguration NumberOfFrames Rows Columns BitsAllocated BitsStored
    HighBit PixelRepresentation PixelPaddingValue PixelPaddingRangeLimit WindowCenter WindowWidth VOILUTFunction
    RescaleIntercept RescaleSlope LUTDescriptor LUTData PixelPresentation
    ExtendedOffsetTable ExtendedOffsetTableLengths PixelData FloatPixelData DoubleFloatPixelData
""".split()
PICTURE_SEQUENCES = """
    ModalityLUTSequence VOILUTSequence SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence
    FrameVOILUTSequence PixelValueTransformationSequence
""".split()


def anonymised(file: Any) -> bytes:
    """`file` is a pydicom dataset. Text that is burnt into the pixels stays."""
    import pydicom

    bare = _picture_part(file)
    bare.preamble = bytes(128)
    bare.file_meta = pydicom.FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = file.file_meta.TransferSyntaxUID
    content = io.BytesIO()
    bare.save_as(content)
    return content.getvalue()


def _picture_part(elements: Any) -> Any:
    from pydicom import Dataset
    from pydicom.datadict import keyword_for_tag

    part = Dataset()
    for tag in elements.keys():  # noqa: SIM118  (iterating would parse every value, and some are malformed)
        keyword = keyword_for_tag(tag)
        if keyword in PICTURE_SEQUENCES:
            setattr(part, keyword, [_picture_part(item) for item in elements[tag].value])
        elif keyword in PICTURE_ELEMENTS or keyword.endswith(("ColorLookupTableDescriptor", "ColorLookupTableData")):
            part.add(elements[tag])
    return part
