"""Checkpoints that real producers wrote, each with an `expected.npz`."""

import os
from pathlib import Path

FIXTURES = Path(__file__).parent.parent / "fixtures" / "checkpoints"


def published(pattern="*"):
    """The fixtures, and those in the folder that `QMOE_TEST_CHECKPOINTS` names."""
    roots = [FIXTURES, *map(Path, filter(None, [os.environ.get("QMOE_TEST_CHECKPOINTS")]))]
    found = {path.parent.name: path.parent for root in roots for path in root.glob(f"{pattern}/expected.npz")}
    return [found[name] for name in sorted(found)]


def all_matrices(checkpoint):
    routed = [w for experts in checkpoint.experts.values() for p in experts.projections for w in p.weights]
    return checkpoint.weights | {weight.name: weight for weight in routed}
