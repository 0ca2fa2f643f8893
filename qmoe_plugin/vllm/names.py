"""The values of `--quantization` that ask for qmoe."""

from qmoe_kernels import SCHEMES

PREFIX = "qmoe-"
NAMES = ("qmoe", *(PREFIX + scheme for scheme in SCHEMES))
