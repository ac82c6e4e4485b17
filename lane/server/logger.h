#pragma once

#include <spdlog/spdlog.h>

#include <memory>

namespace moeroute {

// spdlog's default logger as of the first call, kept for good: a server's threads go on logging
// while their process exits, after spdlog has destroyed its own reference.
inline spdlog::logger& Logger() {
  static const auto* const kLogger = new std::shared_ptr(spdlog::default_logger());
  return **kLogger;
}

}  // namespace moeroute
