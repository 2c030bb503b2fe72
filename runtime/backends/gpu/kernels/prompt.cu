// A prompt's matrix products: where a block's tile lies, what becomes of it, and the plain path.
//
// The matrix's rows `first` to `stop` are multiplied by packed inputs. If it is `transposed`, they
// are instead added up, each times a float of the inputs.
// With `visits`, each expert does that for its own tokens and neurons. The matrix and any bias then
// begin at the layer's neuron `first`, and `members` is as for `pack_routed`. Activations are
// [visit, stride], and the weighted results of the `transposed` product [visit, width].
// The grid is (any number that share the tiles of tokens, tiles of columns times experts).

constexpr int TILE = 64, TILE_COLUMNS = 128;

enum Outcome { SET, ADD, ACTIVATE, MULTIPLY };

#define PRODUCT_PARAMETERS                                                                  \
    const float* inputs, int input_stride, int tokens, const u8* payload, const u8* scales, \
        int format, int width, const float* bias, int first, int stop, int transposed,      \
        int outcome, int activation, float threshold, float* outputs, int output_stride,    \
        const int* visits, const int* members, int experts, int expert_width, const float* routing
#define PRODUCT                                                                                  \
    inputs, input_stride, tokens, payload, scales, format, width, bias, first, stop, transposed, \
        outcome, activation, threshold, outputs, output_stride, visits, members, experts,        \
        expert_width, routing

// Past its edges a tile repeats its last token, column or row, so that no load needs a branch.
struct Tile {
    Matrix matrix;
    const float* inputs;
    const int *input_of, *neurons;
    int first_neuron, transposed, tokens, depth, first_column, stop;

    INLINE int row(int index) const { return neurons ? neurons[index] - first_neuron : index; }
    INLINE const float* input(int token) const { return inputs + input_of[min(token, tokens - 1)]; }

    // The weights from `column` of the tile and `level` of its depth on: along the columns if it is
    // transposed, and else along the depth.
    template <int PIECES>
    INLINE void fetch(Stored<PIECES>& stored, int column, int level) const {
        column = min(first_column + column, stop - 1), level = min(level, depth - 1);
        stored.fetch(matrix, row(transposed ? level : column),
                     (transposed ? column : level) / BLOCK);
    }
};

using Results = float[TILE][TILE_COLUMNS + 8];  // they take the place of a tile's operands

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

