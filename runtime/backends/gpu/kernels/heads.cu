// Attention's heads, on their way into the cache and out of the softmax.
//
// The cache is [keys or values][KV head][position][head size in whole blocks], as float16, or as
// bytes followed by a scale for each head (see kv.py). It is a ring of `capacity` positions, which
// only a windowed layer ever goes round.
// A token's row of `qkv` is its queries, any keys and values of its own, and last any gates.
// Positions are read from device memory, so that a decoded token's launches never change.

constexpr int WIDEST_HEAD = 512, CAUSAL = -1;
constexpr float LOWEST = -3e38f;

INLINE float within_half(float x) { return fabsf(x) > 65504 ? copysignf(65504, x) : x; }

// A head in a warp's registers. A lane has columns lane(), lane() + WARP and so on.
template <int WIDEST = WIDEST_HEAD>
struct Head {
    static constexpr int PER_LANE = WIDEST / WARP;
    float values[PER_LANE];

    // By the 8-bit cache's Hadamard matrix, which is its own inverse.
    INLINE void rotate(int width) {
        int run = width & -width;
#pragma unroll
        for (int k = 0; k < PER_LANE; k++) {
#pragma unroll 1
            for (int bit = 1; bit < WARP && k * WARP < width; bit *= 2)
                values[k] = from_across(values[k], bit) + (lane() & bit ? -values[k] : values[k]);
            values[k] *= 1 / sqrtf((float)run);
        }
#pragma unroll
        for (int bit = 1; bit < PER_LANE; bit *= 2) {
#pragma unroll
            for (int k = 0; k < PER_LANE; k++) {
                if ((k & bit) || bit * WARP >= run) continue;
                float low = values[k], high = values[k | bit];
                values[k] = low + high, values[k | bit] = low - high;
            }
        }
    }
};

// A launch's first token is at position *start + skipped. With `store`, its one token's keys and
// values are stored first. A token sees `visible` positions, or up to its own.
#define ATTENTION_PARAMETERS                                                                 \
    const float* qkv, const float* start, int skipped, int tokens, u8* cache, int eight_bit, \
        int capacity, const float* rotary, int rotated, int stride, int heads, int kv_heads, \
        int size, int store, int visible, int window, float scale, float growth, int period, \
        float cap, const float* position_bias, int reach, int span, int parts, float* partials
#define ATTENTION                                                                              \
    Attention {                                                                                \
        qkv, rotary, position_bias, cache, partials, (int)*start + skipped, tokens, eight_bit, \
            capacity, rotated, stride, heads, kv_heads, size, blocks_in(size) * BLOCK, store,  \
            visible, window, period, reach, span, parts, scale, growth, cap                    \
    }

struct Attention {
    const float *qkv, *rotary, *position_bias;
    u8* cache;
    float* partials;
    int first_position, tokens, eight_bit, capacity, rotated, stride, heads, kv_heads, size, width;
    int stores, visible, window, period, reach, span, parts;
    float scale, growth, cap;

    INLINE int group() const { return heads / kv_heads; }
    INLINE int end(int token) const {
        return visible == CAUSAL ? first_position + token + 1 : visible;
    }
    INLINE int oldest(int token) const { return window ? max(0, end(token) - window) : 0; }

    // `index` counts the keys' heads, then the values'.
    INLINE long long row(int index, int position) const {
        return (long long)index * capacity + (position < capacity ? position : position % capacity);
    }

    INLINE float* scales() const { return (float*)(cache + 2ll * kv_heads * capacity * width); }

    // As the cache has it, counting queries, then keys, then values. The whole warp calls this.
    template <int WIDEST>
    INLINE Head<WIDEST> read(int token, int head) const {
        const float* values = qkv + token * stride + head * size;
        const float* table = rotary + (first_position + token) * rotated;
        int half = head < heads + kv_heads ? rotated / 2 : 0;
        Head<WIDEST> own;
#pragma unroll
        for (int k = 0; k < own.PER_LANE; k++) {
            int i = k * WARP + lane(), pair = i < half ? i : i - half;
            own.values[k] = i < size ? values[i] : 0.0f;
            if (i >= 2 * half) continue;
            float other = i < half ? -values[i + half] : values[pair];
            own.values[k] = own.values[k] * table[pair] + other * table[half + pair];
        }
        if (eight_bit) own.rotate(width);
        return own;
    }

    // The whole warp calls this.
    INLINE void store(int token, int index) const {
        Head<> own = read<WIDEST_HEAD>(token, heads + index);
        long long place = row(index, first_position + token);
        int largest = 1 << 27;
#pragma unroll
        for (int k = 0; k < own.PER_LANE; k++) largest = max(largest, size_bits(own.values[k]));
        for (int bit = 1; eight_bit && bit < WARP; bit *= 2)
            largest = max(largest, from_across(largest, bit));
        float step = __int_as_float(largest) / 127, inverse = 1 / step;
        if (eight_bit && lane() == 0) scales()[place] = step;
#pragma unroll
        for (int k = 0; k < own.PER_LANE; k++) {
            long long i = place * width + k * WARP + lane();
            if (k * WARP >= width) continue;
            if (eight_bit)
                cache[i] = (u8)(int)rintf(own.values[k] * inverse);
            else
                ((u16*)cache)[i] = to_half(within_half(own.values[k]));
        }
    }

