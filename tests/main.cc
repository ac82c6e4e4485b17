#include <gmock/gmock.h>
#include <unistd.h>

#include "tests/lanes/delays.h"
#include "tests/lanes/unruly.h"
#include "tests/service/doomed_client.h"
#include "tests/service/faulty_server.h"

namespace {

// Ends the program when a test hangs. The log's last line then names it.
class TimeLimit : public testing::EmptyTestEventListener {
  static constexpr unsigned kSeconds = 300;

  void OnTestStart(const testing::TestInfo& /*test*/) override {
    // A long soak takes as long as it is told to.
    if (std::getenv("MOEROUTE_SOAK_CALLS") == nullptr) alarm(kSeconds);
  }
};

}  // namespace

int main(int argc, char** argv) {
  if (argc == 4 && argv[1] == moeroute::test::kDoomedClientFlag) {
    moeroute::test::BeDoomedClient(argv[2], argv[3]);
  }
  if (argc == 5 && argv[1] == moeroute::test::kDelayedServerFlag) {
    moeroute::test::BeDelayedServer({{argv[2]}, {argv[3]}, *argv[4] == '1'});
    return 0;
  }
  if (argc == 5 && argv[1] == moeroute::test::kUnrulyWorkerFlag)
    moeroute::test::BeUnrulyWorker(argv[2], std::stoi(argv[3]), std::stoull(argv[4]));
  if (argc > 1 && argv[1] == moeroute::test::kFaultyServerFlag)
    return moeroute::test::BeFaultyServer(argc - 1, argv + 1);
  // Death tests start the program again: its threads and CUDA's state would not survive a fork.
  // They take this for its path, and do not search PATH.
  argv[0] = const_cast<char*>("/proc/self/exe");
  testing::InitGoogleMock(&argc, argv);
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  testing::UnitTest::GetInstance()->listeners().Append(new TimeLimit);
  return RUN_ALL_TESTS();
}
