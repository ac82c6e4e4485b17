#include <absl/time/clock.h>

#include "bench/report.h"
#include "tests/support/calls.h"
#include "tests/support/oversize.h"
#include "tests/support/process.h"

namespace moeroute::bench {

void Limits(Report& report) {
  const test::ServerProcess server("cpu");
  server.CapMemory(1 << 30);
  report.Table("Requests ten times past a limit, to a server that is capped at 1 GiB", "Refusal",
               {"ms"});
  test::ForEachOversizeRequest(
      server.unix_address, [&](const std::string& refusal, absl::FunctionRef<absl::Status()> send) {
        const absl::Time start = absl::Now();
        const absl::Status status = send();
        report.Row(refusal, {absl::ToDoubleMilliseconds(absl::Now() - start)});
        CHECK_NE(status.message().find(refusal), std::string::npos) << status;
      });
}

}  // namespace moeroute::bench
