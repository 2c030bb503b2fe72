// Decoding: a warp for each row, which it reads once for up to TOGETHER tokens. A token's sums are
// the same alone and in a batch. For one token each block packs the input for itself in shared
// memory, which saves a launch. A batch's are packed beforehand, and blockIdx.y counts their runs.

constexpr int TOGETHER = 4;

struct Packed {
    const uint4* first;
    int tokens, stride;  // a short run's other places hold anything, and their results are dropped
};

INLINE Packed pack_in_shared(INPUT_PARAMETERS, int format) {
    pack_input(read_input(values, width, preparation, gain, norm_bias, epsilon), format,
               dynamic_shared);
    __syncthreads();
    return {dynamic_shared, 1, 0};
}

INLINE Packed own_run(const float* packed, int width, int tokens, int format) {
    int first = blockIdx.y * TOGETHER, stride = packed_pieces(format, blocks_in(width));
    return {(const uint4*)packed + first * stride, min(TOGETHER, tokens - first), stride};
}

// Rows are dealt out to the warps in turn, and 32 of a warp's to its lanes.
INLINE int rows_apart() { return gridDim.x * WARPS; }

// total + piece `i` of a row times the input.
template <int FORMAT>
INLINE float add_piece(const Matrix& matrix, uint4 piece, float scale, int i, const uint4* input,
                       float total) {
    int blocks = matrix.blocks, block = i / pieces_per_block(FORMAT);
    if (FORMAT == F16) {
        uint4 x[] = {input[2 * i], input[2 * i + 1]};
        float sum = 0;
#pragma unroll
        for (int k = 0; k < 8; k++)
            sum = fmaf(half_of(word_of(piece, k / 2), k % 2), float_of(x[k / 4], k % 4), sum);
        return fmaf(sum, scale, total);
    }
    int sum = dot_words(matrix.levels(piece, false),
                        input[FORMAT == Q8_0 ? i % 2 * blocks + block : i], 0);
    if (FORMAT != Q8_0) sum = dot_words(matrix.levels(piece, true), input[blocks + i], sum);
    return fmaf(sum * scale, steps_of(input, blocks)[block], total);
}

// Gives each `wanted` lane the products of its row, base + lane() * rows_apart().
template <int FORMAT, int TOKENS>
INLINE void dot_rows_as(const Matrix& any, int base, u32 wanted, const Packed& inputs, float* own) {
    constexpr int LOADS = TOKENS == 1 ? IN_FLIGHT : IN_FLIGHT / 2;  // as the registers allow
    Matrix matrix = any.as(FORMAT);
    for (int count = matrix.blocks * pieces_per_block(FORMAT); wanted; wanted &= wanted - 1) {
        int source = __ffs(wanted) - 1, row = base + source * rows_apart();
        float totals[TOKENS] = {};
#pragma unroll 1
        for (int first = lane(); first < count; first += LOADS * WARP) {
            uint4 pieces[LOADS];
            u32 scale_bits[LOADS];
#pragma unroll
            for (int j = 0; j < LOADS; j++) {
                int i = min(first + j * WARP, count - 1);  // a branch would wait for each load
                pieces[j] = matrix.piece(row, i);
                scale_bits[j] = matrix.scale_bits(row, i / pieces_per_block(FORMAT));
            }
#pragma unroll
            for (int j = 0; j < LOADS; j++) {
                int i = min(first + j * WARP, count - 1);
                float scale = matrix.scale(scale_bits[j]) * (first + j * WARP < count);
#pragma unroll
                for (int token = 0; token < TOKENS; token++)
                    totals[token] =
                        add_piece<FORMAT>(matrix, pieces[j], scale, i,
                                          inputs.first + token * inputs.stride, totals[token]);
            }
        }
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            float total = warp_sum(totals[token]);
            if (lane() == source) own[token] = total;
        }
    }
}

template <int TOKENS>
INLINE void dot_rows(const Matrix& matrix, int base, u32 wanted, const Packed& inputs, float* own){
    FOR_FORMAT(matrix.format, dot_rows_as, matrix, base, wanted, inputs, own)}
// For each token, output[first:stop] is set to, or with `add` increased by, those rows' products.
#define PROJECTION_PARAMETERS                                                                \
    const u8* payload, const u8* scales, int format, const float* bias, int first, int stop, \
        int add, float* output, int stride
#define PROJECTION payload, scales, format, bias, first, stop, add, output, stride

