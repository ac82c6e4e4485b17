// What ./run fuzz feeds, and the tests replay a sample of. A finding ends the program.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace moeroute::test {

struct FuzzTarget {
  // Says whether the server accepted some of the input.
  bool (*run)(std::string_view input);
  // Inputs that it does accept.
  std::vector<std::string> (*seeds)();
};

FuzzTarget Requests();
FuzzTarget SessionSocket();
FuzzTarget Mailboxes();

inline std::map<std::string, FuzzTarget> FuzzTargets() {
  return {{"requests", Requests()}, {"socket", SessionSocket()}, {"mailbox", Mailboxes()}};
}

}  // namespace moeroute::test
