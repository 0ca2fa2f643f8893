"""Reading the paired layout, in which weights that meet float activations are stored.

K is cut into steps of 128. One row's step is a few 32-bit words, each holding pairs of neighbouring codes
16 bits apart, because that is how a tensor core wants them in a register. Shifting a word brings up the
pair 16 or more columns along, which the same thread needs. So no value ever moves between threads.
`layout.py` writes the layout.

No code is converted: its bits are laid into a 16-bit float, most often a subnormal one, where they are
worth the code's value over some power of two, the unit.
"""

import triton.language as tl

from qmoe_kernels.triton.launching.launch import device_function
from qmoe_kernels.triton.primitives.intrinsics import convert, fma, mask

BAND = tl.constexpr(8)
"""The rows whose records for one step lie together."""

BOTH = tl.constexpr(0x10001)


@device_function
def concatenate(left: tl.tensor, right: tl.tensor) -> tl.tensor:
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
def _halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@device_function
def _constant(like: tl.tensor, VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return convert(tl.full((1, 1), VALUE, tl.float32), DTYPE).broadcast_to(like.shape)


@device_function
def _times(values: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    return fma(values, _constant(values, FACTOR, values.dtype), _constant(values, 0.0, values.dtype))


@device_function
def _records(start: tl.tensor, rows: tl.tensor, band_stride: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    return start + (rows // BAND * band_stride * BAND + rows % BAND) * WORDS


@device_function
def locate(w: tl.tuple, matrix: tl.tensor, rows: tl.tensor, step: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Where the codes of `rows` begin in that step."""
    start = w.codes + (matrix * w.matrix_stride + step) * (BAND * 4 * W.bits)
    return _records(start, rows, w.row_stride, 4 * W.bits)


@device_function
def _load(records: tl.tensor, step: tl.tensor, COUNT: tl.constexpr, WORDS: tl.constexpr) -> tl.tensor:
    """The first `COUNT` words of one step's records, which have `WORDS` each."""
    pointers = records[:, None] + tl.arange(0, COUNT)[None, :] + tl.cast(step, tl.int64) * (BAND * WORDS)
    return tl.load(pointers).to(tl.uint32, bitcast=True)


@device_function
def _by_column(words: tl.tensor) -> tl.tensor:
    """Each thread's words are stored side by side, so that it takes them in one load."""
    return words.reshape(words.shape[0], 4, words.shape[1] // 4).permute(0, 2, 1).reshape(words.shape)


@device_function
def _load_field(records: tl.tensor, step: tl.tensor, BITS: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    if BITS == 1:
        # Sixteen codes to a half would span threads, so this field's halves are bytes.
        start = (records + tl.cast(step, tl.int64) * (BAND * 4 * W.bits)).to(tl.pointer_type(tl.uint16))
        words = tl.load(start[:, None] + tl.arange(0, 8)[None, :]).to(tl.uint32)
        words |= words << 8
    else:
        words = _load(records, step, 4 * BITS, 4 * W.bits)
    return _by_column(words)


@device_function
def _shift_down(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Copies of the words, with each `BITS`-wide code in turn at the bottom of its half."""
    for level in tl.static_range(4):
        if 8 >> level >= BITS and (level > 0 or BITS > 1):
            words = concatenate(words, words >> (8 >> level))
    return words


# A decoder takes the words of a step's low field, and of its high field if it has one. It gives
# [rows, 128] floats, and their units.


@device_function
def decode_uint(words: tl.tensor, high: tl.tensor, W: tl.constexpr) -> tuple:
    """Bfloat16 is linear in its low eight bits. A float16's mantissa adds to 1024, which `W.bias` undoes."""
    if W.bits == 4 and W.carrier == tl.bfloat16:
        # The upper nibble can stay where it is, at a smaller unit.
        pairs = _shift_down(words, 8)
        low = _halves(mask(pairs, 0x0F * BOTH, 0, W.target), W.carrier)
        values = concatenate(low, _halves(mask(pairs, 0xF0 * BOTH, 0, W.target), W.carrier))
        units = concatenate(_constant(low, W.unit, W.work), _constant(low, W.unit / 16, W.work))
    else:
        BASE: tl.constexpr = 0x6400 if W.carrier == tl.float16 else 0
        pairs = mask(_shift_down(words, W.low_bits), (2**W.low_bits - 1) * BOTH, BASE * BOTH, W.target)
        if W.bits > W.low_bits:
            high = _shift_down(high, W.bits - W.low_bits)
            pairs |= high << W.low_bits & (2**W.bits - 2**W.low_bits) * BOTH
        values = _halves(pairs, W.carrier)
        units = _constant(values, W.unit, W.work)
    return values, units


@device_function
def _e4m3_floats(pairs: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """From the top byte of each half. The exponent goes to the low end of the carrier's."""
    DOWN: tl.constexpr = 4 if W.carrier == tl.bfloat16 else 1
    return _halves(
        pairs & 0x8000 * BOTH | mask(pairs >> DOWN, (0x7F00 >> DOWN) * BOTH, 0, W.target), W.carrier
    )


@device_function
def decode_e4m3(words: tl.tensor, high: None, W: tl.constexpr) -> tuple:
    values = _e4m3_floats(concatenate(words << 8, words), W)
    return values, _constant(values, W.unit, W.work)


@device_function
def decode_e2m1(words: tl.tensor, high: None, W: tl.constexpr) -> tuple:
    """Three codes in four are stored where a rotation puts them in a bfloat16. A product gathers the last."""
    gathered = mask(words, 0x1B * BOTH, 0, W.target) * 0x1084
    pairs = concatenate(
        concatenate(words, words >> 3 | words << 29), concatenate(words >> 6 | words << 26, gathered)
    )
    values = _halves(mask(pairs, 0x81C0 * BOTH, 0, W.target), W.carrier)
    return values, _constant(values, W.unit, W.work)


# These decode the top byte of each half as a bfloat16 scale.


@device_function
def pair_e8m0(pairs: tl.tensor, W: tl.constexpr) -> tl.tensor:
    bits = _halves(mask(pairs >> 1, 0x7F80 * BOTH, 0, W.target), tl.uint16)
    if not W.folded:
        bits = tl.maximum(bits, tl.full(bits.shape, 0x40, tl.uint16))
    return bits.to(tl.bfloat16, bitcast=True)


@device_function
def pair_e4m3(pairs: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """These scales have so small a range that they can carry the codes' unit, which saves a product."""
    return _times(_times(_e4m3_floats(pairs, W), 2.0**120), W.unit)


@device_function
def _scales_and_shifts(words: tl.tensor, W: tl.constexpr) -> tuple:
    """A step's scales [rows, groups] as floats, and their offsets or zero points as stored."""
    shifts = words
    if W.pair_scales is not None:
        scales = interleave(W.pair_scales(words << 8, W), W.pair_scales(words, W))
    else:
        scales = words if W.scale_dtype == tl.float32 else _halves(words, tl.uint16)
        if W.scale_dtype == tl.uint8:
            scales = interleave(scales.to(tl.uint8), (scales >> 8).to(tl.uint8))
        if W.entries == 2:
            scales, shifts = scales.reshape(scales.shape[0], scales.shape[1] // 2, 2).split()
        scales = scales.to(W.scale_dtype, bitcast=True)
        if W.scale_dtype != W.work or W.late:
            scales = W.decode_scale(scales)
    return scales, shifts


@device_function
def read(
    w: tl.tuple, matrix: tl.tensor, rows: tl.tensor, step: tl.tensor, copied: tl.tensor, W: tl.constexpr
) -> tuple:
    """One step of `rows` over `W.gain`, as [rows, 128] of `W.work`; and scales [rows, 1] if they are late.

    `copied` are the step's words, if the copy engine has brought them.
    """
    records, high = locate(w, matrix, rows, 0, W), None
    if copied is None:
        words = _load_field(records, step, W.low_bits, W)
    else:
        words = _by_column(copied.to(tl.uint32, bitcast=True))
    if W.bits > W.low_bits:
        high = _load_field(records + 4 * W.low_bits, step, W.bits - W.low_bits, W)
    values, units = W.decode(words, high, W)
    values = convert(values, W.work)
    less, plus, late = _constant(values, -W.bias / W.gain, W.work), _constant(values, 0.0, W.work), 1.0
    if W.scaled:
        start = w.scales + matrix * w.scale_matrix_stride * (BAND * W.scale_words)
        records = _records(start, rows // W.block_rows, w.scale_row_stride, W.scale_words)
        scales, shifts = _scales_and_shifts(
            _load(records, step // W.block_steps, W.scale_words, W.scale_words), W
        )
        if W.has_zero:
            less = spread(convert((shifts.to(tl.float32) + W.bias) * (-1.0 / W.gain), W.work), 128)
        if W.has_offset:
            offsets = convert(shifts.to(W.scale_dtype, bitcast=True), W.work)
            plus = spread(offsets if W.gain == 1 else _times(offsets, 1.0 / W.gain), 128)
    if not W.folded:
        values = fma(values, units, less)
    if W.late:
        # A lone 16-bit scale is stored twice.
        late = scales if scales.shape[1] == 1 else scales.split()[0][:, None]
    elif W.scaled:
        values = fma(values, spread(scales, 128), plus)
    return values, late
