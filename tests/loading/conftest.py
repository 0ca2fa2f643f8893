from tests.convert.conftest import out, source, tiny  # noqa: F401
