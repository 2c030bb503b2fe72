// A prompt's attention, as products of float16 tiles. A row is one query of one token, and all of a
// block's rows share a KV head. A warp takes 16 rows, half a tile's positions and 128 columns.
// Tiles and spans start at fixed positions, so how a prompt is cut changes no result.

template <int WIDEST>
struct AttentionTiles {
    static constexpr int SIDE = 8192 / WIDEST, STRIDE = WIDEST / 8 + 1,
                         SHARES_STRIDE = SIDE / 16 + 1;
    uint4 queries[SIDE][STRIDE], cached[SIDE][STRIDE], shares[WARPS][16][SHARES_STRIDE];
    int token_of[SIDE], head_of[SIDE], first_part;  // no registers are left for these
    float scale_of[SIDE];

    // Positions outside `oldest` to `end` may never have been written, so the nearest stands in.
    template <bool EIGHT_BIT>
    INLINE void load_as(const Attention& all, int index, int first, int oldest, int end) {
        constexpr int COUNT = SIDE * WIDEST / 8 / THREADS, APART = SIDE / COUNT;
        int piece = threadIdx.x % (WIDEST / 8), row = threadIdx.x / (WIDEST / 8);
        if (8 * piece >= all.width) return;
        Cached<EIGHT_BIT> loaded[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int position = min(max(first + row + i * APART, oldest), end - 1);
            loaded[i].fetch(all, all.row(index, position), 8 * piece);
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float values[8];
#pragma unroll
            for (int k = 0; k < 8; k++) values[k] = within_half(loaded[i][k] * loaded[i].scale);
            cached[row + i * APART][piece] = EIGHT_BIT ? to_halves(values) : ::load(&loaded[i].piece);
        }
    }

    INLINE void load(const Attention& all, int index, int first, int oldest, int end) {
        __syncthreads();
        if (all.eight_bit)
            load_as<true>(all, index, first, oldest, end);
        else
            load_as<false>(all, index, first, oldest, end);
        __syncthreads();
    }
};

