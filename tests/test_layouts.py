"""A layout is read rightly, or refused with a command that reads it. It is never read as something else."""

import shlex

import pytest
from helpers import cli
from published import LAYOUTS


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
