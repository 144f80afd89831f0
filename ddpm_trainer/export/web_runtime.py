"""onnxruntime-web, which runs an exported page's graphs: where it is published, and the hashes that pin it.

To move to another version, change it here and in package.json. The tests then name any hash that differs.
"""

import base64
import hashlib
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

from ddpm_trainer.core.console import say
from ddpm_trainer.errors import TrainerError, first_line

VERSION = "1.31.1"
ADDRESS = f"https://cdn.jsdelivr.net/npm/onnxruntime-web@{VERSION}/dist/"

_TIMEOUT = 60  # seconds of silence


class RuntimeFile(NamedTuple):
    """A file of the runtime, with its hash in the form of Subresource Integrity."""

    name: str
    integrity: str


BUILDS = {
    "wasm": (
        RuntimeFile("ort.wasm.bundle.min.mjs", "sha256-Ub1xaBdXZzJKsKz8/EypSglqOCbj66yczE8ZXrhl+N0="),
        RuntimeFile("ort-wasm-simd-threaded.wasm", "sha256-S4hMIDsPpI0Fe+MzLGVRP/hao8W93WlGrMD6t+zaAB0="),
    ),
    "webgpu": (
        RuntimeFile("ort.webgpu.bundle.min.mjs", "sha256-yQJ1/80OdOiSn1J4QM6TOTmb/UXxGnSIfkuBqJOQe3A="),
        RuntimeFile("ort-wasm-simd-threaded.asyncify.wasm", "sha256-yjGelTnNDx4pHPVgdHYBIerzllD12/hLblLAf0spROw="),
    ),
}
"""Each backend's module and its WebAssembly. The build for WebGPU is twice the size, so only a GPU gets it."""


def fetch_runtime(package: str | None) -> dict[str, bytes]:
    """Return every file of the runtime by its name: from a folder of its npm package, or else downloaded."""
    if package is None:
        say(f"Downloading onnxruntime-web {VERSION}.")
    address = ADDRESS if package is None else f"{Path(package, 'dist').absolute().as_uri()}/"
    return {file.name: _fetch(address + file.name, file.integrity) for build in BUILDS.values() for file in build}


def _fetch(address: str, integrity: str) -> bytes:
    advice = f"Run `npm install onnxruntime-web@{VERSION}`, and give --runtime-from node_modules/onnxruntime-web."
    try:
        with urlopen(address, timeout=_TIMEOUT) as response:
            content: bytes = response.read()
    except (OSError, HTTPException) as error:
        raise TrainerError(f"Cannot read {address}: {getattr(error, 'reason', first_line(error))}. {advice}") from error
    found = f"sha256-{base64.b64encode(hashlib.sha256(content).digest()).decode()}"
    if found != integrity:
        raise TrainerError(f"{address} is not that of onnxruntime-web {VERSION}: its hash is {found}. {advice}")
    return content
