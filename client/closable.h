#pragma once

#include <memory>
#include <mutex>
#include <new>

#include "kernels/status.h"
#include "transport/fork_guard.h"

namespace moeroute::client {

// What the copies of a lane or of a source share. If a graph has captured one of the object's
// calls, only Close() frees it: nothing says when that graph has gone, short of a CUDA user object,
// which would stall an embedded server (see Endpoint::Scratch). Thread-safe.
template <class T>
class Closable {
 public:
  explicit Closable(std::unique_ptr<T> object)
      : object_(object.release(), [](const T* ended) {
          // A forked child has none of the object's threads, and must leave it alone.
          if (transport::RefuseIfForked().ok()) delete ended;
        }) {}
  Closable(const Closable&) = delete;
  ~Closable() {
    if (object_ == nullptr || !object_->captured()) return;
    new (std::nothrow) std::shared_ptr<T>(std::move(object_));
  }

  // A call holds the result, so that another thread's Close() does not end the object under it.
  absl::StatusOr<std::shared_ptr<T>> Get() {
    const std::lock_guard lock(mutex_);
    if (object_ == nullptr) return absl::FailedPreconditionError("the lane has been closed");
    return object_;
  }

  void Close() {
    std::shared_ptr<T> last;  // It goes after the lock does.
    const std::lock_guard lock(mutex_);
    last.swap(object_);
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<T> object_;
};

}  // namespace moeroute::client
