#pragma once

#include <memory>

#include "memory/region.h"

namespace moeroute::client {

// The memory of AllocateShared() that holds all of `tensor`, or null.
std::shared_ptr<memory::Shareable> FindSharedBlock(const Tensor& tensor);

}  // namespace moeroute::client
