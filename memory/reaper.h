#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace moeroute::memory {

// Destroys objects on a thread of its own. Unmapping GPU memory can wait for the whole device, and
// no call should. Must outlive what it adopts.
class Reaper {
 public:
  Reaper();

  // The same object. When the last copy of the result goes, `object` is dropped by the reaper.
  template <class T>
  std::shared_ptr<T> Adopt(std::shared_ptr<T> object) {
    T* address = object.get();
    return {address, [this, object = std::move(object)](T*) mutable { Post(std::move(object)); }};
  }

  // Returns once it has dropped all that has gone so far. Not after Stop().
  void Await();
  // Finishes what it has been given. What it is given later stays.
  void Stop() { thread_ = {}; }

 private:
  void Post(std::shared_ptr<void> object);
  void Work(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::vector<std::shared_ptr<void>> doomed_;
  std::jthread thread_;
};

// The one for a process's clients. It stops before CUDA does, and keeps what it is given later.
Reaper& ClientsReaper();

}  // namespace moeroute::memory
