"""Read the pickled CIFAR batches as plain data. No class or function that a file names is ever looked up."""

import io
import pickle
import pickletools
from typing import Any


class _Array:
    """Stands in for NumPy's array, dtype and their makers, and keeps only the bytes that it is handed."""

    def __init__(self, *state: Any) -> None:
        self.__setstate__(state)

    def __setstate__(self, state: Any) -> None:
        self.content = max((item for item in state if isinstance(item, (bytes, bytearray))), key=len, default=b"")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("ndarray", "dtype", "_reconstruct", "_frombuffer"):
            return _Array
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in protocol 2
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not plain data")


def unpickle(content: bytes) -> dict[str, Any]:
    """The file's dictionary, with text keys and with each array as its bytes. Raises `ValueError` on anything else."""
    try:
        # A dry pass checks every stated length against the file, before the real one allocates by them.
        for operation, argument, _ in pickletools.genops(content):
            if operation.name.endswith("PUT") and isinstance(argument, int) and argument > len(content):
                raise ValueError("its memo is larger than the file")
        fields = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        return {text(key): value.content if isinstance(value, _Array) else value for key, value in fields.items()}
    except Exception as error:  # a damaged pickle can raise nearly any
        raise ValueError(str(error)) from None


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
