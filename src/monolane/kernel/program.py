"""A row of blocks as the loops of device/program.cuh. Unrolled layers would outgrow the instruction cache."""

import math
import re
from collections import Counter
from collections.abc import Sequence

_MAX_PERIOD = 16  # blocks in a pattern that repeats, such as three layers with a window and one without
_MAX_COPIES = 2  # of one block in the loops. With more, the blocks go by a table, which costs a branch for each
_TABLE_BITS = 4  # for each block
_WORD_BLOCKS = 64 // _TABLE_BITS


def program_of(blocks: Sequence[str]) -> str:
    """The C++ type that runs the blocks of these names."""
    loops, kinds = f"Repeat<1, {', '.join(_fold(blocks))}>", list(dict.fromkeys(blocks))
    copies = Counter(re.findall(r"\w+", loops))
    if max(copies[kind] for kind in kinds) <= _MAX_COPIES or len(kinds) > 1 << _TABLE_BITS:
        return loops
    rows = [blocks[first : first + _WORD_BLOCKS] for first in range(0, len(blocks), _WORD_BLOCKS)]
    words = [sum(kinds.index(block) << _TABLE_BITS * place for place, block in enumerate(row)) for row in rows]
    return f"Tabled<Table<{len(blocks)}, {', '.join(f'{word:#x}' for word in words)}>, {', '.join(kinds)}>"


def _fold(blocks: Sequence[str]) -> list[str]:
    """Turns repeats of a pattern into loops."""
    folded = []
    while blocks:
        repeats = [(_repeats(blocks, period), period) for period in range(1, _MAX_PERIOD + 1)]
        count, period = max((each for each in repeats if each[0] > 1), key=math.prod, default=(1, 1))
        rest = blocks[count * period :]
        if period > 1 and rest[1:period] == blocks[1:period]:
            others = blocks[1] if period == 2 else f"Repeat<1, {', '.join(_fold(blocks[1:period]))}>"
            folded.append(f"Hybrid<{count + 1}, {blocks[0]}, {rest[0]}, {others}>")
            blocks = rest[period:]
            continue
        folded.append(f"Repeat<{count}, {', '.join(_fold(blocks[:period]))}>" if count > 1 else blocks[0])
        blocks = rest
    return folded


def _repeats(blocks: Sequence[str], period: int) -> int:
    count = 1
    while blocks[count * period : (count + 1) * period] == blocks[:period]:
        count += 1
    return count
