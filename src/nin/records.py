"""Frozen, typed records: the base of architectures, recipes and model cards, and how users' TOML files become them."""

from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from nin.errors import InputError

MAX_SIDE = 2048
MAX_TOML_BYTES = 1 << 20

Side = Annotated[int, msgspec.Meta(ge=1, le=MAX_SIDE)]
Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Record(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return msgspec.structs.replace(self, **changes)

    def checked(self) -> Self:
        """This record, once its fields are known to have their declared types and ranges."""
        return self.parse(msgspec.to_builtins(self, enc_hook=lambda scalar: scalar.item()), type(self).__name__.lower())

    @classmethod
    def parse(cls, fields: Any, origin: object) -> Self:
        try:
            return msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            raise InputError(f"Invalid {origin}: {str(error).replace('`$.', '`')}.") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_TOML_BYTES >> 20} MiB for a TOML file.")
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from None
