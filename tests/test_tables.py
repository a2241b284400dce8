"""Label tables: CSV and Hugging Face parquet."""

import io
import json
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import noise, write_files
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import nin
from nin.data.dataset import load
from nin.data.sources import open_source

CLEAN = "path,label\nimg/a.png,cat\nimg/b c.png,dog\nimg/é.png,dog\n"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("table"), "img/a.png", "img/b c.png", "img/é.png")


def read(root, text):
    (root / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    listing = open_source(root / "labels.csv")
    return {
        file.name.rpartition("/")[2]: (listing.classes[label], split)
        for split, part in listing.parts.items()
        for file, label in zip(part.files, part.labels, strict=True)
    }


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Tom's labels, March; final\n\n" + CLEAN,
        "My labels,\n,\n" + CLEAN.replace("cat\n", "cat\n\n,\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("path,label", "File Name,Class"),
        CLEAN.replace("path,label", "Datei,Klasse"),
        CLEAN.removeprefix("path,label\n"),
        CLEAN.replace("img/", "").replace(".png", ""),
        CLEAN.replace("\n", ",,\n"),
        CLEAN + CLEAN,
        ',labels,image\n0,cat,img/a.png\n1,"dog","./img/b c.png"\n2,dog,img/é.png',
        '"path";"label";"note"\n"img/a.png";"cat";"a, b; c"\n"img/b c.png";"dog";"two\nlines"\n"img/é.png";"dog";""',
    ],
)
def test_every_spelling_reads_as_the_clean_file(root, text):
    assert read(root, text) == {"a.png": ("cat", "train"), "b c.png": ("dog", "train"), "é.png": ("dog", "train")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
        (CLEAN.replace("cat", "cat, tabby"), "3 cells in row 2"),
        (CLEAN.replace("cat", '"cat'), "row 2"),
        (CLEAN.replace("cat", "Dog"), "'Dog' in row 2 and 'dog' in row 3"),
        (CLEAN + "img/a.png,dog\n", "row 5 .* row 2"),
        ("path,label,split\nimg/a.png,cat,tarin\n", "'tarin' in row 2"),
        ("a,b,c\nimg/a.png,cat,1\n", "no row of headings"),
        (CLEAN.replace("img/", "gone/"), "no such file"),
        ("path,split\nimg/a.png,train\n", "no row of headings"),
        ("", "No column"),
    ],
)
def test_an_ambiguous_table_names_the_cause(root, text, message):
    with pytest.raises(nin.InputError, match=message):
        read(root, text)


def test_splits_missing_files_and_a_folder_that_holds_a_table(root):
    text = "path,label,split\nimg/a.png,cat,Train\nimg/b c.png,dog,validation\nimg/é.png,dog,TEST\nimg/x.png,dog,test\n"
    assert [split for _, split in read(root, text).values()] == ["train", "val", "test"]
    found = nin.inspect(root)
    assert found.classes == ["cat", "dog"] and "row 5" in found.skipped[0]["reason"]


@given(st.integers(0, len(CLEAN)), st.text(',;"\n\t\0 a\\', max_size=5))
def test_a_damaged_table_gives_rows_or_a_message(root, place, damage):
    try:
        assert set(read(root, CLEAN[:place] + damage + CLEAN[place:])) <= {"a.png", "b c.png", "é.png"}
    except nin.InputError as error:
        assert "labels.csv" in str(error)


def test_parquet(tmp_path):
    def encoded(seed):
        Image.fromarray(noise(seed)).save(buffer := io.BytesIO(), "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    features = {"photo": {"_type": "Image"}, "kind": {"_type": "ClassLabel", "names": ["zebra", "ant"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    for name, labels in (("train", [0, 1, 1]), ("validation", [1]), ("test", [-1])):
        table = pa.table({"photo": [encoded(i) for i in range(len(labels))], "kind": labels}, metadata=metadata)
        pq.write_table(table, tmp_path / f"{name}-00000-of-00001.parquet", row_group_size=2)
    found = nin.inspect(tmp_path)
    assert found.splits == {"train": {"ant": 2, "zebra": 1}, "val": {"ant": 1}} and len(found.skipped) == 1
    assert (load(open_source(tmp_path), (12, 12)).splits["train"].pixels(2) == noise(2)).all()
    (tmp_path / "bad.parquet").write_text("no")
    with pytest.raises(nin.InputError, match="not a readable parquet"):
        nin.inspect(tmp_path)


@pytest.mark.parametrize(
    ("labels", "kept"),
    [
        ("na ka na", "na ka na"),
        ("NA EU NA", "NA EU NA"),
        ("1 2 NA", "1 2"),
        ("+ - -", "+ - -"),
        ("cat dog -", "cat dog"),
    ],
)
def test_a_label_that_looks_like_a_blank_is_judged_by_its_fellows(root, labels, kept):
    rows = (f"img/{name}.png,{label}" for name, label in zip(("a", "b c", "é"), labels.split(), strict=True))
    assert [label for label, _ in read(root, "\n".join(["path,label", *rows])).values()] == kept.split()


def write_parquet(path, count, class_names=None, **columns):
    images = []
    for i in range(count):
        Image.fromarray(noise(zlib.crc32(f"{path.parts[-2:]} {i}".encode()))).save(buffer := io.BytesIO(), "PNG")
        images.append({"bytes": buffer.getvalue(), "path": None})
    features = {name: {"_type": "ClassLabel", "names": names} for name, names in (class_names or {}).items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"image": images, "label": ["a", "b"] * (count // 2)} | columns, metadata=metadata), path)


@pytest.mark.parametrize(
    "names",
    [
        "default/partial-train/0000 default/partial-test/0000",
        "train-part0/0000 test-part0/0000",
        "train eval",
        "data/train-00000-of-00001-9f3c data/test-00000-of-00001-77ab",
    ],
)
def test_parquet_splits_as_hugging_face_means_them(tmp_path, names):
    for name, count in zip(names.split(), (6, 2), strict=True):
        write_parquet(tmp_path / f"{name}.parquet", count)
    write_files(tmp_path, "sample.png", "assets/banner.png", "assets/figures/one.png")
    assert nin.inspect(tmp_path).splits == {"train": {"a": 3, "b": 3}, "test": {"a": 1, "b": 1}}


def test_parquet_columns(tmp_path):
    columns = {"source": [0, 0, 1, 1], "split": ["train", "train", "test", "test"], "patient_id": [1, 1, 2, 3]}
    write_parquet(tmp_path / "all.parquet", 4, {"source": ["web", "lab"]}, **columns)
    found = nin.inspect(tmp_path)
    assert (found.splits, found.groups) == ({s: {"a": 1, "b": 1} for s in ("train", "test")}, {"train": 1, "test": 2})
    assert nin.inspect(tmp_path, labels="source").classes == ["lab", "web"]


def test_parquet_configurations_are_not_merged(tmp_path):
    for configuration in ("cropped", "full"):
        write_parquet(tmp_path / configuration / "train-00000-of-00001.parquet", 4)
    with pytest.raises(nin.InputError, match=f"nin inspect {tmp_path}/cropped"):
        nin.inspect(tmp_path)
    assert nin.inspect(tmp_path / "cropped").splits == {"train": {"a": 2, "b": 2}}
