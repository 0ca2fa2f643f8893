#include "tiles.h"

namespace qmoe {

void multiply_int16(const Panel& panel, const InputLayout& layout, const char* const* rows, int count,
                    PanelRow* out) {
  with_code(panel.format, [&](auto element, auto bits) {
    if constexpr (element != Element::E4M3)
      with_decoder<Int16Sums, element, bits>(panel.format, [&]<class Code>(std::type_identity<Code>) {
        multiply<Code>(panel, layout, rows, count, out);
      });
  });
}

}  // namespace qmoe
