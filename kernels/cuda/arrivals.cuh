// A barrier in shared memory that waits for threads and for bytes. Before sm_90 it does nothing.
#pragma once

#include "kernels/cuda/launch.cuh"

#if __CUDA_ARCH__ >= 900
#define MOEROUTE_SM90_ASM(...) asm volatile(__VA_ARGS__)
#else
#define MOEROUTE_SM90_ASM(...)
#endif

namespace moeroute::kernels {

__device__ __forceinline__ uint32_t SharedAddress(const void* shared) {
  return __cvta_generic_to_shared(shared);
}

class Arrivals {
 public:
  static constexpr int kBytes = 8;

  __device__ __forceinline__ explicit Arrivals(char* shared) : address_(SharedAddress(shared)) {}

  // By one thread. A barrier of the block, or of the cluster, then lets its threads use this.
  __device__ __forceinline__ void Create(uint32_t threads) const {
    MOEROUTE_SM90_ASM(
        "mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(
            address_),
        "r"(threads) : "memory");
  }

  __device__ __forceinline__ void Arrive() const {
    MOEROUTE_SM90_ASM("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_) : "memory");
  }

  __device__ __forceinline__ void ArriveAndExpect(uint32_t bytes) const {
    MOEROUTE_SM90_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_),
                      "r"(bytes) : "memory");
  }

  // For the end of a round, which is the next to end or the last that did. It waits for threads
  // that run together and for their copies, and for nothing outside this kernel.
  __device__ __forceinline__ void Await(uint32_t round) const {
    MOEROUTE_SM90_ASM(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(address_),
        "r"(round % 2) : "memory");
  }

  // Stores at the same place of another block's shared memory, and tells that block's barrier.
  __device__ __forceinline__ void Send(uint32_t block, int32_t* place, int32_t value) const {
    MOEROUTE_SM90_ASM(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(
            InBlock(block, SharedAddress(place))),
        "r"(InBlock(block, address_)), "r"(value) : "memory");
  }

  __device__ __forceinline__ void Send(uint32_t block, float4* place, float4 value) const {
    MOEROUTE_SM90_ASM(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2,%3,%4,%5},"
        "[%1];" ::"r"(InBlock(block, SharedAddress(place))),
        "r"(InBlock(block, address_)), "f"(value.x), "f"(value.y), "f"(value.z),
        "f"(value.w) : "memory");
  }

  // The same for many bytes, which is much quicker. This block must outlast the copy, and those who
  // wrote them must have come to FenceForCopies() and then to a barrier.
  __device__ __forceinline__ void Copy(uint32_t block, void* place, const void* from,
                                       uint32_t bytes) const {
    MOEROUTE_SM90_ASM(
        "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%2], %3,"
        "[%1];" ::"r"(InBlock(block, SharedAddress(place))),
        "r"(InBlock(block, address_)), "r"(SharedAddress(from)), "r"(bytes) : "memory");
  }

  static __device__ __forceinline__ void FenceForCopies() {
    MOEROUTE_SM90_ASM("fence.proxy.async.shared::cta;" :: : "memory");
  }

  __device__ __forceinline__ uint32_t address() const { return address_; }

 private:
  static __device__ __forceinline__ uint32_t InBlock(uint32_t block, uint32_t address) {
#if __CUDA_ARCH__ >= 900
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
#endif
    return address;
  }

  uint32_t address_;
};

}  // namespace moeroute::kernels
