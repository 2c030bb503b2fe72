// Decoding's down projection: sums[portion, token] is a share of the sum of each row times
// factors[token, row]. A lane takes 16 columns, or 8 of F16. A row that only other tokens want adds
// zero, so a batch changes no sum. The grid is (runs of columns, runs of tokens times portions).

#define DOWN_PARAMETERS                                                                           \
    const u8* payload, const u8* scales, int format, int width, const float* factors, int stride, \
        int count, int skip_zeros, int tokens, int portions, float* sums
#define DOWN \
    payload, scales, format, width, factors, stride, count, skip_zeros, tokens, portions, sums

using Columns = float[WARPS][16][WARP + 1];

template <int FORMAT, int TOKENS>
INLINE void add_rows_as(Columns& shared, DOWN_PARAMETERS) {
    constexpr int WEIGHTS = FORMAT == F16 ? 8 : 16, ROWS = TOKENS == 1 ? 6 : 2;
    Matrix matrix = {payload, scales, FORMAT, blocks_in(width)};
    int portion = blockIdx.y % portions, first_token = blockIdx.y / portions * TOKENS;
    int share =
        min((int)blockIdx.x * WARP + lane(), (width - 1) / WEIGHTS);  // spare lanes load too
    int piece = FORMAT <= Q8_0 ? share : share / 2, apart = portions * WARPS;
    float totals[TOKENS][WEIGHTS] = {};

    // Rows are dealt out in turn, so that each warp gets its share of the hot ones. The lanes
    // look at 32 rows' factors at once, and the warp then visits only the rows that count.
    for (int first = portion * WARPS + warp(); first < count; first += WARP * apart) {
        int own = first + lane() * apart;
        float own_factors[TOKENS] = {};
        bool counts = own < count && !skip_zeros;
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            if (own < count && first_token + token < tokens)
                own_factors[token] = factors[(first_token + token) * stride + own];
            counts |= own_factors[token] != 0;
        }
        for (u32 wanted = votes(counts); wanted;) {
            uint4 loaded[ROWS];
            u32 scale_bits[ROWS], unread = wanted;
            int source = 0;
#pragma unroll
            for (int i = 0; i < ROWS; i++, unread &= unread - 1) {
                if (unread)
                    source = __ffs(unread) - 1;  // else the last again, which saves a branch
                loaded[i] = matrix.piece(first + source * apart, piece);
                scale_bits[i] = matrix.scale_bits(first + source * apart, share * WEIGHTS / BLOCK);
            }
#pragma unroll
            for (int i = 0; i < ROWS; i++, wanted &= wanted - 1) {
                float scaled[TOKENS], scale = wanted ? matrix.scale(scale_bits[i]) : 0.0f;
                if (wanted) source = __ffs(wanted) - 1;
#pragma unroll
                for (int token = 0; token < TOKENS; token++)
                    scaled[token] = from_lane(own_factors[token], source) * scale;
                uint4 levels = matrix.levels(loaded[i], share % 2);
#pragma unroll
                for (int k = 0; k < WEIGHTS; k++) {
                    float level = FORMAT == F16 ? half_of(word_of(loaded[i], k / 2), k % 2)
                                                : byte_of(word_of(levels, k / 4), k % 4);
#pragma unroll
                    for (int token = 0; token < TOKENS; token++)
                        totals[token][k] = fmaf(scaled[token], level, totals[token][k]);
                }
            }
        }
    }

#pragma unroll
    for (int token = 0; token < TOKENS; token++) {
        if (first_token + token >= tokens) continue;
#pragma unroll
        for (int k = 0; k < WEIGHTS; k++) shared[warp()][k][lane()] = totals[token][k];
        __syncthreads();
#pragma unroll 1
        for (int i = threadIdx.x; i < WARP * WEIGHTS; i += THREADS) {
            int column = blockIdx.x * WARP * WEIGHTS + i;
            float total = 0;
            for (int w = 0; w < WARPS; w++) total += shared[w][i % WEIGHTS][i / WEIGHTS];
            if (column < width)
                sums[(portion * tokens + first_token + token) * width + column] = total;
        }
        __syncthreads();
    }
}

template <int TOKENS>
INLINE void add_rows_for(DOWN_PARAMETERS) {
    __shared__ Columns shared;
    FOR_FORMAT(format, add_rows_as, shared, DOWN)
}

KERNEL void add_rows(DOWN_PARAMETERS) { add_rows_for<1>(DOWN); }

KERNEL void add_rows_batch(DOWN_PARAMETERS) { add_rows_for<TOGETHER>(DOWN); }
