"""Hugging Face parquet files: an image column, a label column, and the split in the file's name."""

import json
import re
import threading
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from nin.data.listing import File, Listing, Sample, Skipped, split_named
from nin.data.sources.tree import check_unpacked
from nin.errors import ImageError, InputError, some


def read_parquet(files: list[File]) -> Listing:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError("Reading parquet needs pyarrow. Install it with: pip install pyarrow") from None
    lock = threading.Lock()

    @lru_cache(2)
    def row_group(path: str, column: str, group: int) -> Any:
        with pyarrow.parquet.ParquetFile(path) as table:
            return table.read_row_group(group, [column]).column(0)

    def read(path: str, column: str, group: int, row: int) -> bytes:
        try:
            with lock:
                content = (row_group(path, column, group)[row].as_py() or {}).get("bytes")
        except (pyarrow.ArrowException, OSError) as error:
            raise ImageError(f"its row group is damaged: {error}") from None
        if content is None:
            raise ImageError("its bytes are not in the file")
        return content

    samples, skipped = [], []
    for file in files:
        try:
            with pyarrow.parquet.ParquetFile(file.name) as table:
                groups = [table.metadata.row_group(i) for i in range(table.num_row_groups)]
                check_unpacked(file.name, sum(group.total_byte_size for group in groups))
                image_column, label_column, names = _columns(table.schema_arrow, file.name)
                labels = table.read([label_column]).column(0).to_pylist()
        except (pyarrow.ArrowException, OSError, json.JSONDecodeError) as error:
            raise InputError(f"{file.name} is not a readable parquet file: {error}") from None
        places = [(i, row) for i, group in enumerate(groups) for row in range(group.num_rows)]
        split = _split(Path(file.name), alone=len(files) == 1)
        for i, (place, label) in enumerate(zip(places, labels, strict=True)):
            image = File(f"{file.name}#{i}", f"{file.stamp} {i}", partial(read, file.name, image_column, *place))
            if label is None or label == -1:
                skipped.append(Skipped(image.name, "it has no label"))
            elif names and label not in range(len(names)):
                raise InputError(f"Row {i} of {file.name} has the label {label!r}, beyond its {len(names)} classes.")
            else:
                samples.append(Sample(image, names[label] if names else str(label), split))
    if not samples:
        raise InputError(f"No row of {some(file.name for file in files)} has a label.")
    return Listing.of(samples, skipped)


def _split(path: Path, alone: bool) -> str:
    words = [*re.split(r"[-_.]", path.stem), path.parent.name]
    split = next(filter(None, map(split_named, words)), None)
    if split is None and not alone and re.fullmatch(r"(?!data-).+-\d+-of-\d+.*", path.stem):
        raise InputError(f"{path} belongs to a split other than train, validation or test. Move it away.")
    return split or "train"


def _columns(schema: Any, name: str) -> tuple[str, str, list[str]]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    images = [field.name for field in schema if str(field.type).startswith("struct") and "bytes:" in str(field.type)]
    labels = {
        k: f.get("names", []) for k, f in features.items() if isinstance(f, dict) and f.get("_type") == "ClassLabel"
    }
    usual = [column for column in ("label", "labels", "fine_label") if column in (labels or schema.names)]
    candidates = usual[:1] or list(labels)
    if len(images) != 1 or len(candidates) != 1 or "list" in str(schema.field(candidates[0]).type):
        raise InputError(f"{name} needs one image column and one label column; it has {some(schema.names)}.")
    return images[0], candidates[0], labels.get(candidates[0], [])
