// Matrices. One takes the bytes that it does in a bundle, but as two arrays: the payloads of its
// blocks in column order, and their scales. A lane takes a piece: 16 bytes, or at fewer than four
// bits a block's payload, which it spreads to a nibble for each weight.

INLINE int pieces_per_block(int format) { return format == F16 ? 4 : format == Q8_0 ? 2 : 1; }
INLINE int scale_bytes(int format) { return format == F16 ? 0 : format <= Q4_0 ? 2 : 1; }
INLINE bool has_table(int format) { return format >= MXFP4; }

INLINE int payload_words(int format) {
    return format == NL2 ? 2 : format == Q3 || format == NL3 ? 3 : 4 * pieces_per_block(format);
}

INLINE u32 bytes_of(int a, int b, int c, int d) {
    return (u32)(a & 255) | (u32)(b & 255) << 8 | (u32)(c & 255) << 16 | (u32)(d & 255) << 24;
}

// The levels of a word's lowest four nibbles, as bytes. The tables are those of formats.py.
INLINE u32 four_levels(int format, u32 nibbles) {
    if (format == NL2) return choose_bytes(bytes_of(-16, -7, 0, 9), 0, nibbles & 0x3333);
    if (format == NL3)
        return choose_bytes(bytes_of(-16, -10, -6, -3), bytes_of(0, 3, 7, 12),
                            nibbles >> 1 & 0x7777);
    u32 low, high, choices = nibbles & 0x7777;
    if (format == NL4) {
        low = choose_bytes(bytes_of(-32, -26, -21, -16), bytes_of(-12, -9, -6, -3), choices);
        high = choose_bytes(bytes_of(0, 3, 6, 10), bytes_of(14, 18, 23, 29), choices);
    } else {
        low = choose_bytes(bytes_of(0, 1, 2, 3), bytes_of(4, 6, 8, 12), choices);
        high = choose_bytes(bytes_of(0, -1, -2, -3), bytes_of(-4, -6, -8, -12), choices);
    }
    return choose_bytes(low, high, 0x3210 | (nibbles >> 1 & 0x4444));
}

// The levels of a word's low nibbles, or of its `high` ones.
INLINE u32 table_levels(int format, u32 word, bool high) {
    u32 first = four_levels(format, word), second = four_levels(format, word >> 16);
    return choose_bytes(first, second, high ? 0x7531 : 0x6420);
}

INLINE uint4 table_levels(int format, uint4 p, bool high) {
    return make_uint4(table_levels(format, p.x, high), table_levels(format, p.y, high),
                      table_levels(format, p.z, high), table_levels(format, p.w, high));
}

// Moved to the top of its byte with the sign bit flipped, a nibble n is the byte 16 * (n - 8).
INLINE u32 signed_nibbles(u32 word, bool high) {
    return (word << (high ? 0 : 4) & 0xf0f0f0f0u) ^ 0x80808080u;
}

// Loading is apart from decoding, so that a kernel can work while its loads are under way.
struct Matrix {
    const u8 *payload, *scales;
    int format, blocks;

    // The same matrix, in a format that the compiler knows.
    INLINE Matrix as(int known) const { return {payload, scales, known, blocks}; }

    INLINE uint4 piece(int row, int index) const {
        long long place = (long long)row * blocks * pieces_per_block(format) + index;
        if (payload_words(format) >= 4) return load((const uint4*)payload + place);
        const u32* words = (const u32*)payload + place * payload_words(format);
        return make_uint4(words[0], words[1], format == NL2 ? 0 : words[2], 0);
    }

    INLINE u32 scale_bits(int row, int block) const {
        long long place = (long long)row * blocks + block;
        if (format == F16) return 0;
        return scale_bytes(format) == 2 ? ((const u16*)scales)[place] : scales[place];
    }

    // As signed bytes: all of a Q8_0 piece, or the first or second half of any other's block.
    INLINE uint4 levels(uint4 p, bool high) const {
        if (format == Q8_0) return p;
        if (format == NL2) p = make_uint4(p.x, p.y, p.x >> 2, p.y >> 2);
        if (payload_words(format) == 3) {
            u32 low = 0x11111111u, fourth = (p.x & low) << 1 | (p.y & low) << 2 | (p.z & low) << 3;
            p = make_uint4(p.x & ~low, p.y & ~low, p.z & ~low, fourth);
        }
        if (has_table(format)) return table_levels(format, p, high);
        return make_uint4(signed_nibbles(p.x, high), signed_nibbles(p.y, high),
                          signed_nibbles(p.z, high), signed_nibbles(p.w, high));
    }

