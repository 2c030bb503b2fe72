// One token: a warp for each row. Each block prepares the input for itself in shared memory,
// which saves a launch: floats for F16, else 8-bit levels followed by a step for each block.

INLINE void stage_input(const Input& input, int format) {
    int blocks = blocks_in(input.width);
    if (format == F16) {
        for (int i = threadIdx.x; i < blocks * BLOCK; i += THREADS)
            ((float*)dynamic_shared)[i] = input[i];
    } else {
        u32* words = (u32*)dynamic_shared;
        for (int quad = threadIdx.x; quad - lane() < 8 * blocks; quad += THREADS) {
            float levels[4], step = input.round_four(quad, levels);
            if (quad >= 8 * blocks) continue;
            u32 word = 0;
#pragma unroll
            for (int k = 0; k < 4; k++) word |= (u32)((int)levels[k] & 255) << 8 * k;
            words[quad] = word;
            if (quad % 8 == 0) ((float*)words)[8 * blocks + quad / 8] = step;
        }
    }
    __syncthreads();
}

INLINE int dot_words(uint4 a, uint4 b, int sum) {
    return dot_bytes(a.w, b.w, dot_bytes(a.z, b.z, dot_bytes(a.y, b.y, dot_bytes(a.x, b.x, sum))));
}

// Moved to the top of its byte with the sign bit flipped, a nibble n is the byte 16 * (n - 8).
INLINE u32 signed_nibbles(u32 word, int shift) {
    return (word << shift & 0xf0f0f0f0u) ^ 0x80808080u;
}

INLINE uint4 signed_nibbles(uint4 p, int shift) {
    return make_uint4(signed_nibbles(p.x, shift), signed_nibbles(p.y, shift),
                      signed_nibbles(p.z, shift), signed_nibbles(p.w, shift));
}