template <int WIDEST>
INLINE void attend_by_tiles(const Attention& all) {
    using Tiles = AttentionTiles<WIDEST>;
    constexpr int SIDE = Tiles::SIDE, STRIDE = Tiles::STRIDE, GROUPS = SIDE / 16,
                  EIGHTS = SIDE / 16;
    static_assert(sizeof(Tiles) <= ATTEND_TILES_BYTES, "");
    Tiles& tiles = *(Tiles*)dynamic_shared;
    int kv_head = blockIdx.y % all.kv_heads, span = blockIdx.y / all.kv_heads, group = all.group();
    int first_row = blockIdx.x * SIDE, last_row = min(first_row + SIDE, all.tokens * group) - 1;
    int oldest = max(all.oldest(first_row / group), span * all.span);
    int end = min(all.end(last_row / group), (span + 1) * all.span);
    int own_row = warp() % GROUPS * 16, half = warp() / GROUPS % 2;
    int own_column = warp() / (2 * GROUPS) * 128;
    bool has_rows = first_row + own_row <= last_row;

#pragma unroll 1
    for (int row = warp(); row < SIDE && first_row + row / 16 * 16 <= last_row; row += WARPS) {
        int index = min(first_row + row, last_row);
        int token = index / group, head = kv_head * group + index % group;
        tiles.token_of[row] = token, tiles.head_of[row] = head,
        tiles.scale_of[row] = all.scale_at(token);
        Head<WIDEST> query = all.read<WIDEST>(token, head);
#pragma unroll
        for (int k = 0; k < query.PER_LANE; k++)
            ((u16*)tiles.queries[row])[k * WARP + lane()] = to_half(within_half(query.values[k]));
    }
    if (threadIdx.x == 0) tiles.first_part = 2 * span;
    __syncthreads();

    float mixes[4][1][4][4] = {}, top[2] = {LOWEST, LOWEST}, total[2] = {};
#pragma unroll 1
    for (int first = oldest / SIDE * SIDE; first < end && oldest < end; first += SIDE) {
        tiles.load(all, kv_head, first, oldest, end);
        float scores[1][EIGHTS][4] = {};
#pragma unroll 1
        for (int piece = 0; has_rows && piece < all.width / 8; piece += 2)
            multiply_halves<false>(scores, &tiles.queries[own_row][piece], STRIDE,
                                   &tiles.cached[half * SIDE / 2][piece], STRIDE);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            if (!has_rows) continue;
            int row = own_row + fragment_row(0, 2 * r);
            int token = tiles.token_of[row], head = tiles.head_of[row];
            int own_oldest = all.oldest(token), own_end = min(all.end(token), end);
            float new_top = top[r], scale = tiles.scale_of[row];
#pragma unroll
            for (int i = 0; i < 2 * EIGHTS; i++) {
                int position = first + half * SIDE / 2 + fragment_column(i / 2, i % 2);
                float& score = scores[0][i / 2][2 * r + i % 2];
                score = all.score(score * scale, token, head, position);
                if (position < own_oldest || position >= own_end) score = LOWEST;
                new_top = fmaxf(new_top, score);
            }
            for (int bit = 1; bit < 4; bit *= 2)
                new_top = fmaxf(new_top, from_across(new_top, bit));
            float fade = __expf(top[r] - new_top);
            top[r] = new_top, total[r] *= fade;
#pragma unroll
            for (int i = 0; i < 32; i++) mixes[i / 8][0][i / 2 % 4][2 * r + i % 2] *= fade;
#pragma unroll
            for (int n = 0; n < EIGHTS; n++) {
                float* pair = scores[0][n] + 2 * r;
#pragma unroll
                for (int i = 0; i < 2; i++)
                    pair[i] = pair[i] == LOWEST ? 0 : __expf(pair[i] - new_top);
                total[r] += pair[0] + pair[1];
                u32* shares = (u32*)tiles.shares[warp()][fragment_row(0, 2 * r)];
                shares[fragment_column(n, 0) / 2] = to_halves(pair[0], pair[1]);
            }
        }

        tiles.load(all, all.kv_heads + kv_head, first, oldest, end);
#pragma unroll 1
        for (int done = 0; has_rows && done < SIDE / 2; done += 16) {
#pragma unroll
            for (int block = 0; block < 4; block++) {
                if (own_column + block * BLOCK >= all.width) continue;
                const uint4* values = tiles.cached[half * SIDE / 2 + done];
                multiply_halves<true>(mixes[block], &tiles.shares[warp()][0][done / 8],
                                      Tiles::SHARES_STRIDE, values + own_column / 8 + 4 * block,
                                      STRIDE);
            }
        }
    }

#pragma unroll
    for (int r = 0; r < 2; r++) {
        for (int bit = 1; bit < 4; bit *= 2) total[r] += from_across(total[r], bit);
        int row = own_row + fragment_row(0, 2 * r);
        if (first_row + row > last_row) continue;
        float* partial = all.partial(tiles.token_of[row], tiles.head_of[row], tiles.first_part + half);
#pragma unroll
        for (int i = 0; i < 32; i++) {
            int column = own_column + fragment_column(i / 2, i % 2);
            if (column < all.width) partial[column] = mixes[i / 8][0][i / 2 % 4][2 * r + i % 2];
        }
        if (own_column == 0 && lane() % 4 == 0)
            partial[all.width] = top[r], partial[all.width + 1] = total[r];
    }
}

// For heads up to 256 wide. A block makes two parts, from one span of positions.
// The grid is (tiles of a KV head's rows, spans times KV heads).
KERNEL void attend_tiles(ATTENTION_PARAMETERS) {
    if (size <= 128)
        attend_by_tiles<128>(ATTENTION);
    else
        attend_by_tiles<256>(ATTENTION);
}
