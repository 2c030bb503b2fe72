// Attention without tensor cores: a running softmax over a share of the positions.

// The plain path. Each warp makes one part. The grid is (heads, tokens).
KERNEL void attend(ATTENTION_PARAMETERS) {
    Attention all = ATTENTION;
    int head = blockIdx.x, token = blockIdx.y, kv_head = head / all.group();
    all.store_newest(kv_head);
    __syncthreads();

    auto cached = [&](long long row, int k) {
        long long i = row * all.width + k * WARP + lane();
        if (k * WARP >= all.width) return 0.0f;
        return eight_bit ? (signed char)cache[i] * all.scales()[row] : from_half(((u16*)cache)[i]);
    };
    Head<> query = all.read<WIDEST_HEAD>(token, head), mix = {};
    float top = LOWEST, total = 0, grown = all.scale_at(token);
    for (int position = all.oldest(token) + warp(); position < all.end(token); position += WARPS) {
        long long key = all.row(kv_head, position), value = all.row(kv_heads + kv_head, position);
        float product = 0;
#pragma unroll
        for (int k = 0; k < mix.PER_LANE; k++) product += query.values[k] * cached(key, k);
        float score = all.score(warp_sum(product) * grown, token, head, position);
        float new_top = fmaxf(top, score), fade = expf(top - new_top),
              share = expf(score - new_top);
        top = new_top, total = total * fade + share;
#pragma unroll
        for (int k = 0; k < mix.PER_LANE; k++)
            mix.values[k] = mix.values[k] * fade + share * cached(value, k);
    }
    float* partial = all.partial(token, head, warp());
#pragma unroll
    for (int k = 0; k < mix.PER_LANE; k++)
        if (k * WARP < all.width) partial[k * WARP + lane()] = mix.values[k];
    if (lane() == 0) partial[all.width] = top, partial[all.width + 1] = total;
}

constexpr int MOST_SPLITS = 32;

// A team of lanes takes a position, each lane PIECES times eight of its columns, for 4 / PIECES
// queries of one KV head.
template <int PIECES>
struct Teams {
    static constexpr int QUERIES = 4 / PIECES, COLUMNS = 8 * PIECES;
    float queries[QUERIES][COLUMNS * WARP];
    float mixes[QUERIES][COLUMNS][THREADS + 4];  // 4 more, so that a column's lie in other banks
    float tops[QUERIES][THREADS / 4], totals[QUERIES][THREADS / 4];
};

template <bool EIGHT_BIT, int PIECES>
INLINE void mix_by_teams(const Attention& all, int kv_head, int first_head, int begin, int end,
                         int lanes, Teams<PIECES>& shared) {
    constexpr int QUERIES = Teams<PIECES>::QUERIES, COLUMNS = 8 * PIECES, ROWS = 2 / PIECES;
    int team = threadIdx.x / lanes, teams = THREADS / lanes, wanted = threadIdx.x % lanes * COLUMNS;
    int column = min(wanted, all.width - COLUMNS);  // spare lanes load too, so that none branches
    float query[QUERIES][COLUMNS], mix[QUERIES][COLUMNS] = {}, top[QUERIES], total[QUERIES] = {};
#pragma unroll
    for (int q = 0; q < QUERIES; q++) {
        top[q] = LOWEST;
#pragma unroll
        for (int k = 0; k < COLUMNS; k++) query[q][k] = shared.queries[q][wanted + k];
    }

#pragma unroll 1
    for (int first = begin + team; first - team < end; first += ROWS * teams) {
        long long rows[ROWS];
        Cached<EIGHT_BIT> keys[ROWS][PIECES], values[ROWS][PIECES];
#pragma unroll
        for (int r = 0; r < ROWS; r++) rows[r] = all.row(kv_head, min(first + r * teams, end - 1));
#pragma unroll
        for (int i = 0; i < ROWS * PIECES; i++) {
            int r = i / PIECES, p = i % PIECES;
            keys[r][p].fetch(all, rows[r], column + 8 * p);
            values[r][p].fetch(all, rows[r] + all.kv_heads * all.capacity, column + 8 * p);
        }
        float scores[ROWS][QUERIES] = {};
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; i++) {
            int r = i / COLUMNS, k = i % COLUMNS;
#pragma unroll
            for (int q = 0; q < QUERIES; q++) scores[r][q] += query[q][k] * keys[r][k / 8][k % 8];
        }
#pragma unroll 1
        for (int bit = 1; bit < lanes; bit *= 2) {
#pragma unroll
            for (int i = 0; i < ROWS * QUERIES; i++)
                scores[i / QUERIES][i % QUERIES] +=
                    from_across(scores[i / QUERIES][i % QUERIES], bit);
        }
#pragma unroll
        for (int q = 0; q < QUERIES; q++) {
            float new_top = top[q];
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                int head = min(first_head + q, all.heads - 1), position = first + r * teams;
                scores[r][q] = all.score(scores[r][q] * keys[r][0].scale, 0, head, position);
                if (position < end) new_top = fmaxf(new_top, scores[r][q]);
            }
            float fade = __expf(top[q] - new_top);
            top[q] = new_top, total[q] *= fade;
#pragma unroll
            for (int k = 0; k < COLUMNS; k++) mix[q][k] *= fade;
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                float share = first + r * teams < end ? __expf(scores[r][q] - new_top) : 0.0f;
                total[q] += share, scores[r][q] = share * values[r][0].scale;
            }
        }
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; i++) {
            int r = i / COLUMNS, k = i % COLUMNS;
#pragma unroll
            for (int q = 0; q < QUERIES; q++) mix[q][k] += scores[r][q] * values[r][k / 8][k % 8];
        }
    }

