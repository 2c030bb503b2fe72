// A prompt's fast products. A warp has 32 tokens and 32 columns of the tile. Each thread fetches
// its share of the next 128 bytes of depth into registers while the last are multiplied.

constexpr int DEPTH_STRIDE = 9;  // pieces: eight and a spare

INLINE int warp_token() { return warp() % 2 * 32; }
INLINE int warp_column() { return warp() / 2 * 32; }

INLINE bool warp_has_work(const Tile& tile) {
    return warp_token() < tile.tokens && tile.first_column + warp_column() < tile.stop;
}

INLINE void put_results(const float (&totals)[2][4][4], const float* factors, Results& results) {
#pragma unroll
    for (int j = 0; j < 32; j++) {
        int m = j / 16, n = j / 4 % 4, i = j % 4;
        results[warp_token() + fragment_row(m, i)][warp_column() + fragment_column(n, i)] =
            totals[m][n][i] * factors[2 * m + i / 2];
    }
}

// Quantised rows times 8-bit inputs: exact within a block, and scaled in float.
struct InBytes {
    uint4 inputs[TILE][DEPTH_STRIDE], weights[TILE_COLUMNS][DEPTH_STRIDE];
    float steps[4][TILE + 8], scales[4][TILE_COLUMNS + 8];

    // For 16 of the warp's columns: all 32 at once would take too many registers.
    INLINE void add_block(int block, int half, float (&totals)[2][4][4]) const {
        // Sums that start from this float's bits end as the bits of it plus them: no conversion.
        constexpr float OFFSET = 12582912.0f;
        int sums[2][2][4], token = warp_token(), column = warp_column() + 16 * half;
#pragma unroll
        for (int j = 0; j < 16; j++) sums[j / 8][j / 4 % 2][j % 4] = __float_as_int(OFFSET);
        multiply_bytes(sums, &inputs[token][2 * block], &weights[column][2 * block], DEPTH_STRIDE);
#pragma unroll
        for (int j = 0; j < 16; j++) {
            int n = j / 8, m = j / 4 % 2, i = j % 4;
            float scale = scales[block][column + fragment_column(n, i)];
            float scaled = fmaf(__int_as_float(sums[m][n][i]), scale, -OFFSET * scale);
            float& total = totals[m][2 * half + n][i];
            total = fmaf(scaled, steps[block][token + fragment_row(m, i)], total);
        }
    }

    INLINE void multiply(const Tile& tile, Results& results) {
        int row = threadIdx.x / 4, quarter = threadIdx.x % 4, blocks = tile.matrix.blocks;
        Stored<2> upper, lower;
        uint4 low, high;
        float step, totals[2][4][4] = {};
        auto fetch = [&](int start) {
            int block = min(start + quarter, blocks - 1);
            const uint4* packed = (const uint4*)tile.input(row);
            tile.fetch(upper, row, block * BLOCK), tile.fetch(lower, row + TILE, block * BLOCK);
            low = load(packed + block), high = load(packed + blocks + block);
            step = steps_of(packed, blocks)[block];
        };
        auto put = [&](const Stored<2>& stored, int column) {
            weights[column][2 * quarter] = stored.levels(tile.matrix, false);
            weights[column][2 * quarter + 1] = stored.levels(tile.matrix, true);
            scales[quarter][column] = tile.matrix.scale(stored.scale_bits);
        };
        fetch(0);
#pragma unroll 1
        for (int start = 0; start < blocks; start += 4) {
            inputs[row][2 * quarter] = low, inputs[row][2 * quarter + 1] = high;
            steps[quarter][row] = step;
            put(upper, row), put(lower, row + TILE);
            __syncthreads();
            fetch(start + 4);
            int count = warp_has_work(tile) ? min(4, blocks - start) : 0;
#pragma unroll
            for (int half = 0; half < 2; half++) {
#pragma unroll 1
                for (int block = 0; block < count; block++) add_block(block, half, totals);
            }
            __syncthreads();
        }
        float ones[] = {1, 1, 1, 1};
        put_results(totals, ones, results);
    }
};

// In float16, for F16 rows and for down, whose scales change along the depth. A token's inputs are
// multiplied by a power of two that keeps the largest so far under 2 ^ 15, so none overflows.
template <bool TRANSPOSED>
struct InHalves {
    static constexpr int DEPTH = 64, STRIDE = TRANSPOSED ? TILE_COLUMNS / 8 + 1 : DEPTH_STRIDE;
    uint4 inputs[TILE][DEPTH_STRIDE], weights[TRANSPOSED ? DEPTH : TILE_COLUMNS][STRIDE];
    float changes[TILE];  // of that multiplier

