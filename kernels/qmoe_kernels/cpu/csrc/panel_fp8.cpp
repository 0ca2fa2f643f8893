#include "tiles.h"

namespace qmoe {

void multiply_fp8(const Panel& panel, const InputLayout& layout, const char* const* rows, int count,
                  PanelRow* out) {
  const auto run = [&]<class Code>(std::type_identity<Code>) {
    multiply<Code>(panel, layout, rows, count, out);
  };
#if defined(QMOE_BF16)
  if (layout.product == Product::BFLOAT16)
    return with_decoder<Bfloat16Sums, Element::E4M3, 8>(panel.format, run);
#endif
  with_decoder<Float32Sums, Element::E4M3, 8>(panel.format, run);
}

}  // namespace qmoe
