// Attention. The cache is [keys or values][KV head][position][head size in whole blocks], float16.
// It is a ring of `capacity` positions, which only a windowed layer ever goes round.
// The chunk's first position is read from device memory, so that a token's launches never change.

constexpr int WIDEST_HEAD = 256, CAUSAL = -1;

struct Heads {
    const float *qkv, *rotary;
    u16* cache;
    int heads, kv_heads, size, rotated, capacity, position;

    // Value `i` of one of this block's token's heads, counting queries, then keys, then values.
    INLINE float at(int head, int i) const {
        const float* values = qkv + (blockIdx.y * (heads + 2 * kv_heads) + head) * size;
        if (i >= rotated || head >= heads + kv_heads) return values[i];
        int half = rotated / 2, pair = i % half;
        const float* table = rotary + position * rotated;
        float cosine = table[pair], sine = table[half + pair];
        return values[i] * cosine + (i < half ? -values[i + half] : values[pair]) * sine;
    }

    // `index` counts the keys' heads, then the values'.
    INLINE u16* cached(int index, int where) const {
        return cache + ((long long)index * capacity + where % capacity) * blocks_in(size) * BLOCK;
    }

    INLINE void store(int kv_head) const {
        for (int i = threadIdx.x; i < 2 * size; i += THREADS) {
            int index = kv_head + i / size * kv_heads;
            float value = at(heads + index, i % size);
            cached(index, position)[i % size] =
                to_half(fabsf(value) > 65504 ? copysignf(65504, value) : value);
        }
    }
};

// In place. The grid is (the queries' and then the keys' heads, tokens).
KERNEL void normalize_heads(float* qkv, int heads, int kv_heads, int size, int preparation,
                            const float* query_gain, const float* query_bias, const float* key_gain,
                            const float* key_bias, float epsilon) {
    float* values = qkv + (blockIdx.y * (heads + 2 * kv_heads) + blockIdx.x) * size;
    bool is_key = blockIdx.x >= heads;
    Input input = read_input(values, size, preparation, is_key ? key_gain : query_gain,
                             is_key ? key_bias : query_bias, epsilon);
    if (threadIdx.x < size) values[threadIdx.x] = input[threadIdx.x];
}

// The grid is (KV heads, tokens).
KERNEL void store_heads(const float* qkv, const float* rotary, u16* cache, int heads, int kv_heads,
                        int size, int rotated, int capacity, const float* start) {
    int position = (int)*start + (int)blockIdx.y;
    Heads all = {qkv, rotary, cache, heads, kv_heads, size, rotated, capacity, position};
    all.store(blockIdx.x);
}

// The first `count` values of each cached head. The grid is (runs of values, keys' and values' heads).
KERNEL void copy_heads(const u16* source, u16* target, int head_stride, int count) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    long long place = (long long)blockIdx.y * head_stride + i;
    if (i < count) target[place] = source[place];
}

// The grid is (heads, tokens). Each warp keeps a running softmax over its share of positions.
// With `store`, for one token, the heads that share a KV head each write the same values first.
KERNEL void attend(const float* qkv, const float* rotary, u16* cache, int heads, int kv_heads,
                   int size, int rotated, int capacity, const float* start, int store, int visible,
                   int window, float scale, const float* position_bias, int reach, float* output) {
    constexpr int PER_LANE = WIDEST_HEAD / WARP;
    __shared__ float mixes[WARPS][WIDEST_HEAD], tops[WARPS], totals[WARPS];
    int position = (int)*start + (int)blockIdx.y;
    Heads all = {qkv, rotary, cache, heads, kv_heads, size, rotated, capacity, position};
    int head = blockIdx.x, kv_head = head / (heads / kv_heads);
    if (store) all.store(kv_head);
    __syncthreads();

    float query[PER_LANE], mix[PER_LANE] = {}, top = -3e38f, total = 0;
#pragma unroll
    for (int k = 0; k < PER_LANE; k++)
        query[k] = k * WARP + lane() < size ? all.at(head, k * WARP + lane()) * scale : 0.0f;

    int length = visible == CAUSAL ? all.position + 1 : visible;
    int oldest = window ? max(0, length - window) : 0;
    for (int first = oldest + warp() * IN_FLIGHT; first < length; first += WARPS * IN_FLIGHT) {
        float scores[IN_FLIGHT] = {}, values[IN_FLIGHT][PER_LANE] = {};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT * PER_LANE; i++) {
            int row = i / PER_LANE, k = i % PER_LANE, column = k * WARP + lane();
            if (first + row >= length || column >= size) continue;
            scores[row] += query[k] * from_half(all.cached(kv_head, first + row)[column]);
            values[row][k] = from_half(all.cached(kv_heads + kv_head, first + row)[column]);
        }
#pragma unroll
        for (int row = 0; row < IN_FLIGHT; row++) {
            if (first + row >= length) continue;
            int distance = min(max(first + row - all.position, -reach), reach);
            float bias = bias_at(position_bias, head * (2 * reach + 1) + reach + distance);
            float score = warp_sum(scores[row]) + bias, new_top = fmaxf(top, score);
            float fade = expf(top - new_top), share = expf(score - new_top);
            top = new_top;
            total = total * fade + share;
#pragma unroll
            for (int k = 0; k < PER_LANE; k++) mix[k] = mix[k] * fade + share * values[row][k];
        }
    }

#pragma unroll
    for (int k = 0; k < PER_LANE; k++) mixes[warp()][k * WARP + lane()] = mix[k];
    if (lane() == 0) tops[warp()] = top, totals[warp()] = total;
    __syncthreads();
    if (threadIdx.x >= size) return;
    for (int w = 0; w < WARPS; w++) top = fmaxf(top, tops[w]);
    float mixed = total = 0;
    for (int w = 0; w < WARPS; w++) {
        float fade = expf(tops[w] - top);
        mixed += fade * mixes[w][threadIdx.x];
        total += fade * totals[w];
    }
    output[(blockIdx.y * heads + head) * size + threadIdx.x] = mixed / total;
}
