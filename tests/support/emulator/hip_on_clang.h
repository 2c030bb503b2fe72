// What hipRTC declares for every program, over clang's builtins, so that no ROCm is needed to see
// the kernels build. Nothing built with it is run.

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define TWIN __device__ __forceinline__

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
TWIN uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

#define threadIdx (uint2{__builtin_amdgcn_workitem_id_x(), 0})
#define blockIdx (uint2{__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y()})
#define gridDim (uint2{__builtin_amdgcn_grid_size_x() / 256, __builtin_amdgcn_grid_size_y()})

TWIN void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

TWIN unsigned __lane_id() {
    return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
}
TWIN unsigned long long __ballot(bool vote) { return __builtin_amdgcn_uicmp(vote, 0, 33); }

template <class T>
TWIN T __shfl(T value, int lane, int width) {
    int source = (__lane_id() & ~(width - 1)) + lane;
    return __builtin_bit_cast(
        T, __builtin_amdgcn_ds_bpermute(4 * source, __builtin_bit_cast(int, value)));
}

template <class T>
TWIN T __shfl_xor(T value, int bit, int width) {
    return __shfl(value, __lane_id() % width ^ bit, width);
}

TWIN int min(int a, int b) { return a < b ? a : b; }
TWIN int max(int a, int b) { return a > b ? a : b; }
TWIN int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
TWIN float __int_as_float(int value) { return __builtin_bit_cast(float, value); }
TWIN float expf(float x) { return __builtin_exp2f(1.442695f * x); }
#define __expf expf
#define __ffs __builtin_ffs
#define __popc __builtin_popcount
#define copysignf __builtin_copysignf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define rintf __builtin_rintf
#define sqrtf __builtin_sqrtf

// In place of ROCm's library, with about as much work.
TWIN float tanhf(float x) { return 1 - 2 / (1 + expf(2 * x)); }
TWIN float erff(float x) { return tanhf(1.128f * x + 0.1f * x * x * x); }
TWIN float log1pf(float x) { return 0.693147f * __builtin_log2f(1 + x); }
