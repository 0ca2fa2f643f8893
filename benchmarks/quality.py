"""The table and plot of docs/quality.md. Conversions that WORK_FOLDER already holds are used as they are.

python benchmarks/quality.py WORK_FOLDER [OTHER_PRODUCERS_CHECKPOINT ...]
"""

import subprocess
import sys
from pathlib import Path

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONVERSIONS = {
    "int4-g64-plain": "--recipe int4-g64 --no-search",
    "int4-g64": "--recipe int4-g64",
    "calibrated-4.66": "--bits 4.66 --calibrate builtin",
    "nvfp4": "--recipe nvfp4",
}


def qmoe(*arguments: str | Path) -> None:
    subprocess.run([Path(sys.executable).with_name("qmoe"), *arguments], check=True)


def main(work: Path, others: list[str]) -> None:
    for name, options in CONVERSIONS.items():
        if not (work / name).exists():
            qmoe("convert", GRANITE, work / name, *options.split())
    qmoe("compare", GRANITE, *(work / name for name in CONVERSIONS), *others, "--plot", work / "quality.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
