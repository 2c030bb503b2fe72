// Twins of what the kernels use of HIP and of AMD's builtins. Lanes are counted across the wave.

inline unsigned __lane_id() { return threadIdx.x % WAVE; }

template <class T>
T from_wave(T value, int lane) {
    return same_bits<T>(fibers::exchange({same_bits<unsigned>(value)})[lane].words[0]);
}

template <class T>
T __shfl(T value, int lane, int width) {
    return from_wave(value, __lane_id() / width * width + lane % width);
}

template <class T>
T __shfl_xor(T value, int bit, int width) {
    return from_wave(value, bit < width ? __lane_id() ^ bit : __lane_id());
}

inline uint64_t __ballot(bool vote) {
    auto lanes = fibers::exchange({vote});
    uint64_t votes = 0;
    for (int lane = 0; lane < WAVE; lane++) votes |= (uint64_t)(lanes[lane].words[0] != 0) << lane;
    return votes;
}

// v_perm_b32: a byte of `choices` for each of the result's, counting from the second operand's.
inline unsigned __builtin_amdgcn_perm(unsigned first, unsigned second, unsigned choices) {
    uint64_t bytes = (uint64_t)first << 32 | second;
    unsigned chosen = 0;
    for (int i = 0; i < 4; i++, choices >>= 8)
        chosen |= ((choices & 255) < 8 ? bytes >> 8 * (choices & 7) & 255 : 255) << 8 * i;
    return chosen;
}

inline int __builtin_amdgcn_sdot4(int a, int b, int sum, bool) {
    for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
}
