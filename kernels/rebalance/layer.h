#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace moeroute::kernels::rebalance {

inline constexpr int32_t kEmpty = -1;

struct Sizes {
  int32_t slots_a_rank() const { return slots / ranks; }
  int32_t slots_a_node() const { return slots / nodes; }

  int32_t experts = 0;
  int32_t slots = 0;
  int32_t ranks = 0;
  int32_t nodes = 1;
  int32_t groups = 1;
};

// One layer's placement as it is being changed. It remembers each change.
class Layer {
 public:
  struct Change {
    int32_t slot;
    int32_t expert;
  };

  // `original` has each slot's expert, or kEmpty. Both spans must outlast it.
  Layer(const Sizes& sizes, std::span<const double> load, std::span<const int32_t> original);

  const Sizes& sizes() const { return sizes_; }
  double load(int32_t expert) const { return load_[expert]; }
  std::span<const double> loads() const { return load_; }
  std::span<const int32_t> slots() const { return slots_; }
  int32_t replicas(int32_t expert) const { return replicas_[expert]; }
  int32_t operator[](int32_t slot) const { return slots_[slot]; }
  int32_t original(int32_t slot) const { return original_[slot]; }
  bool Holds(int32_t rank, int32_t expert) const;
  size_t changes() const { return changes_.size(); }

  void Set(int32_t slot, int32_t expert);
  void SetAll(std::span<const int32_t> experts);
  // Takes back all changes after the first `kept`.
  void Rewind(size_t kept);
  // Puts each expert that its rank had before into its old slot, where its weights are.
  void KeepOldSlots();

  // These need every slot filled. Replicas share their expert's load evenly.
  std::vector<double> Shares() const;  // By slot.
  std::vector<double> RankLoads(std::span<const double> shares) const;
  std::vector<double> RankLoads() const { return RankLoads(Shares()); }
  double Balance() const;
  int32_t Moves() const;

 private:
  void Put(int32_t slot, int32_t expert);

  Sizes sizes_;
  std::span<const double> load_;
  std::span<const int32_t> original_;
  std::vector<int32_t> slots_;
  std::vector<int32_t> replicas_;
  std::vector<double> shares_;   // Of each expert's replicas.
  std::vector<Change> changes_;  // Each with the expert that it replaced.
};

}  // namespace moeroute::kernels::rebalance
