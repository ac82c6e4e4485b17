#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "lane/protocol/mailbox.h"

namespace moeroute::server {

// The routes of one layer that lanes' owners have counted themselves. Thread-safe.
class Ledgers {
 public:
  explicit Ledgers(int64_t ids) : totals_(ids) {}

  // From now until the result is dropped. `words` has one for each id.
  std::shared_ptr<void> Follow(const lane::Word<uint64_t>* words);
  void AddTo(std::span<uint64_t> totals);

 private:
  struct Followed {
    const lane::Word<uint64_t>* words;
    std::vector<uint64_t> seen;
  };

  void CatchUp(Followed& ledger);

  std::mutex mutex_;
  std::vector<uint64_t> totals_;
  std::list<Followed> followed_;
};

}  // namespace moeroute::server
