#include "memory/reaper.h"

#include <unistd.h>

#include <cstdlib>
#include <future>

#include <utility>

namespace moeroute::memory {

Reaper::Reaper() : thread_([this](const std::stop_token& stop) { Work(stop); }) {}

void Reaper::Post(std::shared_ptr<void> object) {
  const std::lock_guard lock(mutex_);
  doomed_.push_back(std::move(object));
  posted_.notify_one();
}

Reaper& ClientsReaper() {
  static const pid_t kOwner = getpid();
  static Reaper* const kReaper = [] {
    std::atexit([] {
      if (getpid() == kOwner) kReaper->Stop();  // A forked child lacks its thread.
    });
    return new Reaper;
  }();
  return *kReaper;
}

void Reaper::Await() {
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> future = done->get_future();
  Post({nullptr, [done](void*) { done->set_value(); }});
  future.wait();
}

void Reaper::Work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [this] { return !doomed_.empty(); })) {
    std::vector<std::shared_ptr<void>> batch = std::exchange(doomed_, {});
    lock.unlock();
    batch.clear();
    lock.lock();
  }
}

}  // namespace moeroute::memory
