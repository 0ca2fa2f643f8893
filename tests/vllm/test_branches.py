"""Placeholders are floats and skip the branches of vLLM's loaders on a format, so each has been reviewed."""

from pathlib import Path

import yaml

from tests.vllm.branches import find_branches


def test_every_branch_on_a_format_has_been_reviewed():
    reviewed = yaml.safe_load(Path(__file__).with_name("reviewed_branches.yaml").read_text())
    found = {file: len(conditions) for file, conditions in find_branches().items()}
    assert found == reviewed, "read the loaders that `python -m tests.vllm.branches FILE` points to"
