// What all kernels share.

constexpr int BLOCK = 32;
constexpr int IN_FLIGHT = 4;  // rows that a warp loads before it uses any, to hide the latency

enum Format { F16, Q8_0, Q4_0, Q3, MXFP4, NL4, NL3, NL2 };
enum Activation { RELU, FATRELU, DRELU, RELU2, SILU, GELU, GELU_TANH, CLAMPED };
enum Preparation { PLAIN, RECTIFIED, RMS_NORM, LAYER_NORM };

INLINE int divide_up(int count, int size) { return (count + size - 1) / size; }
INLINE int blocks_in(int width) { return divide_up(width, BLOCK); }
INLINE float bias_at(const float* bias, int index) { return bias ? bias[index] : 0.0f; }
INLINE u32 word_of(uint4 p, int i) { return i == 0 ? p.x : i == 1 ? p.y : i == 2 ? p.z : p.w; }
// A word at a time, or clang leaves what is fetched in a branch in memory. It is still one load.
INLINE uint4 load(const uint4* piece) { return make_uint4(piece->x, piece->y, piece->z, piece->w); }

INLINE float float_of(uint4 piece, int i) { return __int_as_float(word_of(piece, i)); }
INLINE float half_of(u32 word, int i) { return from_half((u16)(word >> 16 * i)); }
INLINE u32 to_halves(float low, float high) { return to_half(low) | (u32)to_half(high) << 16; }

INLINE uint4 to_halves(const float* v) {
    return make_uint4(to_halves(v[0], v[1]), to_halves(v[2], v[3]), to_halves(v[4], v[5]),
                      to_halves(v[6], v[7]));
}

// A signed byte, put into the mantissa of 2 ^ 23: many cards convert at a quarter of that speed.
INLINE float byte_of(u32 word, int i) {
    return __int_as_float(choose_bytes(word ^ 0x80808080u, 0x4b000000, 0x7440 + i)) - 8388736.0f;
}

// Sizes compare as integers, so that a NaN is not lost.
INLINE int size_bits(float value) { return __float_as_int(value) & 0x7fffffff; }

INLINE float warp_sum(float value) {
    for (int distance = WARP / 2; distance; distance /= 2) value += from_across(value, distance);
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