    // What multiplies those levels.
    INLINE float scale(u32 bits) const {
        if (format == F16) return 1.0f;
        if (scale_bytes(format) == 2) return from_half((u16)bits) * (format == Q4_0 ? 0.0625f : 1);
        if (format == MXFP4) return 0.5f * __int_as_float(bits << 23);
        u32 smallest = format == Q3 ? 127 - 17 : format == NL4 ? 127 - 15 : 127 - 14;  // exponent
        return __int_as_float((bits & 0x80) << 24 | (((bits & 0x7f) << 20) + (smallest << 23)));
    }
};

// A block's 32 weights as they are stored, in at most so many pieces.
template <int PIECES>
struct Stored {
    uint4 pieces[PIECES];
    u32 scale_bits;

    INLINE void fetch(const Matrix& matrix, int row, int block) {
        int count = pieces_per_block(matrix.format);
#pragma unroll
        for (int i = 0; i < PIECES; i++)  // a lone piece comes twice, once for each half
            if (i < max(2, count)) pieces[i] = matrix.piece(row, block * count + min(i, count - 1));
        scale_bits = matrix.scale_bits(row, block);
    }

    INLINE uint4 levels(const Matrix& matrix, bool high) const {
        return matrix.levels(pieces[high], high);
    }

    // Its first or second 16.
    INLINE void expand(const Matrix& matrix, bool high, float* weights) const {
        if (matrix.format == F16) {
#pragma unroll
            for (int k = 0; k < 16; k++)
                weights[k] = half_of(word_of(pieces[2 * high + k / 8], k / 2 % 4), k % 2);
            return;
        }
        uint4 bytes = levels(matrix, high);
        float scale = matrix.scale(scale_bits);
#pragma unroll
        for (int k = 0; k < 16; k++) weights[k] = scale * byte_of(word_of(bytes, k / 4), k % 4);
    }
};

INLINE int dot_words(uint4 a, uint4 b, int sum) {
    return dot_bytes(a.w, b.w, dot_bytes(a.z, b.z, dot_bytes(a.y, b.y, dot_bytes(a.x, b.x, sum))));
}

// Calls `function<the matrix's format, TOKENS>`, so that its loops have no choices to make.
#define FOR_FORMAT(format, function, ...)                        \
    switch (format) {                                            \
        case F16: return function<F16, TOKENS>(__VA_ARGS__);     \
        case Q8_0: return function<Q8_0, TOKENS>(__VA_ARGS__);   \
        case Q4_0: return function<Q4_0, TOKENS>(__VA_ARGS__);   \
        case Q3: return function<Q3, TOKENS>(__VA_ARGS__);       \
        case MXFP4: return function<MXFP4, TOKENS>(__VA_ARGS__); \
        case NL4: return function<NL4, TOKENS>(__VA_ARGS__);     \
        case NL3: return function<NL3, TOKENS>(__VA_ARGS__);     \
        default: return function<NL2, TOKENS>(__VA_ARGS__);      \
    }

// From the bundle's layout (docs/formats.md) to the GPU's. A thread moves one block.
// With `targets`, each row goes to the one named there.
KERNEL void repack(const u8* stored, int format, int rows, int blocks, const int* targets,
                   u8* payload, u8* scales) {
    int index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= rows * blocks) return;
    int words = payload_words(format), size = scale_bytes(format);
    int block = index % blocks, place = format == F16 ? 0 : block % 8;
    int lanes = format == F16 ? 1 : min(8, blocks - block + place);
    const u8* group = stored + (index - place) * (4 * words + size);
    long long target = targets ? (long long)targets[index / blocks] * blocks + block : index;
    for (int i = 0; i < size; i++) scales[target * size + i] = group[place * size + i];
    for (int i = 0; i < words; i++) {
        const u8* word = group + lanes * size + 4 * (i * lanes + place);
        ((u32*)payload)[target * words + i] = bytes_of(word[0], word[1], word[2], word[3]);
    }
}
