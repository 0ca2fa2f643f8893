// Quantized panels. A few tokens multiply weights as they are decoded. With more, the first few also save
// the decoded weights, a chunk that stays in cache at a time, and the others read those.
#pragma once

#include "decoders.h"
#include "panel.h"

namespace qmoe {
namespace {

// As many as leave the sums and one step's weights in registers.
constexpr int kDecodingTokens = kLanes == 4 ? 2 : kLanes == 8 ? 4 : 8;
constexpr int kReusingTokens = kLanes == 4 ? 3 : kLanes == 8 ? 6 : 8;
constexpr int kSavedBandBytes = 32 << 10;

// What a span's header says of V vectors of rows. A zero point becomes an offset.
template <int V>
struct Terms {
  f32v scales[V], offsets[V];

  // The offsets are what remains once the sums have had the constant zero taken away.
  template <bool Offsets>
  QMOE_INLINE void decode(const Format& format, ScaleType type, float middle, const char* header,
                          int64_t stride) {
    decode_scales(type, header, stride, scales);
    if (!Offsets) return;
    const char* shifts = header + kBand * format.scale_bytes;
    if (format.shift == Shift::OFFSET) {
      decode_scales(type, shifts, stride, offsets);
      QMOE_UNROLL (v, V) offsets[v] = fma(splat(middle), scales[v], offsets[v]);
    } else {
      QMOE_UNROLL (v, V) {
        const char* at = shifts + v / kBandVectors * stride + v % kBandVectors * kLanes;
        const f32v zeros = format.shift == Shift::NONE ? f32v{} : to_floats(i32v(load_bytes(at)));
        offsets[v] = (middle - zeros) * scales[v];
      }
    }
  }
};

// The floats that are saved for each group: 32 scales, then 32 offsets.
constexpr int kSavedTerms = 2 * kPanel;

// A run of whole spans of one panel, or a group of one span.
struct Chunk {
  const Format& format;
  const int64_t stream_bytes, span_units, group_units;
  const float middle;
  // Weights are asked for `lead` bytes ahead. From `turn` in the first band on, that is `leap` further.
  const int64_t lead, leap;
  const char* const turn;
  const char *header, *codes;  // of the first span and the first unit
  int64_t input_offset = 0, units;
  float* terms = nullptr;
  char* saved = nullptr;
  // While saved weights are reused, the next chunk is fetched: this far from here for each unit.
  const char* upcoming = nullptr;
  int64_t upcoming_step = 0;

