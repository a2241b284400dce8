"""Which class means that nothing is present."""

import re
import unicodedata
from collections.abc import Sequence

from nin.errors import unknown

_NOTHING = re.compile(
    r"good|ok|okay|normal|none|nothing|background|healthy|negative|nominal|intact|flawless"
    r"|(no|non|not)(defect|defective|defects|finding|findings|anomaly|damage|fault|crack|tumor|tumour)"
    r"|(defect|fault)free|undamaged"
)


def means_nothing(name: str) -> bool:
    return bool(_NOTHING.fullmatch(re.sub(r"[\W_\d]", "", name.casefold())))


def find_background(classes: Sequence[str], asked: str | bool | None) -> int | None:
    """`asked` is a class, False for none, or None to go by the names. Two such names, as in a rating, make neither."""
    if isinstance(asked, str):
        name = unicodedata.normalize("NFC", asked)
        if name not in classes:
            raise unknown("class for --background", name, classes)
        return classes.index(name)
    found = [i for i, name in enumerate(classes) if means_nothing(name)]
    return found[0] if len(found) == 1 and asked is not False else None
