"""Reading the paired layout, in which weights that meet float activations are stored.

K is cut into steps of 128. One row's step is a few 32-bit words, each holding pairs of neighbouring codes
16 bits apart, because that is how a tensor core wants them in a register. Shifting a word brings up the
pair 16 or more columns along, which the same thread needs. So no value ever moves between threads.
`layout.py` writes the layout.
"""

import triton.language as tl

from qmoe_kernels.triton.intrinsics import convert, fma, mask
from qmoe_kernels.triton.launch import device_function


@device_function
def _concatenate(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@device_function
def interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.join(even, odd).reshape(even.shape[0], 2 * even.shape[1])


@device_function
def spread(per_group: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, groups] -> [rows, WIDTH]."""
    ROWS: tl.constexpr = per_group.shape[0]
    GROUPS: tl.constexpr = per_group.shape[1]
    return per_group[:, :, None].broadcast_to(ROWS, GROUPS, WIDTH // GROUPS).reshape(ROWS, WIDTH)


@device_function
def _load_words(records: tl.tensor, offset: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """One field's words. Each thread's are stored side by side, so that it takes them in one load."""
    words = tl.load(records[:, None] + tl.arange(0, 4 * BITS)[None, :] + offset).to(tl.uint32, bitcast=True)
    return words.reshape(words.shape[0], 4, BITS).permute(0, 2, 1).reshape(words.shape)


@device_function
def _load_pairs(records: tl.tensor, offset: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """[rows, 64] words with a pair of codes at bits 0 and 16, and other codes above them."""
    pairs = _load_words(records, offset, BITS)
    for level in tl.static_range(4):
        if BITS << level < 16:
            pairs = _concatenate(pairs, pairs >> (BITS << level))
    return pairs


@device_function
def _as_floats(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@device_function
def _constant(like: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    return convert(tl.full((1, 1), VALUE, tl.float32), like.dtype).broadcast_to(like.shape)


# A decoder gives [rows, 128] floats of the dtype `W.carrier`. A code's value is `float * W.unit - W.bias`.


@device_function
def decode_uint(records: tl.tensor, offset: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """A code laid into the mantissa of 128 (bfloat16) or 1024 (float16) is added to that number."""
    BOTH: tl.constexpr = 0x10001
    BASE: tl.constexpr = (0x4300 if W.carrier == tl.bfloat16 else 0x6400) * BOTH
    pairs = _load_pairs(records, offset, W.low_bits)
    if W.bits > W.carrier.fp_mantissa_width:
        # Eight bits overflow bfloat16's mantissa. The top one chooses between adding -256 and -128.
        low = _as_floats(mask(pairs, 0x7F * BOTH, BASE, W.target), W.carrier)
        high = _as_floats(mask(pairs, 0x80 * BOTH, 0xC380 * BOTH, W.target), W.carrier)
        values = fma(low, _constant(low, 1.0), high)
    else:
        pairs = mask(pairs, (2**W.low_bits - 1) * BOTH, BASE, W.target)
        if W.bits > W.low_bits:
            high = _load_pairs(records + 4 * W.low_bits, offset, W.bits - W.low_bits)
            pairs |= high << W.low_bits & (2**W.bits - 2**W.low_bits) * BOTH
        values = _as_floats(pairs, W.carrier)
    return values


@device_function
def decode_e4m3(records: tl.tensor, offset: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Exponent and mantissa go to the low end of the carrier's exponent, so subnormals need no case."""
    words = _load_words(records, offset, 8)
    pairs = _concatenate(words << 8, words)
    DOWN: tl.constexpr = 4 if W.carrier == tl.bfloat16 else 1
    sizes = mask(pairs >> DOWN, 0x7F007F00 >> DOWN, 0, W.target)
    return _as_floats(pairs & 0x80008000 | sizes, W.carrier)


@device_function
def decode_e2m1(records: tl.tensor, offset: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """As for E4M3. The bits of three codes in four are stored where one shift puts them in a bfloat16."""
    FIELDS: tl.constexpr = 0x81C081C0
    words = _load_words(records, offset, 4)
    last = words << 1 & 0x80008000 | mask(words >> 3, 0x01800180, 0, W.target) | words >> 7 & 0x00400040
    first = mask(_concatenate(words, words << 3), FIELDS, 0, W.target)
    return _as_floats(
        _concatenate(first, _concatenate(mask(words << 6, FIELDS, 0, W.target), last)), W.carrier
    )


@device_function
def _load_entries(
    w: tl.tuple, matrix: tl.tensor, rows: tl.tensor, step: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """The words that hold a step's scales, each followed by its offset or zero point if it has one."""
    blocks = matrix * w.scale_matrix_stride + rows // W.block_rows
    pointers = w.scales + blocks[:, None] * W.scale_words + tl.arange(0, W.scale_words)[None, :]
    offset = tl.cast(step // W.block_steps, tl.int64) * w.scale_column_stride * W.scale_words
    return tl.load(pointers + offset).to(tl.uint32, bitcast=True)


@device_function
def _split_entries(words: tl.tensor, W: tl.constexpr) -> tl.tensor:
    if W.scale_dtype != tl.float32:
        words = interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    if W.scale_dtype == tl.uint8:
        words = interleave(words.to(tl.uint8), (words >> 8).to(tl.uint8))
    return words


@device_function
def _entry_value(entries: tl.tensor, W: tl.constexpr) -> tl.tensor:
    values = entries.to(W.scale_dtype, bitcast=True)
    return values if W.scale_dtype == W.work else convert(W.decode_scale(values), W.work)


@device_function
def read(w: tl.tuple, matrix: tl.tensor, rows: tl.tensor, step: tl.tensor, W: tl.constexpr) -> tuple:
    """One step of `rows` as [rows, 128] in the dtype `W.work`, and the scales [rows, 1] if they are late."""
    records = w.codes + (matrix * w.matrix_stride + rows) * (4 * W.bits)
    values = convert(W.decode(records, tl.cast(step, tl.int64) * w.column_stride * (4 * W.bits), W), W.work)
    less, plus, scales = _constant(values, -W.bias), _constant(values, 0.0), 1.0
    if W.scaled:
        entries = _split_entries(_load_entries(w, matrix, rows, step, W), W)
        if W.entries == 2:
            entries, shifts = entries.reshape(entries.shape[0], entries.shape[1] // 2, 2).split()
        if W.has_zero:
            less = spread(convert(-W.bias - shifts.to(tl.float32), W.work), 128)
        if W.has_offset:
            plus = spread(_entry_value(shifts, W), 128)
    values = fma(values, _constant(values, W.unit), less)
    if W.late:
        if entries.shape[1] == 2:
            entries, _ = entries.split()
        scales = W.decode_scale(entries.to(W.scale_dtype, bitcast=True)).reshape(entries.shape[0], 1)
    elif W.scaled:
        values = fma(values, spread(_entry_value(entries, W), 128), plus)
    return values, scales
