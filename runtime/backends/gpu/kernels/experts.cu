// A mixture of experts. `routing` is weights [tokens, experts], positive where a token is routed.

enum Weighting { SOFTMAX, NORMALIZED_SOFTMAX, NORMALIZED_SIGMOID };

// The router's logits, a warp for each of its rows. The grid is (groups of rows, tokens).
// `scores` is [tokens][logits, then the merits by which experts are chosen][rows].
KERNEL void score_experts(INPUT_PARAMETERS, const float* router, const float* bias, int rows,
                          const float* choice_bias, int experts, float* scores) {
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

INLINE int count_routed(const float* weights, int count) {
    int found = 0;
    for (int i = 0; i < count; i++) found += weights[i] > 0;
    return found;
}

// Between values for all the neurons and for each token's experts alone, which are [tokens, slots,
// width]: only those cross the bus. `members` lists the neurons, ascending, as [experts, width].
// The grid is (runs, tokens times slots).
KERNEL void pack_routed(float* all, float* packed, int unpack, const int* members, int width,
                        const float* routing, int experts, int slots) {
    __shared__ int found;
    int token = blockIdx.y / slots, slot = blockIdx.y % slots;
    routing += token * experts, all += token * experts * width;
    if (threadIdx.x == 0) found = -1;
    __syncthreads();
    for (int expert = threadIdx.x; expert < experts; expert += THREADS)
        if (routing[expert] > 0 && count_routed(routing, expert) == slot) found = expert;
    __syncthreads();
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (found < 0 || i >= width) return;
    float &spread = all[members[found * width + i]], &listed = packed[blockIdx.y * width + i];
    if (unpack)
        spread = listed;
    else
        listed = spread;
}

// A block for each expert. A token has a slot for each of its experts, and a visit is
// slot * tokens + token. `visits` is [experts][how many, then room for one from each token].
KERNEL void list_visits(const float* routing, int tokens, int* visits) {
    int expert = blockIdx.x, experts = gridDim.x;
    visits += expert * (tokens + 1);
    if (warp() == 0) {
        int count = 0;
        for (int token = lane(); token - lane() < tokens; token += WARP) {
            bool routed = token < tokens && routing[token * experts + expert] > 0;
            u32 all = votes(routed);
            if (routed) visits[1 + count + __popc(all & ((1u << lane()) - 1))] = token;
            count += __popc(all);
        }
        if (lane() == 0) visits[0] = count;
    }
    __syncthreads();
    for (int i = 1 + threadIdx.x; i <= visits[0]; i += THREADS)
        visits[i] += tokens * count_routed(routing + visits[i] * experts, expert);
}
