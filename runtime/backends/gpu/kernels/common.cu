// What all kernels share. NVRTC compiles the files as one, this first, without any header.
//
// On the GPU a matrix is two arrays: each row's payload as 16-byte pieces in column order, and a
// float16 scale for each block of 32 weights (a bfloat16 for MXFP4, whose range that has). A lane
// then takes one piece with one wide load.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;

constexpr int WARP = 32, WARPS = 8, THREADS = WARP * WARPS, BLOCK = 32;
constexpr int IN_FLIGHT = 4;  // rows that a warp loads before it uses any, to hide the latency
constexpr u32 ALL_LANES = 0xffffffffu;

enum Format { F16, Q8_0, Q4_0, Q3, MXFP4 };  // `repack` widens Q3 to Q4_0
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
INLINE int pieces_per_block(int format) { return format == F16 ? 4 : format == Q8_0 ? 2 : 1; }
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

struct Matrix {
    const u8* payload;
    const u16* scales;
    int format, blocks;

    INLINE const uint4* pieces(int row) const {
        return (const uint4*)payload + (long long)row * blocks * pieces_per_block(format);
    }
    INLINE float scale(int row, int block) const {
        if (format == F16) return 1.0f;
        u16 bits = scales[(long long)row * blocks + block];
        return format == MXFP4 ? 0.5f * __int_as_float(bits << 16) : from_half(bits);
    }
};

// The low nibbles of a word, or with a `shift` of 4 its high ones, as MXFP4's levels in bytes.
INLINE u32 mxfp4_levels(u32 word, int shift) {
    u32 nibbles = word >> shift & 0x0f0f0f0fu;
    nibbles = choose_bytes(nibbles | nibbles >> 4, 0, 0x0020) & 0xffff;  // side by side
    u32 positive = choose_bytes(0x03020100u, 0x0c080604u, nibbles & 0x7777);
    u32 negative = choose_bytes(0xfdfeff00u, 0xf4f8fafcu, nibbles & 0x7777);
    return choose_bytes(positive, negative, 0x3210 | (nibbles >> 1 & 0x4444));
}

INLINE uint4 mxfp4_levels(uint4 p, int shift) {
    return make_uint4(mxfp4_levels(p.x, shift), mxfp4_levels(p.y, shift), mxfp4_levels(p.z, shift),
                      mxfp4_levels(p.w, shift));
}

// Weight `index` of a word, unscaled. With four bits, indices 0 to 3 are its low nibbles, and 4 to
// 7 its high.
INLINE float level(int format, u32 word, int index) {
    if (format == F16) return from_half((u16)(word >> 16 * index));
    if (format == Q8_0) return (float)(signed char)(word >> 8 * index);
    if (format == MXFP4)
        return (float)(signed char)(mxfp4_levels(word, index / 4 * 4) >> 8 * (index % 4));
    return (float)((int)(word >> (8 * (index % 4) + 4 * (index / 4)) & 15) - 8);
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

// One block of a group of `lanes`. Its fourth word is the lowest bits of the others' nibbles.
INLINE u16 widen_q3(const u8* group, int lanes, int place, u8* target) {
    for (int i = 0; i < 4; i++) {
        target[12 + i] = 0;
        for (int word = 0; word < 3; word++) {
            u8 byte = group[lanes + 4 * (word * lanes + place) + i];
            target[4 * word + i] = byte & 0xee;
            target[12 + i] |= (byte & 0x11) << (word + 1);
        }
    }
    return (group[place] & 0x80) << 8 | (((group[place] & 0x7f) << 7) + 0x0800);
}

// From the bundle's layout (docs/formats.md) to the GPU's. A thread moves one block.
KERNEL void repack(const u16* stored, int format, int rows, int blocks, u8* payload, u16* scales) {
    int index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= rows * blocks) return;
    int halves = 8 * pieces_per_block(format);
    u16* target = (u16*)payload + index * halves;
    if (format == F16) {
        for (int i = 0; i < halves; i++) target[i] = stored[index * halves + i];
        return;
    }
    int block = index % blocks, place = block % 8, lanes = min(8, blocks - block + place);
    if (format == Q3) {
        const u8* bytes = (const u8*)stored + 13 * (index - place);
        scales[index] = widen_q3(bytes, lanes, place, (u8*)target);
        return;
    }
    if (format == MXFP4) {
        const u8* bytes = (const u8*)stored + 17 * (index - place);
        scales[index] = bytes[place] << 7;
        for (int i = 0; i < 16; i++)
            ((u8*)target)[i] = bytes[lanes + 4 * (i / 4 * lanes + place) + i % 4];
        return;
    }
    const u16* group = stored + (index - place) * (halves + 1);
    scales[index] = group[place];
    for (int i = 0; i < halves; i++) target[i] = group[lanes + 2 * (i / 2 * lanes + place) + i % 2];
}
