// Many tokens: tiled matrix products in float, on weights that are expanded as a tile is loaded.

constexpr int TILE = 64;  // tokens and columns of a block; a thread has four by four of them

enum Outcome { SET, ADD, ACTIVATE, MULTIPLY };

// Normalises a token for each block, and rounds it as one-token kernels do for this format.
// `output` may be `values`.
KERNEL void prepare(const float* values, int width, int preparation, const float* gain,
                    const float* norm_bias, float epsilon, int stride, int format, float* output,
                    int output_stride) {
    Input input =
        read_input(values + blockIdx.x * stride, width, preparation, gain, norm_bias, epsilon);
    output += blockIdx.x * output_stride;
    if (format == F16) {
        for (int i = threadIdx.x; i < width; i += THREADS) output[i] = input[i];
        return;
    }
    for (int quad = threadIdx.x; 4 * (quad - lane()) < width; quad += THREADS) {
        float levels[4], step = input.round_four(quad, levels);
#pragma unroll
        for (int k = 0; k < 4; k++)
            if (4 * quad + k < width) output[4 * quad + k] = levels[k] * step;
    }
}

// Weights 8 * eighth to 8 * eighth + 7 of a row.
INLINE void load_eight(const Matrix& matrix, int row, int eighth, float* weights) {
    int format = matrix.format;
    uint4 piece = matrix.piece(row, eighth * pieces_per_block(format) / 4);
    float scale = matrix.scale(row, eighth / 4);
    u32 words[] = {piece.x, piece.y, piece.z, piece.w};
    u32 pair[] = {eighth % 2 ? piece.z : piece.x, eighth % 2 ? piece.w : piece.y};
    bool high = eighth / 2 % 2;
    if (has_table(format))
        for (int i = 0; i < 2; i++) pair[i] = table_levels(format, pair[i], high);
#pragma unroll
    for (int k = 0; k < 8; k++) {
        if (format == F16)
            weights[k] = level(F16, words[k / 2], k % 2);
        else if (format == Q8_0 || has_table(format))
            weights[k] = scale * level(Q8_0, pair[k / 4], k % 4);
        else
            weights[k] = scale * level(Q4_0, pair[k / 4] >> 4 * high, k % 4);
    }
}

// Where a tile finds the matrix's rows, and each of its tokens' inputs and outputs.
struct InOrder {
    int first_token, input_stride, output_stride;

    INLINE int row(int index) const { return index; }
    INLINE int input(int token) const { return (first_token + token) * input_stride; }
    INLINE int output(int token) const { return (first_token + token) * output_stride; }
    INLINE float factor(int) const { return 1.0f; }
};

// A block's tile: up to TILE of `tokens`, and as many columns from `first_column` to `stop`.
template <class Places>
INLINE void multiply_tile(const Places& places, const float* inputs, int tokens, int depth,
                          const Matrix& matrix, const float* bias, int first_column, int stop,
                          int transposed, int outcome, int activation, float activation_threshold,
                          float* outputs) {
    __shared__ float input_tile[BLOCK][TILE + 1], weight_tile[BLOCK][TILE + 1];
    int own_token = threadIdx.x / 16, own_column = threadIdx.x % 16;
    float totals[4][4] = {};

    for (int start = 0; start < depth; start += BLOCK) {
        for (int token = warp(); token < TILE; token += WARPS) {
            bool inside = token < tokens && start + lane() < depth;
            input_tile[lane()][token] = inside ? inputs[places.input(token) + start + lane()] : 0;
        }
        int k = transposed ? threadIdx.x / 8 : threadIdx.x % 4 * 8;
        int column = transposed ? threadIdx.x % 8 * 8 : threadIdx.x / 4;
        float weights[8] = {};
        if (first_column + column < stop && start + k < depth) {
            if (transposed)
                load_eight(matrix, places.row(start + k), (first_column + column) / 8, weights);
            else
                load_eight(matrix, places.row(first_column + column), (start + k) / 8, weights);
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            weight_tile[transposed ? k : k + i][transposed ? column + i : column] = weights[i];
        __syncthreads();

#pragma unroll 4
        for (int k = 0; k < BLOCK; k++) {
#pragma unroll
            for (int i = 0; i < 16; i++)
                totals[i / 4][i % 4] +=
                    input_tile[k][own_token + i / 4 * 16] * weight_tile[k][own_column + i % 4 * 16];
        }
        __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < 16; i++) {
        int token = own_token + i / 4 * 16, column = first_column + own_column + i % 4 * 16;
        if (token >= tokens || column >= stop) continue;
        float value = totals[i / 4][i % 4] * places.factor(token);
        if (bias) value += bias[places.row(column)];
        float& output = outputs[places.output(token) + column];
        if (outcome == SET)
            output = value;
        else if (outcome == ADD)
            output += value;
        else if (outcome == ACTIVATE)
            output = activate(activation, activation_threshold, value);
        else
            output *= up_factor(activation, activation_threshold, value);
    }
}

// outputs[tokens, first:stop] from inputs[tokens, depth] and the matrix's rows first to stop, or
// if `transposed` its first `depth` rows. The grid is (tiles of columns, tiles of tokens).
KERNEL void multiply(const float* inputs, int input_stride, int tokens, int depth,
                     const u8* payload, const u8* scales, int format, const float* bias, int first,
                     int stop, int transposed, int outcome, int activation,
                     float activation_threshold, float* outputs, int output_stride) {
    int first_token = blockIdx.y * TILE;
    multiply_tile(InOrder{first_token, input_stride, output_stride}, inputs, tokens - first_token,
                  depth, {payload, scales, format, blocks_in(transposed ? stop : depth)}, bias,
                  first + blockIdx.x * TILE, stop, transposed, outcome, activation,
                  activation_threshold, outputs);
}
