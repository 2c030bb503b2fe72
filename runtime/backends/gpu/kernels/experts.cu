// A mixture of experts. `routing` is weights [tokens, experts], positive where a token is routed.

enum Weighting { SOFTMAX, NORMALIZED_SOFTMAX, NORMALIZED_SIGMOID };

// The router's logits, a warp for each of its rows. The grid is (groups of rows, tokens).
// `scores` is [tokens][logits, then the merits by which experts are chosen][rows].
KERNEL void score_experts(const float* values, int width, int preparation, const float* gain,
                          const float* norm_bias, float epsilon, const float* router,
                          const float* bias, int rows, const float* choice_bias, int experts,
                          float* scores) {
    Input input =
        read_input(values + blockIdx.y * width, width, preparation, gain, norm_bias, epsilon);
    int row = blockIdx.x * WARPS + warp();
    if (row >= rows) return;
    float total = 0;
    for (int i = lane(); i < width; i += WARP) total += router[row * width + i] * input[i];
    total = warp_sum(total) + bias_at(bias, row);
    if (lane()) return;
    scores += 2 * blockIdx.y * rows + row;
    scores[0] = total;
    scores[rows] = choice_bias && row < experts ? sigmoid(total) + choice_bias[row] : total;
}

// A block for each token. It picks `chosen` of the `experts` that have logits. The `shared` ones,
// which follow those, take every token, weighted by the sigmoid of one more row if there is one.
// A weight no larger than its threshold becomes zero.
KERNEL void route(const float* scores, int rows, int experts, int chosen, int shared, int weighting,
                  float scale, const float* thresholds, float* routing) {
    constexpr float FLOOR = -40;  // keeps a routed expert's weight above zero
    const float *logits = scores + 2 * blockIdx.x * rows, *merits = logits + rows;
    routing += blockIdx.x * (experts + shared);
    float total = 0;
    for (int expert = threadIdx.x; expert < experts; expert += THREADS) {
        float own = merits[expert], logit = logits[expert], largest = logit;
        int ahead = 0;  // a NaN is both ahead of and behind all, so never are too many routed
        for (int other = 0; other < experts; other++) {
            ahead += !(merits[other] < own) && (merits[other] != own || other < expert);
            largest = fmaxf(largest, logits[other]);
        }
        float share = weighting == NORMALIZED_SIGMOID ? sigmoid(fmaxf(logit, FLOOR))
                                                      : expf(fmaxf(logit - largest, FLOOR));
        routing[expert] = ahead < chosen ? share : 0.0f;
        total += weighting == SOFTMAX ? share : routing[expert];
    }
    total = block_sum(total);
    float for_shared = rows > experts ? sigmoid(fmaxf(logits[experts], FLOOR)) : 1.0f;
    for (int expert = threadIdx.x; expert < experts + shared; expert += THREADS) {
        float weight = expert < experts ? scale * routing[expert] / total : for_shared;
        routing[expert] = thresholds && weight <= thresholds[expert] ? 0.0f : weight;
    }
}

// Each routed expert's bias, times its weight. The grid is (runs of columns, tokens).
KERNEL void add_expert_biases(float* hidden, int stride, int width, const float* biases,
                              const float* routing, int experts) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i >= width) return;
    float total = 0;
    for (int expert = 0; expert < experts; expert++) {
        float weight = routing[blockIdx.y * experts + expert];
        if (weight > 0) total += weight * biases[expert * width + i];
    }
    hidden[blockIdx.y * stride + i] += total;
}

INLINE int count_routed(const float* weights, int count, int stride) {
    int found = 0;
    for (int i = 0; i < count; i++) found += weights[i * stride] > 0;
    return found;
}

// Between values for all the neurons and for one token's experts alone, which are [slots, width]:
// only those cross the bus. `members` is as for `multiply_experts`. The grid is (runs, slots).
KERNEL void pack_routed(float* all, float* packed, int unpack, const int* members, int width,
                        const float* routing, int experts) {
    __shared__ int found;
    if (threadIdx.x == 0) found = -1;
    __syncthreads();
    for (int expert = threadIdx.x; expert < experts; expert += THREADS)
        if (routing[expert] > 0 && count_routed(routing, expert, 1) == blockIdx.y) found = expert;
    __syncthreads();
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (found < 0 || i >= width) return;
    float &spread = all[members[found * width + i]], &listed = packed[blockIdx.y * width + i];
    if (unpack)
        spread = listed;
    else
        listed = spread;
}

INLINE int count_below(const int* ascending, int count, int limit) {
    int low = 0;
    while (low < count) {
        int middle = (low + count) / 2;
        if (ascending[middle] < limit)
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

// One expert's neurons, and a tile of its tokens.
struct Gathered {
    const int *neurons, *inputs, *outputs;
    const float* factors;
    int first;

    INLINE int row(int index) const { return neurons[index] - first; }
    INLINE int input(int token) const { return inputs[token]; }
    INLINE int output(int token) const { return outputs[token]; }
    INLINE float factor(int token) const { return factors[token]; }
};

// As `multiply`, for each expert with its own tokens. The matrix and any bias hold the layer's
// neurons `first` to `stop`, and `members` lists all of them, ascending, as [experts, width].
//
// A token has a slot for each of its experts. Activations are [slots, tokens, width], and the
// weighted results of the `transposed` product are [slots, tokens, hidden], for `merge` to add.
// The grid is (experts times tiles of columns, tiles of tokens).
KERNEL void multiply_experts(const float* inputs, int tokens, int hidden, const u8* payload,
                             const u8* scales, int format, const float* bias, int first, int stop,
                             const int* members, int experts, int width, const float* routing,
                             int transposed, int outcome, int activation,
                             float activation_threshold, float* outputs) {
    __shared__ int input_of[TILE], output_of[TILE];
    __shared__ float factor_of[TILE];
    int expert = blockIdx.x % experts, first_column = blockIdx.x / experts * TILE;
    members += expert * width;
    int skipped = count_below(members, width, first);
    int neurons = count_below(members, width, stop) - skipped;
    int columns = transposed ? hidden : neurons, first_token = blockIdx.y * TILE;
    if (first_column >= columns || (outcome == ADD && !neurons)) return;
    int own_tokens = count_routed(routing + expert, tokens, experts) - first_token;
    if (own_tokens <= 0) return;

    for (int token = threadIdx.x; token < tokens; token += THREADS) {
        float weight = routing[token * experts + expert];
        int place = weight > 0 ? count_routed(routing + expert, token, experts) - first_token : -1;
        if (place < 0 || place >= TILE) continue;
        int slot = count_routed(routing + token * experts, expert, 1) * tokens + token;
        input_of[place] = transposed ? slot * width : token * hidden;
        output_of[place] = slot * (transposed ? hidden : width);
        factor_of[place] = transposed ? weight : 1.0f;
    }
    __syncthreads();
    Gathered places = {members + skipped, input_of, output_of, factor_of, first};
    multiply_tile(places, inputs, own_tokens, transposed ? neurons : hidden,
                  {payload, scales, format, blocks_in(hidden)}, bias, first_column, columns,
                  transposed, outcome, activation, activation_threshold, outputs);
}
