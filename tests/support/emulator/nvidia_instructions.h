// Twins of the NVIDIA instructions that the kernels use, after the PTX ISA's description of each.

inline float from_half(unsigned short bits) {
    static const float* all = [] {
        static float values[1 << 16];
        for (int i = 0; i < 1 << 16; i++) values[i] = same_bits<_Float16>((unsigned short)i);
        return values;
    }();
    return all[bits];
}

inline unsigned short to_half(float value) { return same_bits<unsigned short>((_Float16)value); }

inline int dot_bytes(unsigned a, unsigned b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    unsigned chosen = 0;
    for (int i = 0; i < 4; i++) chosen |= (bytes >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i;
    return chosen;
}

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
    return same_bits<T>(fibers::exchange({same_bits<unsigned>(value)})[lane].words[0]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bit) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ bit);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    auto lanes = fibers::exchange({vote});
    unsigned votes = 0;
    for (int lane = 0; lane < 32; lane++) votes |= lanes[lane].words[0] << lane;
    return votes;
}

// ldmatrix. Lanes 8 m to 8 m + 7 name the rows of matrix m, each eight 16-bit elements.
template <bool TRANSPOSED>
uint4 load_matrices(const uint4* row) {
    auto lanes = fibers::exchange({(unsigned)(row - dynamic_shared)});
    int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    unsigned words[4] = {};
    for (int m = 0; m < 4; m++)
        for (int i = 0; i < 2; i++) {
            int along = 2 * member + i;
            const uint4* named =
                dynamic_shared + lanes[8 * m + (TRANSPOSED ? along : group)].words[0];
            words[m] |= (unsigned)((const uint16_t*)named)[TRANSPOSED ? group : along] << 16 * i;
        }
    return {words[0], words[1], words[2], words[3]};
}

// mma, with 8 or 16 rows and one or two runs of depth. The four lanes of group g hold row g of each
// eight rows of A, and column g of B: a word of each run for each lane. A's words go down the rows
// first. B's are the offer's last two.
template <int EIGHTS, int RUNS, class Sum, class Dot>
void multiply_add(Sum* sums, fibers::Offer own, Dot dot) {
    auto lanes = fibers::exchange(own);
    for (int i = 0; i < 2 * EIGHTS; i++) {
        auto row = lanes + threadIdx.x % 32 / 4 * 4,
             column = lanes + 4 * (threadIdx.x % 4 * 2 + i % 2);
        for (int run = 0; run < RUNS; run++)
            for (int member = 0; member < 4; member++)
                sums[i] = dot(row[member].words[run * EIGHTS + i / 2],
                              column[member].words[4 + run], sums[i]);
    }
}

inline float dot_halves(unsigned a, unsigned b, float sum) {
    return sum + from_half(a) * from_half(b) + from_half(a >> 16) * from_half(b >> 16);
}

inline void mma_16x8x32(int* c, uint4 a, unsigned b0, unsigned b1) {
    multiply_add<2, 2>(c, {a.x, a.y, a.z, a.w, b0, b1},
                       [](auto... all) { return dot_bytes(all...); });
}

inline void mma_16x8x16(float* c, uint4 a, unsigned b0, unsigned b1) {
    multiply_add<2, 2>(c, {a.x, a.y, a.z, a.w, b0, b1},
                       [](auto... all) { return dot_halves(all...); });
}

inline void mma_8x8x16(int* c, unsigned a, unsigned b) {
    multiply_add<1, 1>(c, {a, 0, 0, 0, b}, dot_bytes);
}

inline void mma_16x8x8(float* c, unsigned a0, unsigned a1, unsigned b) {
    multiply_add<2, 1>(c, {a0, a1, 0, 0, b}, dot_halves);
}