template <int TOKENS>
INLINE void project_for(const Packed& inputs, int width, PROJECTION_PARAMETERS) {
    Matrix matrix = {payload, scales, format, blocks_in(width)};
    output += blockIdx.y * TOGETHER * stride;
    for (int base = first + blockIdx.x * WARPS + warp(); base < stop; base += WARP * rows_apart()) {
        int row = base + lane() * rows_apart();
        float products[TOKENS] = {};
        dot_rows<TOKENS>(matrix, base, votes(row < stop), inputs, products);
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            if (row >= stop || token >= inputs.tokens) continue;
            float value = products[token] + bias_at(bias, row), &own = output[token * stride + row];
            own = add ? own + value : value;
        }
    }
}

KERNEL void project(INPUT_PARAMETERS, PROJECTION_PARAMETERS) {
    Packed inputs = pack_in_shared(values, width, preparation, gain, norm_bias, epsilon, format);
    project_for<1>(inputs, width, PROJECTION);
}

KERNEL void project_batch(const float* packed, int width, int tokens, PROJECTION_PARAMETERS) {
    project_for<TOGETHER>(own_run(packed, width, tokens, format), width, PROJECTION);
}

// Gate, activation and up in one. A neuron that is not selected, or stays under its threshold,
// gives zero and reads no further row. With `gates_only`, the activated gates are the result.
// With `routing`, only routed experts' neurons count, and their weight comes in after the gate.
// With `contribution_thresholds`, a gate is weighed before it meets its threshold, and a result
// under its own becomes a negative zero. `scores` and `output` are [tokens, neurons].
#define NEURON_PARAMETERS                                                                         \
    const u8* gate_payload, const u8* gate_scales, int format, const float* gate_bias,            \
        const u8* up_payload, const u8* up_scales, int up_format, const float* up_bias,           \
        const float* scores, const float* thresholds, const float* contribution_thresholds,       \
        const int* expert_of, const float* routing, int experts, int activation, float threshold, \
        int gates_only, int first, int stop, float* output, int neurons
#define NEURONS                                                                               \
    gate_payload, gate_scales, format, gate_bias, up_payload, up_scales, up_format, up_bias,  \
        scores, thresholds, contribution_thresholds, expert_of, routing, experts, activation, \
        threshold, gates_only, first, stop, output, neurons

template <int TOKENS>
INLINE void activate_rows_for(const Packed& inputs, int width, NEURON_PARAMETERS) {
    int skipped = blockIdx.y * TOGETHER;
    for (int base = first + blockIdx.x * WARPS + warp(); base < stop; base += WARP * rows_apart()) {
        int row = base + lane() * rows_apart();
        float weights[TOKENS] = {}, results[TOKENS] = {};  // a weight turns zero when it is dropped
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            if (row >= stop || token >= inputs.tokens) continue;
            float weight = routing ? routing[(skipped + token) * experts + expert_of[row]] : 1.0f;
            if (weight > 0 && (!scores || scores[(skipped + token) * neurons + row] > 0))
                weights[token] = weight;
        }
#pragma unroll 1
        for (int up = 0; up <= !gates_only; up++) {
            Matrix matrix = {up ? up_payload : gate_payload, up ? up_scales : gate_scales,
                             up ? up_format : format, blocks_in(width)};
            float products[TOKENS] = {};
            bool wanted = false;
#pragma unroll
            for (int token = 0; token < TOKENS; token++) wanted |= weights[token] > 0;
            if (matrix.payload) dot_rows<TOKENS>(matrix, base, votes(wanted), inputs, products);
#pragma unroll
            for (int token = 0; token < TOKENS; token++) {
                float &weight = weights[token], &result = results[token];
                if (weight == 0) continue;
                float value = products[token] + bias_at(up ? up_bias : gate_bias, row);
                if (up) {
                    result *= weight * up_factor(activation, threshold, up_payload ? value : 1.0f);
                    if (contribution_thresholds && fabsf(result) <= contribution_thresholds[row])
                        result = -0.0f;
                } else {
                    result = activate(activation, threshold, value);
                    float size = fabsf(contribution_thresholds ? result * weight : result);
                    if (thresholds && size <= thresholds[row]) result = weight = 0;
                }
            }
        }
#pragma unroll
        for (int token = 0; token < TOKENS; token++)
            if (row < stop && token < inputs.tokens)
                output[(skipped + token) * neurons + row] = results[token];
    }
}

KERNEL void activate_rows(INPUT_PARAMETERS, NEURON_PARAMETERS) {
    Packed inputs = pack_in_shared(values, width, preparation, gain, norm_bias, epsilon, format);
    activate_rows_for<1>(inputs, width, NEURONS);
}

KERNEL void activate_rows_batch(const float* packed, int width, int tokens, NEURON_PARAMETERS) {
    activate_rows_for<TOGETHER>(own_run(packed, width, tokens, format), width, NEURONS);
}
