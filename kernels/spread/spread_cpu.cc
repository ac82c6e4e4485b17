#include "kernels/spread/spread_cpu.h"

#include <vector>

namespace moeroute::kernels {

void SpreadOnCpu(const SpreadArgs& args) {
  std::vector<std::byte> memory(Spreader::Bytes(args));
  const Spreader spreader(args, reinterpret_cast<int32_t*>(memory.data()));
  for (int32_t route = 0; route < args.routes; ++route) {
    if (const int32_t expert = ExpertOfRoute(args, route); expert >= 0) ++spreader.routes[expert];
  }
  for (int32_t expert = 0; expert < args.experts; ++expert) spreader.Begin(expert);
  for (int pass = 0; pass < kSpreadPasses; ++pass) {
    for (int32_t expert = 0; expert < args.experts; ++expert) {
      if (spreader.HasTurnsLeft(expert)) spreader.TakeTurn(expert);
    }
  }
  for (int32_t route = 0; route < args.routes; ++route) {
    if (const int32_t expert = ExpertOfRoute(args, route); expert >= 0)
      spreader.Place(route, expert, spreader.placed[expert]++);
  }
}

}  // namespace moeroute::kernels
