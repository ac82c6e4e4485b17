#include "kernels/rebalance/layer.h"

#include <algorithm>
#include <numeric>

namespace moeroute::kernels::rebalance {

Layer::Layer(const Sizes& sizes, std::span<const double> load, std::span<const int32_t> original)
    : sizes_(sizes),
      load_(load),
      original_(original),
      slots_(sizes.slots, kEmpty),
      replicas_(sizes.experts),
      shares_(sizes.experts) {
  for (int32_t slot = 0; slot < sizes.slots; ++slot) Put(slot, original[slot]);
}

bool Layer::Holds(int32_t rank, int32_t expert) const {
  const size_t size = sizes_.slots_a_rank();
  const auto own = std::span(slots_).subspan(rank * size, size);
  return std::ranges::find(own, expert) != own.end();
}

void Layer::Put(int32_t slot, int32_t expert) {
  for (const auto [each, more] : {std::pair(slots_[slot], -1), {expert, 1}}) {
    if (each != kEmpty) shares_[each] = load_[each] / std::max(replicas_[each] += more, 1);
  }
  slots_[slot] = expert;
}

void Layer::Set(int32_t slot, int32_t expert) {
  changes_.push_back({slot, slots_[slot]});
  Put(slot, expert);
}

void Layer::SetAll(std::span<const int32_t> experts) {
  for (int32_t slot = 0; slot < sizes_.slots; ++slot) {
    if (slots_[slot] != experts[slot]) Set(slot, experts[slot]);
  }
}

void Layer::Rewind(size_t kept) {
  for (; changes_.size() > kept; changes_.pop_back())
    Put(changes_.back().slot, changes_.back().expert);
}

void Layer::KeepOldSlots() {
  const int32_t size = sizes_.slots_a_rank();
  for (int32_t slot = 0; slot < sizes_.slots; ++slot) {
    const int32_t wanted = original_[slot];
    if (wanted == kEmpty || slots_[slot] == wanted) continue;
    const int32_t first = slot / size * size;
    for (int32_t other = first; other < first + size; ++other) {
      if (slots_[other] != wanted || original_[other] == wanted) continue;
      Set(other, slots_[slot]);
      Set(slot, wanted);
      break;
    }
  }
}

std::vector<double> Layer::Shares() const {
  std::vector<double> shares(sizes_.slots);
  std::ranges::transform(slots_, shares.begin(), [&](int32_t expert) { return shares_[expert]; });
  return shares;
}

std::vector<double> Layer::RankLoads(std::span<const double> shares) const {
  std::vector<double> loads(sizes_.ranks);
  const size_t size = sizes_.slots_a_rank();
  for (size_t rank = 0; rank < loads.size(); ++rank) {
    const auto own = shares.subspan(rank * size, size);
    loads[rank] = std::accumulate(own.begin(), own.end(), 0.0);
  }
  return loads;
}

double Layer::Balance() const {
  const std::vector<double> loads = RankLoads();
  const double most = std::ranges::max(loads);
  return most > 0 ? std::accumulate(loads.begin(), loads.end(), 0.0) / sizes_.ranks / most : 1;
}

int32_t Layer::Moves() const {
  std::vector<int32_t> last_holder(sizes_.experts, -1);
  const int32_t size = sizes_.slots_a_rank();
  int32_t moves = 0;
  for (int32_t first = 0; first < sizes_.slots; first += size) {
    for (const int32_t expert : original_.subspan(first, size)) {
      if (expert != kEmpty) last_holder[expert] = first;
    }
    for (int32_t slot = first; slot < first + size; ++slot)
      moves += last_holder[slots_[slot]] != first;
  }
  return moves;
}

}  // namespace moeroute::kernels::rebalance