    // If it `stores`. Blocks that share a KV head write the same bytes. A barrier must follow.
    INLINE void store_newest(int kv_head) const {
        if (stores && warp() >= WARPS - 2) store(0, kv_head + warp() % 2 * kv_heads);
    }

    INLINE float scale_at(int token) const {
        if (growth == 0) return scale;
        return scale * (1 + growth * log1pf((float)((first_position + token) / period)));
    }

    // From the scaled product of a query and a key.
    INLINE float score(float product, int token, int head, int position) const {
        if (cap) product = cap * tanhf(product / cap);
        if (!position_bias) return product;
        int distance = min(max(position - first_position - token, -reach), reach);
        return product + position_bias[head * (2 * reach + 1) + reach + distance];
    }

    // What some of the positions give: their mix of values, highest score and sum of shares.
    INLINE float* partial(int token, int head, int part) const {
        return partials + ((token * heads + head) * parts + part) * (width + 2);
    }
};

// Eight neighbouring values of a cached head. As in `Matrix`, loading is apart from decoding.
template <bool EIGHT_BIT>
struct Cached {
    uint4 piece;
    float scale;

    INLINE void fetch(const Attention& all, long long row, int column) {
        long long place = (row * all.width + column) / 8;
        if (EIGHT_BIT) {
            uint2 bytes = ((const uint2*)all.cache)[place];
            piece.x = bytes.x, piece.y = bytes.y, scale = all.scales()[row];
        } else {
            piece = load((const uint4*)all.cache + place), scale = 1;
        }
    }

    // Before the scale.
    INLINE float operator[](int i) const {
        return EIGHT_BIT ? byte_of(word_of(piece, i / 4), i % 4)
                         : half_of(word_of(piece, i / 2), i % 2);
    }
};

// In place, in runs as long as their gains. Those with no gain have no runs.
// The grid is (the queries', the keys' and then the values' runs, tokens).
KERNEL void normalize_heads(float* qkv, int stride, int query_rows, int key_rows, int preparation,
                            float epsilon, const float* query_gain, const float* query_bias,
                            int query_run, const float* key_gain, const float* key_bias,
                            int key_run, const float* value_gain, const float* value_bias,
                            int value_run) {
    int index = blockIdx.x, run = query_run;
    int queries = query_gain ? query_rows / query_run : 0, keys = key_gain ? key_rows / key_run : 0;
    const float *gain = query_gain, *bias = query_bias;
    float* values = qkv + blockIdx.y * stride;
    if (index >= queries + keys) {
        index -= queries + keys, values += query_rows + key_rows;
        gain = value_gain, bias = value_bias, run = value_run;
    } else if (index >= queries) {
        index -= queries, values += query_rows;
        gain = key_gain, bias = key_bias, run = key_run;
    }
    values += index * run;
    Input input = read_input(values, run, preparation, gain, bias, epsilon);
    for (int i = threadIdx.x; i < run; i += THREADS) values[i] = input[i];
}

// A warp for each head. The grid is (groups of the keys' and values' heads, tokens).
KERNEL void store_heads(ATTENTION_PARAMETERS) {
    int index = blockIdx.x * WARPS + warp();
    if (index < 2 * kv_heads) ATTENTION.store(blockIdx.y, index);
}

// Joins each head's partial results, in a fixed order. The grid is (heads, tokens).
KERNEL void finish_heads(const float* partials, int parts, int size, int eight_bit,
                         const float* sinks, const float* gates, int gate_stride, float* output) {
    __shared__ float mixed[WIDEST_HEAD];
    int head = blockIdx.x, place = blockIdx.y * gridDim.x + head, width = blocks_in(size) * BLOCK;
    partials += place * parts * (width + 2);
    for (int i = threadIdx.x; i < width; i += THREADS) {
        float top = sinks ? sinks[head] : LOWEST, mix = 0;
#pragma unroll 8
        for (int part = 0; part < parts; part++)
            top = fmaxf(top, partials[part * (width + 2) + width]);
        float total = sinks ? expf(sinks[head] - top) : 0.0f;
#pragma unroll 8
        for (int part = 0; part < parts; part++) {
            const float* own = partials + part * (width + 2);
            float fade = expf(own[width] - top);
            mix = fmaf(fade, own[i], mix), total = fmaf(fade, own[width + 1], total);
        }
        mixed[i] = mix / total;
    }
    __syncthreads();
    if (warp()) return;
    Head<> own;
#pragma unroll
    for (int k = 0; k < own.PER_LANE; k++)
        own.values[k] = k * WARP < width ? mixed[k * WARP + lane()] : 0;
    if (eight_bit) own.rotate(width);
#pragma unroll
    for (int k = 0; k < own.PER_LANE; k++) {
        int i = k * WARP + lane();
        if (i >= size) continue;
        float gate = gates ? sigmoid(gates[blockIdx.y * gate_stride + head * size + i]) : 1.0f;
        output[place * size + i] = gate * own.values[k];
    }
}
