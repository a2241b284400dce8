"""ONNX Runtime Web, fetched once into the cache."""

import tarfile
from pathlib import Path
from typing import NamedTuple

from nin.data.download import download_from
from nin.data.named import Host

_ARCHIVE = "onnxruntime-web-1.31.1.tgz"
_HOST = Host(
    "https://registry.npmjs.org/onnxruntime-web/-/",
    {_ARCHIVE: "bdccdb9fbb9ab537247c0c734e9b1d2b1b338b4f2a09faa58f0dc1cfa27c312c"},
)


class Runtime(NamedTuple):
    script: bytes
    wasm: bytes


def archive() -> Path:
    return download_from([_HOST], "onnxruntime-web") / _ARCHIVE


def load_runtime() -> Runtime:
    with tarfile.open(archive()) as package:

        def read(name: str) -> bytes:
            member = package.extractfile(f"package/dist/{name}")
            assert member is not None
            return member.read()

        return Runtime(script=read("ort.wasm.bundle.min.mjs"), wasm=read("ort-wasm-simd-threaded.wasm"))
