// All that differs between cards. The files are compiled as one, this first, without any header.
// Everywhere else a warp is 32 lanes: the halves of AMD's 64-wide wavefronts each act alone.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;

constexpr int WARP = 32, WARPS = 8, THREADS = WARP * WARPS;

#if defined(__HIP__) || defined(__HIPCC_RTC__)

#ifndef KERNEL
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS)
#define INLINE __device__ __forceinline__
extern __shared__ uint4 dynamic_shared[];
#endif

INLINE float from_half(u16 bits) { return (float)__builtin_bit_cast(_Float16, bits); }
INLINE u16 to_half(float value) { return __builtin_bit_cast(u16, (_Float16)value); }

INLINE int dot_bytes(u32 a, u32 b, int sum) {
#if __has_builtin(__builtin_amdgcn_sudot4) && (defined(__GFX11__) || defined(__GFX12__))
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#elif defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__) || \
    defined(__gfx950__) || defined(__gfx1030__) || defined(__gfx1031__) || defined(__gfx1032__)
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
    for (int shift = 0; shift < 32; shift += 8)
        sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
#endif
}

INLINE u32 choose_bytes(u32 low, u32 high, u32 choices) {
    u32 pairs = (choices & 0xff) | (choices & 0xff00) << 8;
    return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x07070707);
}

template <class T>
INLINE T from_lane(T value, int lane) {
    return __shfl(value, lane, WARP);
}
template <class T>
INLINE T from_across(T value, int bit) {
    return __shfl_xor(value, bit, WARP);
}
INLINE u32 votes(bool vote) { return (u32)(__ballot(vote) >> (__lane_id() & WARP)); }

#else

#ifndef KERNEL
// Two blocks on a multiprocessor leave a thread 128 registers. Pascal's code needs more than that.
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, __CUDA_ARCH__ < 700 ? 1 : 2)
#define INLINE __device__ __forceinline__
extern __shared__ uint4 dynamic_shared[];

#if __CUDA_ARCH__ >= 750
#define TENSOR_CORES __CUDA_ARCH__
#endif

INLINE float from_half(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE int dot_bytes(u32 a, u32 b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

#ifdef TENSOR_CORES
// Four matrices of 8 rows of 16 bytes, from shared memory. Each lane names one row.
template <bool TRANSPOSED>
INLINE uint4 load_matrices(const uint4* row) {
    uint4 m;
    u32 address = (u32)__cvta_generic_to_shared(row);
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(address)
                     : "memory");
    return m;
}

#if TENSOR_CORES >= 800
INLINE void mma_16x8x32(int* c, uint4 a, u32 b0, u32 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

INLINE void mma_16x8x16(float* c, uint4 a, u32 b0, u32 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
#else
INLINE void mma_8x8x16(int* c, u32 a, u32 b) {
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(c[0]), "+r"(c[1])
                 : "r"(a), "r"(b));
}

INLINE void mma_16x8x8(float* c, u32 a0, u32 a1, u32 b) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(b));
}
#endif
#endif
#endif

// Byte i is the one of `low` and `high`'s eight that nibble i of `choices` names, from 0 to 7.
INLINE u32 choose_bytes(u32 low, u32 high, u32 choices) { return __byte_perm(low, high, choices); }

template <class T>
INLINE T from_lane(T value, int lane) {
    return __shfl_sync(~0u, value, lane);
}
template <class T>
INLINE T from_across(T value, int bit) {
    return __shfl_xor_sync(~0u, value, bit);
}
INLINE u32 votes(bool vote) { return __ballot_sync(~0u, vote); }

#endif

INLINE int lane() { return threadIdx.x % WARP; }
INLINE int warp() { return threadIdx.x / WARP; }
