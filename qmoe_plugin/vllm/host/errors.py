"""How the host platform refuses a feature."""

from qmoe_kernels.errors import QmoeError


def unsupported(feature: str, remedy: str = "") -> QmoeError:
    return QmoeError(f"Without a GPU, qmoe's host platform does not support {feature}. {remedy}".strip())
