#pragma once

#include <mutex>

#include "kernels/fields.h"
#include "kernels/route/route.h"
#include "lane/client/endpoint.h"
#include "lane/client/exclusive.h"
#include "lane/client/membership.h"
#include "lane/options.h"

namespace moeroute::lane {

// Checks a source's calls, and performs each on the device of its arrays. client/lane.h describes
// them.
class Source {
 public:
  static absl::StatusOr<std::unique_ptr<Source>> Open(RingHandles handles);

  absl::Status Submit(const Route& inputs, const StepName& name, Stream stream);
  absl::Status Receive(const Tensor& output, Stream stream, bool latest);
  absl::Status Check(Stream stream);
  absl::Status Rejoin(RingHandles handles, Stream stream);
  void GiveUp() const { signals_.as<Signals>()->owner_gone.Put(1); }
  SourceStats stats() const;
  bool captured() const { return on_gpu_.endpoint != nullptr && on_gpu_.endpoint->captured(); }

 private:
  // What it keeps on one device.
  struct Side {
    std::shared_ptr<std::vector<memory::Region>> rings;
    SourceState* state = nullptr;
    Signals* signals = nullptr;
    std::unique_ptr<Endpoint> endpoint;  // It goes first, and waits for the calls.
  };

  Source() = default;

  bool is_exchange() const { return membership_->spec().shape.tokens.dtype != DType::kNone; }
  absl::StatusOr<SendCall> Prepare(const kernels::FieldList& fields, const Tensor& hidden_states,
                                   const StepName& name, Device device) const;
  // The first call for a device sets it up.
  absl::StatusOr<Side*> SideFor(Device device);
  absl::Status Attach(Side& side);
  // An exchange's only one. It has no endpoint before the first submit.
  const Side& ReceivingSide() const { return on_gpu_.endpoint != nullptr ? on_gpu_ : on_host_; }

  memory::Region signals_;
  mutable std::mutex membership_mutex_;  // For stats(), against Rejoin().
  std::unique_ptr<Membership> membership_;
  Side on_host_;
  Side on_gpu_;
  Exclusive exclusive_;
  std::optional<int32_t> submitted_rows_;  // Of the last step.
  bool received_ = false;
};

}  // namespace moeroute::lane