#pragma unroll
    for (int q = 0; q < QUERIES; q++) {
#pragma unroll
        for (int k = 0; k < COLUMNS; k++) shared.mixes[q][k][threadIdx.x] = mix[q][k];
        if (wanted == 0) shared.tops[q][team] = top[q], shared.totals[q][team] = total[q];
    }
}

template <int PIECES>
INLINE void attend_by_teams(const Attention& all) {
    constexpr int QUERIES = Teams<PIECES>::QUERIES, COLUMNS = 8 * PIECES;
    static_assert(sizeof(Teams<PIECES>) <= ATTEND_SPLIT_BYTES, "");
    Teams<PIECES>& shared = *(Teams<PIECES>*)dynamic_shared;
    int runs = divide_up(all.group(), QUERIES), kv_head = blockIdx.y / runs;
    int first_head = kv_head * all.group() + blockIdx.y % runs * QUERIES;
    int heads = min(QUERIES, (kv_head + 1) * all.group() - first_head);
    int span = max(all.span, divide_up(all.end(0) - all.oldest(0), MOST_SPLITS));
    int begin = all.oldest(0) + blockIdx.x * span, end = min(begin + span, all.end(0));
    int lanes = 4;
    while (lanes * COLUMNS < all.width) lanes *= 2;
    int teams = begin < end ? THREADS / lanes : 0;

    if (teams) {
        if (end == all.end(0)) all.store_newest(kv_head);
        if (warp() < QUERIES) {
            Head<COLUMNS * WARP> query =
                all.read<COLUMNS * WARP>(0, first_head + min(warp(), heads - 1));
#pragma unroll
            for (int k = 0; k < COLUMNS; k++)
                shared.queries[warp()][k * WARP + lane()] = query.values[k] * all.scale_at(0);
        }
        __syncthreads();
        if (all.eight_bit)
            mix_by_teams<true>(all, kv_head, first_head, begin, end, lanes, shared);
        else
            mix_by_teams<false>(all, kv_head, first_head, begin, end, lanes, shared);
        __syncthreads();
    }
    for (int i = threadIdx.x; i < heads * all.width; i += THREADS) {
        int q = i / all.width, column = i % all.width;
        float top = LOWEST, total = 0, mix = 0;
        for (int team = 0; team < teams; team++) top = fmaxf(top, shared.tops[q][team]);
        for (int team = 0; team < teams; team++) {
            float fade = __expf(shared.tops[q][team] - top);
            total += fade * shared.totals[q][team];
            mix += fade * shared.mixes[q][column % COLUMNS][team * lanes + column / COLUMNS];
        }
        float* partial = all.partial(0, first_head + q, blockIdx.x);
        partial[column] = mix;
        if (column == 0) partial[all.width] = top, partial[all.width + 1] = total;
    }
}

// One decoded token. A block makes one part, from `span` positions or more, for up to four queries
// that share its keys and values. The grid is (parts, KV heads times runs of their queries).
KERNEL void attend_split(ATTENTION_PARAMETERS) {
    if (size <= WIDEST_HEAD / 2)
        attend_by_teams<1>(ATTENTION);
    else
        attend_by_teams<2>(ATTENTION);
}
