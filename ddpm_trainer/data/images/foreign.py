"""Formats that hold images and are not read, each with a way to go on."""

HEAD_BYTES = 352
"""As much of a file as it takes to tell."""

_AS_PNG = "export the images as PNG"
_AS_ARRAY = "save the images as .npy with numpy.save"
_UNPACK = "unpack it first"

# The offset of a signature, the signature, the format and the way on.
_SIGNATURES = (
    (128, b"DICM", "DICOM", _AS_PNG),
    (344, b"n+1\0", "NIfTI", _AS_ARRAY),
    (0, b"NRRD000", "NRRD", _AS_ARRAY),
    (0, b"SIMPLE  =", "FITS", _AS_ARRAY),
    (0, b"MATLAB ", "MATLAB", _AS_ARRAY),
    (0, b"\x89HDF\r\n", "HDF5", _AS_ARRAY),
    (0, b"CDF\x01", "NetCDF", _AS_ARRAY),
    (16, b"\xde\xc0\xef\xbe", "LMDB", _AS_PNG),
    (0, b"%PDF-", "PDF", _AS_PNG),
    (4, b"ftyp", "video", "export its frames as PNG"),
    (8, b"AVI ", "video", "export its frames as PNG"),
    (0, b"\x1aE\xdf\xa3", "video", "export its frames as PNG"),
    (0, b"7z\xbc\xaf", "7z", _UNPACK),
    (0, b"Rar!", "RAR", _UNPACK),
    *(
        (0, bytes([0x80, protocol]), "Python pickle", f"for CIFAR-10 give --data cifar10, or else {_AS_ARRAY}")
        for protocol in range(2, 6)
    ),
)

# Those without a signature of their own, by how their names end.
_ENDINGS = (
    ((".dcm",), "DICOM", _AS_PNG),
    ((".nii.gz",), "NIfTI", _AS_ARRAY),
    ((".tfrecord", ".tfrecords", ".tfrec"), "TFRecord", _AS_PNG),
    ((".pt", ".pth", ".safetensors"), "PyTorch tensor", _AS_ARRAY),
    ((".xlsx", ".xls", ".ods"), "spreadsheet", "save it as CSV"),
    ((".zip", ".tar", ".tar.gz", ".tgz", ".npy", ".npz", ".parquet"), "nested archive", _UNPACK),
    ((".zst", ".lz4"), "Zstandard or LZ4", _UNPACK),
)


def foreign_format(name: str, head: bytes) -> tuple[str, str] | None:
    """Return the format of a file that is no image of ours, and the way on, if its start or its name tells."""
    for offset, signature, kind, way_on in _SIGNATURES:
        if head.startswith(signature, offset):
            return kind, way_on
    return next(((kind, way_on) for endings, kind, way_on in _ENDINGS if name.lower().endswith(endings)), None)
