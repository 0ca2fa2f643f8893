#include "tiles.h"

#if defined(QMOE_INT8)
namespace qmoe {
namespace {

// Adds the remainders of each row's refined groups.
template <class Code>
void refine(const Panel& panel, const InputLayout& layout, const char* const* rows, int count,
            PanelRow* out) {
  const Format& format = panel.format;
  Chunk chunk(panel, layout);
  for (int m = 0; m < count; ++m)
    for (int64_t first = 0; first < layout.groups; first += 8)
      for (auto marks = layout.marked(rows[m], first, Precision::REFINED); marks; marks &= marks - 1) {
        const uint32_t group = first + std::countr_zero(marks) / 8, unit = group * chunk.group_units;
        const uint32_t span = unit / uint32_t(chunk.span_units);
        chunk.header = panel.bands + span * format.span_bytes();
        chunk.codes = chunk.header + format.header_bytes + (unit - span * chunk.span_units) * Code::kBytes;
        chunk.units = std::min(chunk.group_units, format.units() - unit);
        chunk.input_offset = layout.plane_bytes + group * layout.group_bytes;
        tile<Code, 1>(chunk, rows + m, out + m);
      }
}

}  // namespace

void multiply_int8(const Panel& panel, const InputLayout& layout, const char* const* rows, int count,
                   PanelRow* out) {
  with_code(panel.format, [&](auto element, auto bits) {
    if constexpr (bits <= Int8Sums::kMostBits) {
      with_decoder<Int8Sums, element, bits>(panel.format, [&]<class Code>(std::type_identity<Code>) {
        multiply<Code>(panel, layout, rows, count, out);
        refine<Code>(panel, layout, rows, count, out);
      });
    }
  });
}

}  // namespace qmoe
#endif