// A row times the staged input. Every lane gets the result.
template <int FORMAT>
INLINE float dot_row_as(const Matrix& any, int row) {
    Matrix matrix = any.as(FORMAT);
    const float* steps = (const float*)(dynamic_shared + 2 * matrix.blocks);
    float total = 0;
#pragma unroll 4
    for (int i = lane(); i < matrix.blocks * pieces_per_block(FORMAT); i += WARP) {
        uint4 piece = matrix.piece(row, i);
        int block = i / pieces_per_block(FORMAT);
        if (FORMAT == F16) {
            uint4 low = dynamic_shared[2 * i], high = dynamic_shared[2 * i + 1];
            u32 words[] = {piece.x, piece.y, piece.z, piece.w};
            u32 x[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
            for (int k = 0; k < 8; k++)
                total += level(F16, words[k / 2], k % 2) * __int_as_float(x[k]);
        } else if (FORMAT == Q8_0) {
            total +=
                dot_words(piece, dynamic_shared[i], 0) * matrix.scale(row, block) * steps[block];
        } else if (has_table(FORMAT)) {
            int sum = dot_words(table_levels(FORMAT, piece, false), dynamic_shared[2 * i], 0);
            sum = dot_words(table_levels(FORMAT, piece, true), dynamic_shared[2 * i + 1], sum);
            total += sum * matrix.scale(row, block) * steps[block];
        } else {
            int sum = dot_words(signed_nibbles(piece, 4), dynamic_shared[2 * i], 0);
            sum = dot_words(signed_nibbles(piece, 0), dynamic_shared[2 * i + 1], sum);
            total += (sum >> 4) * matrix.scale(row, block) * steps[block];
        }
    }
    return warp_sum(total);
}

INLINE float dot_row(const Matrix& matrix, int row) {
    switch (matrix.format) {
        case F16: return dot_row_as<F16>(matrix, row);
        case Q8_0: return dot_row_as<Q8_0>(matrix, row);
        case Q4_0: return dot_row_as<Q4_0>(matrix, row);
        case Q3: return dot_row_as<Q3>(matrix, row);
        case MXFP4: return dot_row_as<MXFP4>(matrix, row);
        case NL4: return dot_row_as<NL4>(matrix, row);
        case NL3: return dot_row_as<NL3>(matrix, row);
        default: return dot_row_as<NL2>(matrix, row);
    }
}

// output[first:stop] is set to, or with `add` increased by, those rows times the input.
KERNEL void project(const float* values, int width, int preparation, const float* gain,
                    const float* norm_bias, float epsilon, const u8* payload, const u8* scales,
                    int format, const float* bias, int first, int stop, int add, float* output) {
    stage_input(read_input(values, width, preparation, gain, norm_bias, epsilon), format);
    Matrix matrix = {payload, scales, format, blocks_in(width)};
    for (int row = first + blockIdx.x * WARPS + warp(); row < stop; row += gridDim.x * WARPS) {
        float value = dot_row(matrix, row) + bias_at(bias, row);
        if (lane() == 0) output[row] = add ? output[row] + value : value;
    }
}

// Gate, activation and up in one. A neuron that is not selected, or stays under its threshold,
// gives zero and reads no further row. With `gates_only`, the activated gates are the result.
// With `routing`, only routed experts' neurons count, and their weight comes in after the gate.
// With `contribution_thresholds`, a gate is weighed before it meets its threshold, and a result
// under its own becomes a negative zero.
KERNEL void activate_rows(const float* values, int width, int preparation, const float* gain,
                          const float* norm_bias, float epsilon, const u8* gate_payload,
                          const u8* gate_scales, int format, const float* gate_bias,
                          const u8* up_payload, const u8* up_scales, int up_format,
                          const float* up_bias, const float* scores, const float* thresholds,
                          const float* contribution_thresholds, const int* expert_of,
                          const float* routing, int activation, float activation_threshold,
                          int gates_only, int first, int stop, float* output) {
    stage_input(read_input(values, width, preparation, gain, norm_bias, epsilon), format);
    Matrix gate = {gate_payload, gate_scales, format, blocks_in(width)};
    Matrix up = {up_payload, up_scales, up_format, blocks_in(width)};
    // The lanes look at 32 rows at once, since of many experts' neurons nearly none is routed.
    int stride = gridDim.x * WARPS;
    for (int base = first + blockIdx.x * WARPS + warp(); base < stop; base += WARP * stride) {
        int own = base + lane() * stride;
        float own_weight = own >= stop ? 0.0f : routing ? routing[expert_of[own]] : 1.0f, result = 0;
        u32 wanted = __ballot_sync(ALL_LANES, own_weight > 0 && (!scores || scores[own] > 0));
        for (; wanted; wanted &= wanted - 1) {
            int source = __ffs(wanted) - 1, row = base + source * stride;
            float weight = __shfl_sync(ALL_LANES, own_weight, source);
            float value = dot_row(gate, row) + bias_at(gate_bias, row);
            value = activate(activation, activation_threshold, value);
            float gate_size = fabsf(contribution_thresholds ? value * weight : value);
            if (thresholds && gate_size <= thresholds[row]) {
                value = 0;
            } else if (!gates_only) {
                float factor = up_payload ? dot_row(up, row) + bias_at(up_bias, row) : 1.0f;
                value *= weight * up_factor(activation, activation_threshold, factor);
                if (contribution_thresholds && fabsf(value) <= contribution_thresholds[row])
                    value = -0.0f;
            }
            if (lane() == source) result = value;
        }
        if (own < stop) output[own] = result;
    }
}

template <int FORMAT>
INLINE void add_rows_as(const Matrix& any, int width, const float* factors, int count,
                        int skip_zeros, float* sums, float (*shared)[WARP + 1]) {
    constexpr int WEIGHTS = FORMAT == F16 ? 8 : FORMAT == Q8_0 ? 16 : 32;  // in a piece
    constexpr int PER_WORD = FORMAT == F16 ? 2 : 4;
    Matrix matrix = any.as(FORMAT);
    int piece = blockIdx.x * WARP + lane(), stride = gridDim.y * WARPS;
    bool inside = piece * WEIGHTS < width;
    float totals[WEIGHTS] = {};

    // Rows are dealt out in turn, so that each warp gets its share of the hot ones. The lanes
    // look at 32 factors at once, and the warp then visits only the rows that count.
    for (int first = blockIdx.y * WARPS + warp(); first < count; first += WARP * stride) {
        int own = first + lane() * stride;
        float own_factor = own < count ? factors[own] : 0.0f;
        u32 wanted = __ballot_sync(ALL_LANES, own < count && !(skip_zeros && own_factor == 0));
        while (wanted) {
            uint4 loaded[IN_FLIGHT] = {};
            float scaled[IN_FLIGHT] = {};
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                int source = wanted ? __ffs(wanted) - 1 : 0, row = first + source * stride;
                float factor = __shfl_sync(ALL_LANES, own_factor, source);
                if (wanted && inside) {
                    loaded[i] = matrix.piece(row, piece);
                    scaled[i] = factor * matrix.scale(row, piece * WEIGHTS / BLOCK);
                }
                wanted &= wanted - 1;
            }
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                u32 words[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
                for (int k = 0; k < WEIGHTS; k++) {
                    u32 word = words[k / PER_WORD % 4];
                    totals[k] += scaled[i] * level(FORMAT, word, k % PER_WORD + k / 16 * 4);
                }
            }
        }
    }

    for (int turn = 0; turn < WARPS; turn++) {
        if (warp() == turn) {
#pragma unroll
            for (int k = 0; k < WEIGHTS; k++)
                shared[k][lane()] = totals[k] + (turn ? shared[k][lane()] : 0);
        }
        __syncthreads();
    }
    for (int i = threadIdx.x; i < WARP * WEIGHTS; i += THREADS) {
        int column = blockIdx.x * WARP * WEIGHTS + i;
        if (column < width) sums[blockIdx.y * width + column] = shared[i % WEIGHTS][i / WEIGHTS];
    }
}

// The down projection: sums[portion] = its share of the sum of factors[row] times each row.
// The grid is (runs of 32 pieces, portions).
KERNEL void add_rows(const u8* payload, const u8* scales, int format, int width,
                     const float* factors, int count, int skip_zeros, float* sums) {
    __shared__ float shared[BLOCK][WARP + 1];
    Matrix matrix = {payload, scales, format, blocks_in(width)};
    if (format == F16)
        add_rows_as<F16>(matrix, width, factors, count, skip_zeros, sums, shared);
    else if (format == Q8_0)
        add_rows_as<Q8_0>(matrix, width, factors, count, skip_zeros, sums, shared);
    else if (format == Q4_0)
        add_rows_as<Q4_0>(matrix, width, factors, count, skip_zeros, sums, shared);
    else if (format == Q3)
        add_rows_as<Q3>(matrix, width, factors, count, skip_zeros, sums, shared);
    else if (format == MXFP4)
        add_rows_as<MXFP4>(matrix, width, factors, count, skip_zeros, sums, shared);
    else if (format == NL4)
        add_rows_as<NL4>(matrix, width, factors, count, skip_zeros, sums, shared);
    else if (format == NL3)
        add_rows_as<NL3>(matrix, width, factors, count, skip_zeros, sums, shared);
    else
        add_rows_as<NL2>(matrix, width, factors, count, skip_zeros, sums, shared);
}
