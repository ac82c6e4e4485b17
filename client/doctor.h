// What `moeroute doctor` tries.
#pragma once

#include <string>
#include <vector>

namespace moeroute::client {

struct Finding {
  std::string name;
  std::string status;  // "ok"; "limited" if something slower or less takes its place; or "failed".
  std::string detail;
  std::string cure;  // Unless it is ok.
};

// This process's GPUs.
std::vector<Finding> ExamineNode();
// What this process can do with the server at an address.
std::vector<Finding> ExamineServer(const std::string& address);

}  // namespace moeroute::client