// `Method` is the shared memory in which its `multiply` leaves a tile's Results.
template <class Method>
INLINE void multiply_by(PRODUCT_PARAMETERS) {
    static_assert(sizeof(Method) <= sizeof(Results) && sizeof(Results) == MULTIPLY_BYTES, "");
    __shared__ int input_of[TILE], output_of[TILE];
    __shared__ float factor_of[TILE];
#pragma unroll 1
    for (int done = blockIdx.x * TILE;; done += gridDim.x * TILE) {
        // All worked out again for each tile, since no registers are left to keep it.
        int expert = blockIdx.y % experts, own_tokens = tokens, first_row = first, stop_row = stop;
        const int *own_visits = visits, *neurons = members;
        if (visits) {
            own_visits += expert * (tokens + 1), neurons += expert * expert_width;
            if (done >= (own_tokens = *own_visits++)) return;
            int skipped = count_below(neurons, expert_width, first);
            first_row = 0, stop_row = count_below(neurons, expert_width, stop) - skipped;
            neurons += skipped;
        }
        int first_column = blockIdx.y / experts * TILE_COLUMNS + (transposed ? 0 : first_row);
        Matrix matrix = {payload, scales, format, blocks_in(width)};
        int depth = transposed ? stop_row : width, columns = transposed ? width : stop_row;
        Tile tile = {matrix, inputs, input_of, neurons, first, transposed,
                     min(TILE, own_tokens - done), depth, first_column, columns};
        if (tile.tokens <= 0 || first_column >= columns || (outcome == ADD && !depth)) return;

        if ((int)threadIdx.x < tile.tokens) {
            int visit = visits ? own_visits[done + threadIdx.x] : done + threadIdx.x;
            int token = visit % tokens;
            input_of[threadIdx.x] = (transposed ? visit : token) * input_stride;
            output_of[threadIdx.x] = visit * output_stride;
            factor_of[threadIdx.x] = visits && transposed ? routing[token * experts + expert] : 1;
        }
        __syncthreads();
        Results& results = *(Results*)dynamic_shared;
        ((Method*)dynamic_shared)->multiply(tile, results);
        __syncthreads();

        int own = threadIdx.x % TILE_COLUMNS, column = first_column + own;
        int count = column < tile.stop ? tile.tokens : 0;
        float added = bias && count ? bias[tile.row(column)] : 0.0f;
#pragma unroll 1
        for (int run = threadIdx.x / TILE_COLUMNS * 8; run < count;
             run += 8 * THREADS / TILE_COLUMNS) {
            float before[8] = {};
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (outcome == ADD || outcome == MULTIPLY)
                    before[i] = outputs[output_of[min(run + i, count - 1)] + column];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                if (run + i >= count) continue;
                float value = results[run + i][own] * factor_of[run + i] + added;
                if (outcome == ADD) value += before[i];
                if (outcome == ACTIVATE) value = activate(activation, threshold, value);
                if (outcome == MULTIPLY)
                    value = before[i] * up_factor(activation, threshold, value);
                outputs[output_of[run + i] + column] = value;
            }
        }
        __syncthreads();
    }
}

// The plain path, in float. A thread has four tokens and eight columns.
struct InFloats {
    float inputs[BLOCK][TILE + 1], weights[BLOCK][TILE_COLUMNS + 1];

    INLINE static float input(const Tile& tile, int token, int level) {
        const float* values = tile.input(token);
        if (level >= tile.depth) return 0;
        if (tile.transposed || tile.matrix.format == F16) return values[level];
        const uint4* packed = (const uint4*)values;
        int blocks = tile.matrix.blocks, block = level / BLOCK;
        signed char byte =
            ((const signed char*)(packed + level / 16 % 2 * blocks + block))[level % 16];
        return byte * steps_of(packed, blocks)[block];
    }

    INLINE void multiply(const Tile& tile, Results& results) {
        int own_token = threadIdx.x / 16, own_column = threadIdx.x % 16;
        float totals[4][8] = {};
        for (int start = 0; start < tile.depth; start += BLOCK) {
            for (int token = warp(); token < TILE; token += WARPS)
                inputs[lane()][token] = input(tile, token, start + lane());
            if (threadIdx.x < TILE_COLUMNS) {
                int k = tile.transposed ? threadIdx.x / 4 : 0;
                int column = tile.transposed ? threadIdx.x % 4 * BLOCK : threadIdx.x;
                Stored<4> stored = {};
                float expanded[BLOCK];
                tile.fetch(stored, column, start + k);
                stored.expand(tile.matrix, false, expanded),
                    stored.expand(tile.matrix, true, expanded + 16);
#pragma unroll
                for (int i = 0; i < BLOCK; i++)
                    weights[tile.transposed ? k : i][tile.transposed ? column + i : column] =
                        expanded[i];
            }
            __syncthreads();
#pragma unroll 4
            for (int k = 0; k < BLOCK && own_token < tile.tokens; k++) {
#pragma unroll
                for (int i = 0; i < 32; i++)
                    totals[i / 8][i % 8] +=
                        inputs[k][own_token + i / 8 * 16] * weights[k][own_column + i % 8 * 16];
            }
            __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < 32; i++)
            results[own_token + i / 8 * 16][own_column + i % 8 * 16] = totals[i / 8][i % 8];
    }
};

KERNEL void multiply_floats(PRODUCT_PARAMETERS) { multiply_by<InFloats>(PRODUCT); }