  Chunk(const Panel& panel, const InputLayout& layout)
      : format(panel.format),
        stream_bytes(format.stream_bytes()),
        span_units(format.span / kUnit),
        group_units(layout.group / kUnit),
        middle(constant_zero(format, layout.product)),
        lead(std::min<int64_t>(kPrefetchBytes, format.band_bytes)),
        leap(panel.next - panel.bands - format.band_bytes),
        turn(panel.bands + format.band_bytes - lead),
        header(panel.bands),
        codes(header + format.header_bytes),
        units(format.units()) {}
};

QMOE_INLINE const GroupHeader& header_of(const char* group) {
  return *reinterpret_cast<const GroupHeader*>(group);
}

// Weights that are marked as read once leave the engine's code and the KV cache in the last-level cache. On
// Intel that mark also keeps them out of the second level, which would slow the stream.
QMOE_INLINE bool marks_weights() {
#if defined(QMOE_AVX512) && defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

template <int B, int Bytes>
QMOE_INLINE void prefetch(const char* from, int64_t stride, bool read_once) {
  QMOE_UNROLL (b, B) {
    QMOE_UNROLL (line, (Bytes + 63) / 64) {
      if (read_once) __builtin_prefetch(from + b * stride + line * 64, 0, 0);
      else __builtin_prefetch(from + b * stride + line * 64);
    }
  }
}

// Adds one unit of B bands, `stride` bytes apart, times the inputs at `at` of M rows. Steps take turns
// among C sums.
template <bool Saves, class Code, int B, int C, int M, int V>
QMOE_INLINE void add_unit(Code (&decoders)[B], const char* unit, int64_t stride, const char* const (&x)[M],
                          int64_t at, char* saved, typename Code::Sums (&sums)[C][M][V]) {
  QMOE_UNROLL (step, Code::Sums::kSteps) {
    const int position = Code::position(step);
    i32v weights[V];
    QMOE_UNROLL (v, V) {
      const int b = v / kBandVectors, vector = v % kBandVectors;
      weights[v] = decoders[b].decode(opaque(unit + b * stride), step, vector);
      const int place = b * kSavedBandBytes + Decoded<typename Code::Sums>::offset(position, vector);
      if (Saves) write(opaque(saved) + place, weights[v]);
    }
    QMOE_UNROLL (m, M) {
      const i32v input = read<int32_t>(x[m] + at + 4 * position) + i32v{};
      QMOE_UNROLL (v, V) sums[step % C][m][v].add(weights[v], input);
    }
  }
}

// Scales one group's sums into the running totals.
template <bool Offsets, int M, int V, class Sums>
QMOE_INLINE void add_group(const Sums (&sums)[M][V], const Terms<V>& terms, const char* const (&x)[M],
                           int64_t at, float* totals) {
  at = opaque(at);
  asm volatile("" : "+r"(totals));  // or the compiler moves the totals to the stack, at twice the loads
  QMOE_UNROLL (m, M) {
    const f32v scale = splat(header_of(x[m] + at).scale), sum = splat(header_of(x[m] + at).sum);
    QMOE_UNROLL (v, V) {
      f32v total = load(totals + m * kPanel + v * kLanes);
      if (Offsets) total = fma(terms.offsets[v], sum, total);
      total = fma(sums[m][v].total() * scale, terms.scales[v], total);
      store(totals + m * kPanel + v * kLanes, total);
    }
  }
}

// Adds a chunk times M rows to `out`, B bands at a time.
template <class Code, int M, bool Saves = false>
void tile(const Chunk& chunk, const char* const* rows, PanelRow* out) {
  using Sums = typename Code::Sums;
  constexpr bool kReuses = std::is_base_of_v<Decoded<Sums>, Code>;
  constexpr int kUnits = Code::kUnits;
  constexpr int B = M == 1 || kBandVectors == 1 ? 2 : 1, V = B * kBandVectors;
  constexpr int C = Sums::kSplits && M <= 2 && !kUnits ? 2 : 1;
  const int64_t stride = kReuses ? kSavedBandBytes : chunk.stream_bytes;
  const int64_t group_units = kUnits ? kUnits : chunk.group_units;
  const bool has_offsets = Code::kMayShift && !kUnits && chunk.format.has_offsets();
  const bool read_once = marks_weights();
  Code decoders[B];
  const char* x[M];
  QMOE_UNROLL (m, M) x[m] = rows[m];

  for (int64_t band = 0; band < 2; band += B) {
    char* saved = chunk.saved + band * kSavedBandBytes;
    const char *header = chunk.header + band * stride, *unit = kReuses  ? saved
                                                               : kUnits ? header
                                                                        : chunk.codes + band * stride;
    const char *turn = chunk.turn + band * stride, *upcoming = chunk.upcoming + band * chunk.stream_bytes;
    float* saved_terms = chunk.terms + band * kBand;
    int64_t at = chunk.input_offset, in_span = 0, ahead = 0;
    for (int64_t left = chunk.units; left > 0; left -= group_units) {
      if constexpr (!kReuses) {
        if (kUnits) header = unit, unit += kBand;
        else if (in_span == chunk.span_units) header = unit, unit += chunk.format.header_bytes, in_span = 0;
        in_span += group_units;
        ahead = chunk.lead + (header < turn ? 0 : chunk.leap);
        prefetch<B, 64>(header + ahead, stride, read_once);
      }
      const int64_t header_at = at;
      Sums sums[C][M][V];
      QMOE_UNROLL (c, C) {
        QMOE_UNROLL (m, M) {
          QMOE_UNROLL (v, V) sums[c][m][v].start(c ? 0 : header_of(x[m] + at).start);
        }
      }
      at += sizeof(GroupHeader);

      const auto next_unit = [&]() QMOE_LAMBDA {
        at = opaque(at), unit = opaque(unit);
        if constexpr (kReuses) {
          QMOE_UNROLL (b, B) __builtin_prefetch(upcoming + b * chunk.stream_bytes, 0, 2);
          upcoming += chunk.upcoming_step;
        } else {
          prefetch<B, Code::kBytes>(unit + ahead, stride, read_once);
        }
        add_unit<Saves>(decoders, unit, stride, x, at, saved, sums);
        unit += Code::kBytes, at += 4 * Sums::kSteps, saved += Saves * Decoded<Sums>::kBytes;
      };
      if constexpr (kUnits > 0) {
        QMOE_UNROLL (i, kUnits) next_unit();
      } else {
        const int64_t stop = at + std::min(left, group_units) * 4 * Sums::kSteps;
        do next_unit();
        while (at != stop);
      }

      if constexpr (C == 2) {
        QMOE_UNROLL (m, M) {
          QMOE_UNROLL (v, V) sums[0][m][v].merge(sums[1][m][v]);
        }
      }
      const auto finish = [&]<bool Offsets>() QMOE_LAMBDA {
        Terms<V> terms;
        if constexpr (!kReuses)
          terms.template decode<Offsets>(chunk.format, Code::scale_type(chunk.format), chunk.middle, header,
                                         stride);
        QMOE_UNROLL (v, V) {
          float *scales = saved_terms + v * kLanes, *offsets = scales + kPanel;
          if (kReuses) terms.scales[v] = load(scales);
          if (kReuses && Offsets) terms.offsets[v] = load(offsets);
          if (Saves) store(scales, terms.scales[v]);
          if (Saves && Offsets) store(offsets, terms.offsets[v]);
        }
        add_group<Offsets>(sums[0], terms, x, header_at, *out + band * kBand);
      };
      if (has_offsets) finish.template operator()<true>();
      else finish.template operator()<false>();
      if (kReuses || Saves) saved_terms += kSavedTerms;
    }
  }
}

template <class Code, int Most>
constexpr auto kTiles = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array{&tile<Code, I + 1>...};
}(std::make_integer_sequence<int, Most>{});

template <class Code>
void multiply(const Panel& panel, const InputLayout& layout, const char* const* rows, int count,
              PanelRow* out) {
  const Format& format = panel.format;
  Chunk chunk(panel, layout);
  // A tile of both bands streams them from end to end.
  if (count == 1 || (kBandVectors == 1 && count <= kDecodingTokens))
    return kTiles<Code, kDecodingTokens>[count - 1](chunk, rows, out);

  using Saved = Fixed<Decoded<typename Code::Sums>, Code::kUnits>;
  constexpr int kSavedUnits = kSavedBandBytes / Saved::kBytes;
  alignas(64) char saved[2 * kSavedBandBytes];
  alignas(64) float terms[kSavedUnits * kSavedTerms];
  chunk.terms = terms, chunk.saved = saved;
  // Few tokens wait on memory, and short chunks keep both bands streaming.
  static_assert(kSavedUnits / 4 * kUnit >= kMaxSpan);
  const int64_t most = (count > 2 * kDecodingTokens ? kSavedUnits : kSavedUnits / 4) / chunk.span_units;
  for_even_runs(0, format.spans(), most, [&](int64_t first, int64_t spans) {
    chunk.header = panel.bands + first * format.span_bytes(),
    chunk.codes = chunk.header + format.header_bytes;
    chunk.units = std::min(format.units() - first * chunk.span_units, spans * chunk.span_units);
    chunk.input_offset = first * layout.span_bytes;
    if (count <= kDecodingTokens) return kTiles<Code, kDecodingTokens>[count - 1](chunk, rows, out);

    tile<Code, kDecodingTokens, true>(chunk, rows, out);
    const int64_t bytes = spans * format.span_bytes(),
                  tiles = ceil_div(count - kDecodingTokens, kReusingTokens);
    chunk.upcoming = first + spans < format.spans() ? chunk.header + bytes : panel.next;
    chunk.upcoming_step = std::min<int64_t>(ceil_div(bytes, tiles * chunk.units), 64);
    for_even_runs(kDecodingTokens, count, kReusingTokens, [&](int first, int size) {
      kTiles<Saved, kReusingTokens>[size - 1](chunk, rows + first, out + first);
      chunk.upcoming += chunk.units * chunk.upcoming_step;
    });
  });
}

// Calls `body` with the decoder, which is `Fixed` where the format is an MX or NVFP4 one that fits.
template <class Sums, Element E, int Bits, class Body>
QMOE_INLINE void with_decoder(const Format& format, Body&& body) {
  using Code = Decoder<Sums, E, Bits>;
  if constexpr (E != Element::UINT)
    if (format.scale == ScaleType::E8M0 && format.span == 2 * kUnit && format.units() % 2 == 0)
      return body(std::type_identity<Fixed<Code, 2, ScaleType::E8M0>>{});
  if constexpr (E == Element::E2M1)
    if (format.scale == ScaleType::E4M3 && format.span == kUnit)
      return body(std::type_identity<Fixed<Code, 1, ScaleType::E4M3>>{});
  body(std::type_identity<Code>{});
}

}  // namespace
}  // namespace qmoe
