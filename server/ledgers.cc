#include "server/ledgers.h"

#include <utility>

namespace moeroute::server {

std::shared_ptr<void> Ledgers::Follow(const lane::Word<uint64_t>* words) {
  const std::lock_guard lock(mutex_);
  const auto ledger = followed_.insert(followed_.end(), {words});
  for (size_t id = 0; id < totals_.size(); ++id) ledger->seen.push_back(words[id].Load());
  return {nullptr, [this, ledger](void* /*unused*/) {
            const std::lock_guard ending(mutex_);
            CatchUp(*ledger);
            followed_.erase(ledger);
          }};
}

void Ledgers::CatchUp(Followed& ledger) {
  for (size_t id = 0; id < totals_.size(); ++id) {
    const uint64_t now = ledger.words[id].Load();
    totals_[id] += now - std::exchange(ledger.seen[id], now);
  }
}

void Ledgers::AddTo(std::span<uint64_t> totals) {
  const std::lock_guard lock(mutex_);
  for (Followed& ledger : followed_) CatchUp(ledger);
  for (size_t id = 0; id < totals_.size(); ++id) totals[id] += totals_[id];
}

}  // namespace moeroute::server
