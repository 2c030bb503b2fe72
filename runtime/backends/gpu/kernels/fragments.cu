// A warp's products of tiles in shared memory, 32 bytes deep: on tensor cores, or else with each
// lane working out the sums that those would have left it. Strides are in pieces of 16 bytes, and
// odd ones put a tile's rows in different banks.

// Where a lane's sums[m][n][i] lies in the product.
INLINE int fragment_row(int m, int i) { return 16 * m + lane() / 4 + i / 2 * 8; }
INLINE int fragment_column(int n, int i) { return 8 * n + lane() % 4 * 2 + i % 2; }

#ifdef TENSOR_CORES

INLINE void mma(int* sums, uint4 a, u32 b0, u32 b1) {
#if TENSOR_CORES >= 800
    mma_16x8x32(sums, a, b0, b1);
#else
    mma_8x8x16(sums, a.x, b0), mma_8x8x16(sums + 2, a.y, b0);
    mma_8x8x16(sums, a.z, b1), mma_8x8x16(sums + 2, a.w, b1);
#endif
}

INLINE void mma(float* sums, uint4 a, u32 b0, u32 b1) {
#if TENSOR_CORES >= 800
    mma_16x8x16(sums, a, b0, b1);
#else
    mma_16x8x8(sums, a.x, a.y, b0), mma_16x8x8(sums, a.z, a.w, b1);
#endif
}

template <bool TRANSPOSED, class Sum, int M, int N>
INLINE void multiply_fragments(Sum (&sums)[M][N][4], const uint4* a, int a_stride, const uint4* b,
                               int b_stride) {
    uint4 left[M];
#pragma unroll
    for (int m = 0; m < M; m++)
        left[m] = load_matrices<false>(a + (16 * m + lane() % 16) * a_stride + lane() / 16);
#pragma unroll
    for (int n = 0; n < N; n += 2) {
        int row = TRANSPOSED ? lane() % 16 : 8 * n + lane() % 8 + lane() / 16 * 8;
        int piece = TRANSPOSED ? n + lane() / 16 : lane() / 8 % 2;
        uint4 right = load_matrices<TRANSPOSED>(b + row * b_stride + piece);
#pragma unroll
        for (int m = 0; m < M; m++) {
            mma(sums[m][n], left[m], right.x, right.y);
            mma(sums[m][n + 1], left[m], right.z, right.w);
        }
    }
}

#endif

// sums += 16 M rows of `a` times 8 N rows of `b`, as signed bytes.
template <int M, int N>
INLINE void multiply_bytes(int (&sums)[M][N][4], const uint4* a, const uint4* b, int stride) {
#ifdef TENSOR_CORES
    multiply_fragments<false>(sums, a, stride, b, stride);
#else
#pragma unroll 1
    for (int half = 0; half < 4; half++) {
        const uint2 *left = (const uint2*)a + half, *right = (const uint2*)b + half;
#pragma unroll
        for (int j = 0; j < M * N * 4; j++) {
            int n = j / (4 * M), m = j / 4 % M, i = j % 4;
            uint2 x = left[2 * stride * fragment_row(m, i)],
                  y = right[2 * stride * fragment_column(n, i)];
            sums[m][n][i] = dot_bytes(x.y, y.y, dot_bytes(x.x, y.x, sums[m][n][i]));
        }
    }
#endif
}

// The same in float16. If TRANSPOSED, `b` is 16 rows of 8 N columns.
template <bool TRANSPOSED, int M, int N>
INLINE void multiply_halves(float (&sums)[M][N][4], const uint4* a, int a_stride, const uint4* b,
                            int b_stride) {
#ifdef TENSOR_CORES
    multiply_fragments<TRANSPOSED>(sums, a, a_stride, b, b_stride);
#else
    const u32 *left = (const u32*)a, *right = (const u32*)b;
#pragma unroll 1
    for (int pair = 0; pair < 8; pair++) {
#pragma unroll
        for (int j = 0; j < M * N * 8; j++) {
            int n = j / (8 * M), m = j / 8 % M, i = j / 2 % 4, k = j % 2,
                column = fragment_column(n, i);
            float x = half_of(left[4 * a_stride * fragment_row(m, i) + pair], k);
            float y = TRANSPOSED ? half_of(right[4 * b_stride * (2 * pair + k) + column / 2], i % 2)
                                 : half_of(right[4 * b_stride * column + pair], k);
            sums[m][n][i] += x * y;
        }
    }
#endif
}
