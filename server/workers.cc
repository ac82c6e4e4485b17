#include "server/workers.h"

#include <system_error>

#include "kernels/status.h"
#include "transport/convert.h"

namespace moeroute::server {
namespace {

constexpr int kMostIdle = 4;

bool HasEnded(const std::future<void>& thread) {
  return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

void Workers::RegisterWith(grpc::ServerBuilder& builder) {
  builder.RegisterAsyncGenericService(&service_);
  arrivals_ = builder.AddCompletionQueue();
}

absl::Status Workers::Start() {
  const std::lock_guard lock(mutex_);
  return AddThread();
}

absl::Status Workers::AddThread() {
  ASSIGN_OR_RETURN(Admission::Lease lease, admission_.Take(Resource::kThreads));
  try {
    threads_.push_back(std::async(std::launch::async, [this, lease = std::move(lease)]() mutable {
      Work();
      lease = nullptr;
    }));
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the server must have a thread for this call, got: ", error.what()));
  }
  ++idle_;
  return absl::OkStatus();
}

void Workers::Work() {
  while (true) {
    std::make_unique<Call>().release()->Request(service_, *arrivals_);
    void* tag = nullptr;
    bool has_arrived = false;
    arrivals_->Next(&tag, &has_arrived);
    const std::unique_ptr<Call> call(static_cast<Call*>(tag));
    if (!has_arrived) return;
    std::unique_lock lock(mutex_);
    const absl::Status relieved = --idle_ > 0 ? absl::OkStatus() : AddThread();
    lock.unlock();
    if (relieved.ok()) {
      handle_(*call);
    } else {
      call->Finish(transport::ToGrpc(relieved));
    }
    lock.lock();
    threads_.remove_if(HasEnded);
    if (idle_ == kMostIdle) return;
    ++idle_;
  }
}

Workers::~Workers() {
  // Until it has ended, a thread may start another.
  for (std::unique_lock lock(mutex_); !threads_.empty(); lock.lock()) {
    std::list<std::future<void>> ending = std::exchange(threads_, {});
    lock.unlock();
    ending.clear();
  }
  if (arrivals_ == nullptr) return;
  arrivals_->Shutdown();
  void* tag = nullptr;
  for (bool ok = false; arrivals_->Next(&tag, &ok);) continue;
}

}  // namespace moeroute::server
