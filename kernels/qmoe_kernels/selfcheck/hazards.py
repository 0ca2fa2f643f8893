"""Known miscompiles, as they look in NVIDIA's machine code."""

import re
from collections.abc import Iterator

Code = list[tuple[int, str]]
"""Each instruction's address, and its text with any predicate."""

_MOST_GROUPS = 64
_PREDICATE = re.compile(r"@!?U?P\w+ ")
_LEFT_IN_REGISTERS = re.compile(r"\w+GMMA\S* R\d+, R(\d+),")
_RESULT = re.compile(r"(\S+) (?:U?P\w+, )*R(\d+)")
_NO_RESULT = re.compile(
    r"ST|LDGSTS|BAR|RED|CCTL|\w+GMMA|WARPSYNC|NANOSLEEP|BRX|CALL|RET|\w*SETP|R2UR|R2P|MATCH"
)
_REFILL = re.compile(r"LDGSTS|UTMALDG")


def _written(text: str) -> set[int]:
    if _NO_RESULT.match(text) or not (found := _RESULT.match(text)):
        return set()
    name, first = found[1], int(found[2])
    four, two = re.search(r"\.128|^LDSM.*\.4$", name), re.search(r"\.64|WIDE|^CS2R$|^LDSM.*\.2$", name)
    return set(range(first, first + (4 if four else 2 if two else 1)))


def _paths(code: Code) -> list[tuple[str, list[int]]]:
    """Each instruction without its predicate, and the places of those that may follow it."""
    places, found = {address: place for place, (address, _) in enumerate(code)}, []
    for place, (_, line) in enumerate(code):
        text = _PREDICATE.sub("", line)
        jump = re.match(r"BRA\b(.*)0x(\w+)", text)
        ends = (jump and not jump[1].strip()) or text.startswith(("EXIT", "RET"))
        onward = [] if (ends and text == line) or place + 1 == len(code) else [place + 1]
        found.append((text, onward + ([places[int(jump[2], 16)]] if jump else [])))
    return found


def register_races(code: Code) -> Iterator[str]:
    """Writes to a register that an unfinished `wgmma` still reads, along every path through the kernel."""
    paths, start = _paths(code), (0, (frozenset[int](),))
    pending: list[tuple[int, tuple[frozenset[int], ...]]] = [start]
    seen = set(pending)
    while pending:
        # The registers that each group of wgmmas in flight reads. The last group is still open.
        place, groups = pending.pop()
        text, onward = paths[place]
        if "GMMA" in text:
            if found := _LEFT_IN_REGISTERS.match(text):
                groups = (*groups[:-1], groups[-1] | set(range(int(found[1]), int(found[1]) + 4)))
            if "gsb0" in text:
                groups = (*groups, frozenset())
            if len(groups) > _MOST_GROUPS:
                groups = (groups[0] | groups[1], *groups[2:])
        elif text.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(text.split()[-1], 16) :]
        elif any(_written(text) & group for group in groups):
            yield text
        for state in ((following, groups) for following in onward):
            if state not in seen:
                seen.add(state)
                pending.append(state)


def early_refills(code: Code) -> Iterator[str]:
    """Copies into shared memory that follow a wait for `wgmma`s with no barrier between.

    A wait holds only its own four warps. In a larger block, the others may still be reading that stage.
    """
    paths = _paths(code)
    pending = [place for place, (text, _) in enumerate(paths) if text.startswith("WARPGROUP.DEPBAR")]
    seen = set(pending)
    while pending:
        text, onward = paths[pending.pop()]
        if _REFILL.match(text):
            yield text
        elif not text.startswith("BAR.SYNC"):
            pending += set(onward) - seen
            seen.update(onward)
