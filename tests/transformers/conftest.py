import functools

import pytest

from tests.tiny import write_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, dialect)` gives a folder, which tests must not change."""

    @functools.cache
    def folder(family, dialect):
        return write_tiny(tmp_path_factory.mktemp(f"{family}-{dialect}"), family, dialect)

    return lambda family, dialect="float": folder(family, dialect)
