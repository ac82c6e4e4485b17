#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "client/dropped_plans.h"
#include "client/exports.h"
#include "transport/link.h"

namespace moeroute::client {

// A link, and all the memory that the server may reach through it. That memory outlives the last
// user of the connection until the server confirms that it has let go, or exits. Thread-safe.
class Connection {
 public:
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const transport::Address& address,
                                                          absl::Duration timeout, const Tls& files);

  transport::Link& link() { return link_; }
  Exports& exports() { return exports_; }
  DroppedPlans& dropped_plans() { return dropped_plans_; }

  // Shareable bytes for one call's copies. Give them back only after the server has answered.
  absl::StatusOr<Tensor> TakeStaging(Device device, int64_t bytes);
  void GiveBackStaging(Tensor staging);

  // Holds on to memory that a call without an answer may yet write.
  void Quarantine(std::shared_ptr<void> owner);

 private:
  Connection(const transport::Address& address, absl::Duration timeout, const Tls& pem)
      : link_(address, timeout, pem) {}
  static void End(Connection* connection);

  transport::Link link_;
  Exports exports_{link_};
  DroppedPlans dropped_plans_{link_};
  std::mutex mutex_;
  std::vector<Tensor> idle_staging_;
  std::vector<std::shared_ptr<void>> quarantined_;
};

}  // namespace moeroute::client
