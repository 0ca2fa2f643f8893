// The sequences of one step, and where their past is kept.
#pragma once

#include "abi.h"

namespace qmoe {

// `_Batch` in host_ops.py.
struct Batch {
  int64_t tokens, sequences, table_width;
  const int32_t* query_starts;
  const int32_t* lengths;
  const int32_t* block_table;
  const int64_t* slots;

  int64_t queries(int64_t sequence) const { return query_starts[sequence + 1] - query_starts[sequence]; }
  int64_t past(int64_t sequence) const { return lengths[sequence] - queries(sequence); }
  // A recurrent layer keeps all of a sequence's past in its first block.
  int64_t state_block(int64_t sequence) const { return block_table[sequence * table_width]; }

  // For attention, whose queries see the last `window` tokens, or all if that is zero.
  void check_pages(int64_t blocks, int64_t block_size, int64_t window, bool appends) const {
    check_queries();
    for (int64_t s = 0; s < sequences; ++s) {
      if (lengths[s] > table_width * block_size)
        throw std::invalid_argument("a sequence's length does not fit its blocks");
      const int64_t first = window && past(s) >= window ? past(s) + 1 - window : 0;
      for (int64_t i = first / block_size; i * block_size < lengths[s]; ++i)
        check_block(block_table[s * table_width + i], blocks);
    }
    for (int64_t token = 0; appends && token < tokens; ++token)
      if (slots[token] >= blocks * block_size) throw std::out_of_range("a slot is outside the cache");
  }

  void check_states(int64_t blocks) const {
    check_queries();
    if (table_width < 1) throw std::invalid_argument("a sequence has no block for its state");
    for (int64_t s = 0; s < sequences; ++s) check_block(state_block(s), blocks);
  }

 private:
  void check_queries() const {
    if (query_starts[0] != 0 || query_starts[sequences] > tokens)
      throw std::invalid_argument("the sequences' queries do not fit the batch");
    for (int64_t s = 0; s < sequences; ++s)
      if (queries(s) < 0 || past(s) < 0)
        throw std::invalid_argument("a sequence's length does not fit its queries");
  }

  static void check_block(int64_t block, int64_t blocks) {
    if (block < 0 || block >= blocks) throw std::out_of_range("a block is outside the cache");
  }
};

}  // namespace qmoe
