// The stages after selection.
#pragma once

#include "tests/reference/reference.h"

namespace moeroute::test {

// Row-major ids and weights.
struct Routes {
  int64_t rows() const { return std::ssize(ids) / columns; }

  int64_t columns = 0;
  std::vector<int64_t> ids;
  Values weights;
  std::map<int64_t, Values> shared_weights;  // By row, if its logits gave some.
  std::vector<bool> live;
  std::vector<bool> padding;
};

// Each rank's first id, and then the end of the last's.
std::vector<int64_t> RankStarts(int64_t experts, int64_t ranks);

void MapToPhysical(const MapExperts& op, Routes& routes);
Values CountByExpert(const Routes& routes, int64_t experts);
// Returns the expert count after it.
int64_t AppendShared(const AppendSharedExperts& op, Routes& routes);
void AddLayout(const Routes& routes, int64_t experts, int64_t ranks, Results& results);
void AddPlan(const Routes& routes, int64_t ranks, int64_t per_rank, const std::string& weights_name,
             Results& results);
void AddAlignment(const Routes& routes, const AlignBlockSize& op, Results& results);

}  // namespace moeroute::test
