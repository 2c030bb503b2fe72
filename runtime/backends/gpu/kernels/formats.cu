// Matrices. One takes the bytes that it does in a bundle, but as two arrays: the payloads of its
// blocks in column order, and their scales. A lane takes a piece: 16 bytes, or at fewer than four
// bits a block's payload, which it spreads to a nibble for each weight.

INLINE int pieces_per_block(int format) { return format == F16 ? 4 : format == Q8_0 ? 2 : 1; }
INLINE int scale_bytes(int format) { return format == F16 ? 0 : format <= Q4_0 ? 2 : 1; }
INLINE bool has_table(int format) { return format >= MXFP4; }

INLINE int payload_words(int format) {
    return format == NL2 ? 2 : format == Q3 || format == NL3 ? 3 : 4 * pieces_per_block(format);
}

struct Matrix {
    const u8 *payload, *scales;
    int format, blocks;

    // The same matrix, in a format that the compiler knows.
    INLINE Matrix as(int known) const { return {payload, scales, known, blocks}; }

    INLINE uint4 piece(int row, int index) const {
        long long place = (long long)row * blocks * pieces_per_block(format) + index;
        if (payload_words(format) >= 4) return ((const uint4*)payload)[place];
        const u32* words = (const u32*)payload + place * payload_words(format);
        u32 a = words[0], b = words[1];
        if (format == NL2) return make_uint4(a, b, a >> 2, b >> 2);
        u32 c = words[2], low = 0x11111111u;
        u32 fourth = (a & low) << 1 | (b & low) << 2 | (c & low) << 3;
        return make_uint4(a & ~low, b & ~low, c & ~low, fourth);
    }

    INLINE float scale(int row, int block) const {
        long long place = (long long)row * blocks + block;
        if (format == F16) return 1.0f;
        if (scale_bytes(format) == 2) return from_half(((const u16*)scales)[place]);
        u32 bits = scales[place];
        if (format == MXFP4) return 0.5f * __int_as_float(bits << 23);
        u32 smallest = format == Q3 ? 127 - 13 : format == NL4 ? 127 - 15 : 127 - 14;  // exponent
        return __int_as_float((bits & 0x80) << 24 | (((bits & 0x7f) << 20) + (smallest << 23)));
    }
};

INLINE u32 bytes_of(int a, int b, int c, int d) {
    return (u32)(a & 255) | (u32)(b & 255) << 8 | (u32)(c & 255) << 16 | (u32)(d & 255) << 24;
}

// The levels of a word's lowest four nibbles, as bytes. The tables are those of formats.py.
INLINE u32 four_levels(int format, u32 nibbles) {
    if (format == NL2) return choose_bytes(bytes_of(-16, -7, 0, 9), 0, nibbles & 0x3333);
    if (format == NL3)
        return choose_bytes(bytes_of(-16, -10, -6, -3), bytes_of(0, 3, 7, 12), nibbles >> 1 & 0x7777);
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

// Weight `index` of a word, unscaled. With nibbles, indices 0 to 3 are its low ones, and 4 to 7 its
// high.
INLINE float level(int format, u32 word, int index) {
    if (format == F16) return from_half((u16)(word >> 16 * index));
    if (format == Q8_0) return (float)(signed char)(word >> 8 * index);
    if (has_table(format))
        return (float)(signed char)(table_levels(format, word, index >= 4) >> 8 * (index % 4));
    return (float)((int)(word >> (8 * (index % 4) + 4 * (index / 4)) & 15) - 8);
}

// From the bundle's layout (docs/formats.md) to the GPU's. A thread moves one block.
KERNEL void repack(const u8* stored, int format, int rows, int blocks, u8* payload, u8* scales) {
    int index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= rows * blocks) return;
    int words = payload_words(format), size = scale_bytes(format);
    int block = index % blocks, place = format == F16 ? 0 : block % 8;
    int lanes = format == F16 ? 1 : min(8, blocks - block + place);
    const u8* group = stored + (index - place) * (4 * words + size);
    for (int i = 0; i < size; i++) scales[index * size + i] = group[place * size + i];
    for (int i = 0; i < words; i++) {
        const u8* word = group + lanes * size + 4 * (i * lanes + place);
        ((u32*)payload)[index * words + i] = bytes_of(word[0], word[1], word[2], word[3]);
    }
}
