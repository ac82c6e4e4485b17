#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

// A function of the driver, which is not linked in. Use it only while a GPU is current.
#define MOEROUTE_DRIVER(function)                                                 \
  ([] {                                                                           \
    static void* const kAddress = ::moeroute::kernels::DriverFunction(#function); \
    return reinterpret_cast<decltype(&(function))>(kAddress);                     \
  }())

namespace moeroute::kernels {

inline void* DriverFunction(const char* name) {
  void* address = nullptr;
  cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault);
  return address;
}

}  // namespace moeroute::kernels
