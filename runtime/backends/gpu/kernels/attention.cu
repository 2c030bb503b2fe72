// Attention. The cache is [keys or values][KV head][position][head size in whole blocks], float16.
// It is a ring of `capacity` positions, which only a windowed layer ever goes round.
// A token's row of `qkv` is its queries, any keys and values of its own, and last any gates.
// The chunk's first position is read from device memory, so that a token's launches never change.

constexpr int WIDEST_HEAD = 512, CAUSAL = -1;

struct Heads {
    const float *qkv, *rotary;
    u16* cache;
    int stride, heads, kv_heads, size, rotated, capacity, position;

    // Value `i` of one of this block's token's heads, counting queries, then keys, then values.
    INLINE float at(int head, int i) const {
        const float* values = qkv + blockIdx.y * stride + head * size;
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

// The grid is (KV heads, tokens).
KERNEL void store_heads(const float* qkv, const float* rotary, u16* cache, int stride, int heads,
                        int kv_heads, int size, int rotated, int capacity, const float* start) {
    int position = (int)*start + (int)blockIdx.y;
    Heads all = {qkv, rotary, cache, stride, heads, kv_heads, size, rotated, capacity, position};
    all.store(blockIdx.x);
}

// The first `count` values of each cached head. The grid is (runs of values, keys' and values' heads).
KERNEL void copy_heads(const u16* source, u16* target, int head_stride, int count) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    long long place = (long long)blockIdx.y * head_stride + i;
    if (i < count) target[place] = source[place];
}

// From the product of a query and a key to their score.
struct Scoring {
    float scale, cap;
    const float* position_bias;
    int reach;

    INLINE float score(float product, int head, int distance) const {
        int place = head * (2 * reach + 1) + reach + min(max(distance, -reach), reach);
        return (cap ? cap * tanhf(product / cap) : product) + bias_at(position_bias, place);
    }
};

// What each warp has made of its share of positions.
struct Shares {
    float mixes[WARPS][WIDEST_HEAD], tops[WARPS], totals[WARPS];
};

// A running softmax over positions `oldest` to `length`, for heads up to PER_LANE * WARP wide.
template <int PER_LANE, int ROWS>
INLINE void mix_positions(const Heads& all, const Scoring& scoring, int head, int kv_head,
                          int oldest, int length, Shares& shares) {
    float query[PER_LANE], mix[PER_LANE] = {}, top = -3e38f, total = 0;
#pragma unroll
    for (int k = 0; k < PER_LANE; k++) {
        int column = k * WARP + lane();
        query[k] = column < all.size ? all.at(head, column) * scoring.scale : 0.0f;
    }
    for (int first = oldest + warp() * ROWS; first < length; first += WARPS * ROWS) {
        float products[ROWS] = {}, values[ROWS][PER_LANE] = {};
#pragma unroll
        for (int i = 0; i < ROWS * PER_LANE; i++) {
            int row = i / PER_LANE, k = i % PER_LANE, column = k * WARP + lane();
            if (first + row >= length || column >= all.size) continue;
            products[row] += query[k] * from_half(all.cached(kv_head, first + row)[column]);
            values[row][k] = from_half(all.cached(all.kv_heads + kv_head, first + row)[column]);
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            if (first + row >= length) continue;
            float score = scoring.score(warp_sum(products[row]), head, first + row - all.position);
            float new_top = fmaxf(top, score);
            float fade = expf(top - new_top), share = expf(score - new_top);
            top = new_top;
            total = total * fade + share;
#pragma unroll
            for (int k = 0; k < PER_LANE; k++) mix[k] = mix[k] * fade + share * values[row][k];
        }
    }
#pragma unroll
    for (int k = 0; k < PER_LANE; k++) shares.mixes[warp()][k * WARP + lane()] = mix[k];
    if (lane() == 0) shares.tops[warp()] = top, shares.totals[warp()] = total;
}

// The grid is (heads, tokens).
// With `store`, for one token, the heads that share a KV head each write the same values first.
KERNEL void attend(const float* qkv, const float* rotary, u16* cache, int stride, int heads,
                   int kv_heads, int size, int rotated, int capacity, const float* start, int store,
                   int visible, int window, float scale, float growth, int period, float cap,
                   const float* position_bias, int reach, const float* sinks, int gated,
                   float* output) {
    __shared__ Shares shares;
    int position = (int)*start + (int)blockIdx.y;
    Heads all = {qkv, rotary, cache, stride, heads, kv_heads, size, rotated, capacity, position};
    int head = blockIdx.x, kv_head = head / (heads / kv_heads);
    if (store) all.store(kv_head);
    __syncthreads();

    float grown = scale * (1 + growth * log1pf((float)(position / period)));
    Scoring scoring = {grown, cap, position_bias, reach};
    int length = visible == CAUSAL ? position + 1 : visible;
    int oldest = window ? max(0, length - window) : 0;
    constexpr int PER_LANE = WIDEST_HEAD / WARP;
    if (size <= WIDEST_HEAD / 2)
        mix_positions<PER_LANE / 2, IN_FLIGHT>(all, scoring, head, kv_head, oldest, length, shares);
    else  // the registers hold half as many rows
        mix_positions<PER_LANE, IN_FLIGHT / 2>(all, scoring, head, kv_head, oldest, length, shares);
    __syncthreads();

    const float* gates = qkv + (blockIdx.y + 1) * stride - (heads - head) * size;
    for (int i = threadIdx.x; i < size; i += THREADS) {
        float top = sinks ? sinks[head] : -3e38f;
        for (int w = 0; w < WARPS; w++) top = fmaxf(top, shares.tops[w]);
        float mixed = 0, total = sinks ? expf(sinks[head] - top) : 0.0f;
        for (int w = 0; w < WARPS; w++) {
            float fade = expf(shares.tops[w] - top);
            mixed += fade * shares.mixes[w][i];
            total += fade * shares.totals[w];
        }
        float gate = gated ? sigmoid(gates[i]) : 1.0f;
        output[(blockIdx.y * heads + head) * size + i] = gate * mixed / total;
    }
}
