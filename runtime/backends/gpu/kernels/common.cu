// What all kernels share. NVRTC compiles the files as one, this first, without any header.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;

constexpr int WARP = 32, WARPS = 8, THREADS = WARP * WARPS, BLOCK = 32;
constexpr int IN_FLIGHT = 4;  // rows that a warp loads before it uses any, to hide the latency
constexpr u32 ALL_LANES = 0xffffffffu;

enum Format { F16, Q8_0, Q4_0, Q3, MXFP4, NL4, NL3, NL2 };
enum Activation { RELU, FATRELU, DRELU, RELU2, SILU, GELU, GELU_TANH, CLAMPED };
enum Preparation { PLAIN, RECTIFIED, RMS_NORM, LAYER_NORM };

#ifdef __CUDA_ARCH__
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 2)  // 2: room for 128 registers
#define INLINE __device__ __forceinline__

extern __shared__ uint4 dynamic_shared[];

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

// Byte i is the one of `low` and `high`'s eight that nibble i of `choices` names, from 0 to 7.
INLINE u32 choose_bytes(u32 low, u32 high, u32 choices) { return __byte_perm(low, high, choices); }
#else
INLINE u32 choose_bytes(u32 low, u32 high, u32 choices) {
    u32 chosen = 0;
    for (int i = 0; i < 4; i++, choices >>= 4)
        chosen |= ((choices & 4 ? high : low) >> 8 * (choices & 3) & 255) << 8 * i;
    return chosen;
}
#endif

INLINE int lane() { return threadIdx.x % WARP; }
INLINE int warp() { return threadIdx.x / WARP; }
INLINE int blocks_in(int width) { return (width + BLOCK - 1) / BLOCK; }
INLINE float bias_at(const float* bias, int index) { return bias ? bias[index] : 0.0f; }

INLINE float warp_sum(float value) {
    for (int distance = WARP / 2; distance; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

INLINE float block_sum(float value) {
    __shared__ float sums[WARPS];
    value = warp_sum(value);
    __syncthreads();  // the previous call's readers are done
    if (lane() == 0) sums[warp()] = value;
    __syncthreads();
    float total = 0;
    for (int i = 0; i < WARPS; i++) total += sums[i];
    return total;
}

INLINE float rectify(float x, float threshold = 0) { return x < threshold ? 0.0f : x; }
INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }  // a NaN stays
INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

INLINE float activate(int activation, float threshold, float x) {
    if (activation == RELU || activation == DRELU) return rectify(x);
    if (activation == FATRELU) return rectify(x, threshold);
    if (activation == RELU2) return rectify(x) * rectify(x);
    if (activation == CLAMPED)
        return at_most(x, threshold) * sigmoid(1.702f * at_most(x, threshold));
    if (activation == GELU) return 0.5f * x * (1 + erff(0.7071067812f * x));
    float exponent = activation == SILU ? x : 1.5957691216f * (x + 0.044715f * x * x * x);
    return x / (1 + expf(-exponent));
}

// What multiplies an activated gate. The sign of dReLU's zero shows that the up row was read.
INLINE float up_factor(int activation, float threshold, float up) {
    if (activation == CLAMPED) return 1 + (up < -threshold ? -threshold : at_most(up, threshold));
    return activation == DRELU && up <= 0 ? -0.0f : up;
}

// A vector as a matrix will see it: normalised or rectified, and zero past its width.
struct Input {
    const float *values, *gain, *bias;
    int width, preparation;
    float mean, factor;

    INLINE float operator[](int i) const {
        if (i >= width) return 0;
        if (preparation == PLAIN) return values[i];
        if (preparation == RECTIFIED) return rectify(values[i]);
        return (values[i] - mean) * factor * gain[i] + bias_at(bias, i);
    }

    // Rounds values 4 * quad to 4 * quad + 3 to 8 bits, and returns their block's step. The whole
    // warp calls this, on neighbouring quads. Sizes compare as integers, so that a NaN is not lost.
    INLINE float round_four(int quad, float* levels) const {
        int largest = 1 << 27;
#pragma unroll
        for (int k = 0; k < 4; k++) {
            levels[k] = (*this)[4 * quad + k];
            largest = max(largest, __float_as_int(levels[k]) & 0x7fffffff);
        }
        for (int distance = 4; distance; distance /= 2)
            largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
        float step = __int_as_float(largest) / 127;
#pragma unroll
        for (int k = 0; k < 4; k++) levels[k] = rintf(levels[k] / step);
        return step;
    }
};

// Every thread of the block must call this.
INLINE Input read_input(const float* values, int width, int preparation, const float* gain,
                        const float* bias, float epsilon) {
    Input input = {values, gain, bias, width, preparation, 0.0f, 1.0f};
    float sum = 0, squares = 0;
    if (preparation == LAYER_NORM) {
        for (int i = threadIdx.x; i < width; i += THREADS) sum += values[i];
        input.mean = block_sum(sum) / width;
    }
    if (preparation >= RMS_NORM) {
        for (int i = threadIdx.x; i < width; i += THREADS)
            squares += (values[i] - input.mean) * (values[i] - input.mean);
        input.factor = 1 / sqrtf(block_sum(squares) / width + epsilon);
    }
    return input;
}
