"""A layout is read rightly, or refused with a command that reads it. It is never read as something else."""

import shlex
import shutil

import pytest
from helpers import cli, write_files
from published import LAYOUTS, masks, pictures, table


def suggested(outcome):
    return [shlex.split(line)[1:] for line in outcome.err.splitlines() if line.startswith("  nin ")]


@pytest.mark.parametrize("name", LAYOUTS)
def test_published_layouts(name, tmp_path):
    expected = LAYOUTS[name](tmp_path)
    bare = cli("inspect", tmp_path / expected.data, "--json")
    if expected.unasked:
        assert bare.code == 0, bare.err
        assert bare.json["splits"] == expected.splits
    else:
        assert bare.code == 2, bare.out
    if expected.splits is None:
        return
    told = cli("inspect", tmp_path / expected.data, "--json", *expected.options)
    assert told.code == 0, told.err
    assert told.json["splits"] == expected.splits
    assert sum(told.json["groups"].values()) == expected.groups
    if not expected.unasked:
        assert any(cli(*command).code == 0 for command in suggested(bare)), bare.err


def counts(root, *options):
    outcome = cli("inspect", root, "--json", *options)
    assert outcome.code == 0, outcome.err
    return outcome.json["splits"]


@pytest.mark.parametrize(
    "folders", ["part_1 part_2", "images annotations", "batch1 batch2 batch3", "patient1 patient2", "cat dog unlabeled"]
)
def test_folders_that_look_like_something_else_are_classes_only_when_asked(tmp_path, folders):
    write_files(tmp_path, *(f"{folder}/{i}.png" for folder in folders.split() for i in range(2)))
    refusal = cli("inspect", tmp_path)
    assert refusal.code == 2
    assert cli(*suggested(refusal)[-1], "--json").json["classes"] == sorted(folders.split())


@pytest.mark.parametrize(
    "folders",
    ["valid invalid", "bus train truck", "class1 class2", "photos drawings", "gloves masks", "s1 s2 s3 s4 s5"],
)
def test_classes_with_such_words_in_their_names_are_classes(tmp_path, folders):
    write_files(tmp_path, *(f"{folder}/{i}.png" for folder in folders.split() for i in range(2)))
    assert counts(tmp_path) == {"train": dict.fromkeys(folders.split(), 2)}


def test_a_table_that_disagrees_with_the_folders_is_a_question(tmp_path):
    root = write_files(tmp_path / "it's here", *(f"{kind}/{kind}{i}.png" for kind in ("cat", "dog") for i in range(3)))
    rows = [f"{kind}{i}.png,{kind}" for kind in ("cat", "dog") for i in range(3)]
    table(root / "labels.csv", "file,label", rows)
    table(root / "answers.csv", "path,label,probability,error", "cat/cat0.png,dog,0.6,")
    table(root / "credits.csv", "file,photographer", rows[:1], "cat1.png,b", "cat2.png,b")
    assert counts(root) == {"train": {"cat": 3, "dog": 3}}
    table(root / "labels.csv", "file,label", "cat0.png,dog", rows[1:])
    by_table, by_folders = (cli(*command).json["splits"] for command in suggested(cli("inspect", root, "--json")))
    assert (by_table, by_folders) == ({"train": {"cat": 2, "dog": 4}}, {"train": {"cat": 3, "dog": 3}})


@pytest.mark.parametrize("prefix", ["/home/ann/data/", "C:\\Users\\ann\\", "../input/set/", "https://example.org/a/"])
def test_another_machines_paths_never_name_the_wrong_file(tmp_path, prefix):
    write_files(tmp_path, "cat/1.png", "cat/2.png", "dog/1.png")
    rows = (f"{prefix}{name},{name[:3]}" for name in ("cat/1.png", "cat/2.png", "dog/1.png", "dog/2.png"))
    table(tmp_path / "t.csv", "path,label", rows)
    found = cli("inspect", tmp_path / "t.csv", "--json").json
    assert found["splits"] == {"train": {"cat": 2, "dog": 1}} and "row 5" in found["skipped"][0]["reason"]


def test_what_a_pattern_or_a_glob_leaves_out_is_said(tmp_path):
    write_files(tmp_path, "a/cat_1.png", "a/dog_1.png", "a/logo.png", "old/cat_2.png", "a/dog_2.tmp.png")
    options = ("--label-pattern", r"(cat|dog)_", "--exclude", "old", "--exclude", "a/*.tmp.*")
    found = cli("inspect", tmp_path, "--json", *options).json
    assert found["splits"] == {"train": {"cat": 1, "dog": 1}} and "--exclude old leaves out 1 file(s)" in found["notes"]
    assert found["skipped"] == [{"path": str(tmp_path / "a/logo.png"), "reason": "it does not match --label-pattern"}]
    for pattern, cause in (("(", "not a regular"), ("cat", "one pair of brackets"), ("(cow)", "matches none")):
        assert cause in cli("inspect", tmp_path, "--label-pattern", pattern).err


def test_masks_are_known_by_their_own_names_too(tmp_path):
    pictures(tmp_path, [f"{kind}/img_{i}.png" for kind in ("good", "bad") for i in range(3)])
    masks(tmp_path, [*(f"bad/mask_{i}.png" for i in range(3)), *(f"extra/img_{i}_seg.png" for i in range(3))])
    assert counts(tmp_path) == {"train": {"bad": 3, "good": 3}}


def test_a_run_or_a_log_among_numbered_images_is_no_table(run, tmp_path):
    pictures(tmp_path, [f"{'ab'[i % 2]}/{i}.png" for i in range(8)])
    shutil.copytree(run, tmp_path / "run")
    table(tmp_path / "log.csv", "epoch,stage", (f"{i},{'warm' if i < 3 else 'main'}" for i in range(8)))
    found = cli("inspect", tmp_path, "--json").json
    assert found["splits"] == {"train": {"a": 4, "b": 4}} and "run/" not in " ".join(found["notes"])


def test_one_hot_columns_in_any_notation_and_with_a_slip(tmp_path):
    pictures(tmp_path, [f"p{i}.png" for i in range(12)])
    rows = [f"p{i},{i % 2:e},{'FALSE' if i % 2 else 'TRUE'}" for i in range(12)]
    table(tmp_path / "t.csv", "image,odd,even", rows)
    assert counts(tmp_path) == {"train": {"even": 6, "odd": 6}}
    table(tmp_path / "t.csv", "image,odd,even", "p0,#REF!,TRUE", rows[1:])
    assert "odd is '#REF!' in row 2" in cli("inspect", tmp_path).err
