// The token-expert pairs of an MoE layer, sorted by expert.
#pragma once

#include "projection.h"

namespace qmoe {

struct Routing {
  std::vector<int64_t> tokens, pairs;  // For each sorted pair: its token, and its place in the routing.
  std::vector<float> shares;
  std::vector<Block> blocks;
  std::vector<int64_t> chosen;  // each pair's expert or -1, in the tokens' order
  const int64_t top_k;

  // An expert for which `is_held` is false counts as none.
  Routing(Indices ids, const void* weights, DType dtype, int64_t count, int64_t top_k, int64_t experts,
          auto is_held)
      : chosen(count, -1), top_k(top_k) {
    std::vector<int64_t> next(experts + 1);
    for (int64_t pair = 0; pair < count; ++pair)
      if (is_expert(ids[pair], experts) && is_held(ids[pair]))
        chosen[pair] = ids[pair], ++next[ids[pair] + 1];
    for (int64_t expert = 0; expert < experts; ++expert) {
      next[expert + 1] += next[expert];
      add_blocks(blocks, expert, next[expert], next[expert + 1]);
    }
    tokens.resize(next[experts]), pairs.resize(next[experts]), shares.resize(next[experts]);
    with_float_type(dtype, [&]<class T>(T) {
      for (int64_t pair = 0; pair < count; ++pair) {
        if (chosen[pair] < 0) continue;
        const int64_t place = next[chosen[pair]]++;
        tokens[place] = pair / top_k, pairs[place] = pair;
        shares[place] = to_float(static_cast<const T*>(weights)[pair]);
      }
    });
  }
};

}  // namespace qmoe