    INLINE void put_inputs(const uint4* loaded, int count, float& multiplier) {
        float values[16];
        int largest = 27 << 23, token = threadIdx.x / 4;
#pragma unroll
        for (int k = 0; k < 16; k++) {
            values[k] = k < count ? float_of(loaded[k / 4], k % 4) : 0.0f;
            largest = max(largest, size_bits(values[k]));
        }
        for (int bit = 1; bit < 4; bit *= 2) largest = max(largest, from_across(largest, bit));
        float smaller = fminf(multiplier, __int_as_float((268 - (largest >> 23)) << 23));
        if (threadIdx.x % 4 == 0) changes[token] = smaller / multiplier;
        multiplier = smaller;
#pragma unroll
        for (int k = 0; k < 16; k++) values[k] *= multiplier;
        inputs[token][threadIdx.x % 4 * 2] = to_halves(values);
        inputs[token][threadIdx.x % 4 * 2 + 1] = to_halves(values + 8);
    }

    INLINE static void put_weights(const Matrix& matrix, const Stored<4>& stored, uint4* target) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (!TRANSPOSED || matrix.format == F16) {
                target[2 * half] = stored.pieces[2 * half],
                           target[2 * half + 1] = stored.pieces[2 * half + 1];
                continue;
            }
            float values[16];
            stored.expand(matrix, half, values);
            target[2 * half] = to_halves(values), target[2 * half + 1] = to_halves(values + 8);
        }
    }

    INLINE void read_changes(float* own) const {
#pragma unroll
        for (int i = 0; i < 4; i++) own[i] = changes[warp_token() + fragment_row(i / 2, i % 2 * 2)];
    }

    INLINE void multiply(Tile tile, Results& results) {
        if (!TRANSPOSED) tile.matrix.format = F16;
        int row = threadIdx.x / (TRANSPOSED ? 4 : 2), block = threadIdx.x % (TRANSPOSED ? 4 : 2);
        int own_level = threadIdx.x % 4 * 16;
        const uint4* input = (const uint4*)tile.input(threadIdx.x / 4);
        Stored<4> stored = {};
        uint4 loaded[4] = {};
        float multiplier = __int_as_float(241 << 23), own[4], totals[2][4][4] = {};
        auto fetch = [&](int start) {
            tile.fetch(stored, TRANSPOSED ? block * BLOCK : row,
                       start + (TRANSPOSED ? row : block * BLOCK));
#pragma unroll
            for (int i = 0; i < 4; i++)
                loaded[i] = input[min(start + own_level, tile.depth - 1) / 16 * 4 + i];
        };
        if (tile.depth) fetch(0);
#pragma unroll 1
        for (int start = 0; start < tile.depth; start += DEPTH) {
            put_inputs(loaded, tile.depth - start - own_level, multiplier);
            put_weights(tile.matrix, stored, &weights[row][4 * block]);
            __syncthreads();
            fetch(start + DEPTH);
            read_changes(own);
#pragma unroll
            for (int j = 0; j < 32; j++)
                totals[j / 16][j / 4 % 4][j % 4] *= own[j / 16 * 2 + j / 2 % 2];
#pragma unroll 2
            for (int k = 0; k < min(DEPTH, tile.depth - start) && warp_has_work(tile); k += 16) {
                const uint4* right =
                    TRANSPOSED ? &weights[k][warp_column() / 8] : &weights[warp_column()][k / 8];
                multiply_halves<TRANSPOSED>(totals, &inputs[warp_token()][k / 8], DEPTH_STRIDE,
                                            right, STRIDE);
            }
            __syncthreads();
        }
        if (threadIdx.x % 4 == 0) changes[threadIdx.x / 4] = 1 / multiplier;
        __syncthreads();
        read_changes(own);
        __syncthreads();
        put_results(totals, own, results);
    }
};

KERNEL void multiply_quantized(PRODUCT_PARAMETERS) {
    transposed = false;  // which spares the compiler the other case
    multiply_by<InBytes>(PRODUCT);
}

KERNEL void multiply_f16(PRODUCT_PARAMETERS) {
    transposed = false;
    multiply_by<InHalves<false>>(PRODUCT);
}

KERNEL void multiply_down(PRODUCT_PARAMETERS) {
    transposed = true;
    multiply_by<InHalves<true>>(PRODUCT);
}
