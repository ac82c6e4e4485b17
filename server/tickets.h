#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>

#include <memory>
#include <mutex>
#include <string>

#include "memory/descriptor.h"

namespace moeroute::server {

// The rings of merged lanes, by the secrets that their owners chose. Thread-safe.
class Tickets {
 public:
  // For as long as the result is held. Must outlive that.
  absl::StatusOr<std::shared_ptr<void>> Offer(const std::string& ticket,
                                              const std::shared_ptr<memory::Descriptor>& ring);
  // Null if there is none.
  std::shared_ptr<memory::Descriptor> Find(const std::string& ticket);

 private:
  std::mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<memory::Descriptor>> rings_;
};

}  // namespace moeroute::server
