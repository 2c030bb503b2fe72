// A token's input to a matrix.

// A vector as a matrix will see it: normalised or rectified, and zero past its width.
struct Input {
    const float *values, *gain, *bias;
    int width, preparation;
    float mean, factor;

    INLINE float operator[](int i) const {
        if (i >= width) return 0;
        if (preparation == PLAIN) return values[i];
        if (preparation == RECTIFIED) return rectify(values[i]);
        return (values[i] - mean) * factor * gain[i] + bias_at(bias, i);
    }

    // Rounds values 4 * quad to 4 * quad + 3 to 8 bits, and returns their block's step. The whole
    // warp calls this, on neighbouring quads.
    INLINE float round_four(int quad, float* levels) const {
        int largest = 1 << 27;
#pragma unroll
        for (int k = 0; k < 4; k++) {
            levels[k] = (*this)[4 * quad + k];
            largest = max(largest, size_bits(levels[k]));
        }
        for (int distance = 4; distance; distance /= 2)
            largest = max(largest, from_across(largest, distance));
        float step = __int_as_float(largest) / 127;
#pragma unroll
        for (int k = 0; k < 4; k++) levels[k] = rintf(levels[k] / step);
        return step;
    }
};

// Every thread of the block must call this.
INLINE Input read_input(const float* values, int width, int preparation, const float* gain,
                        const float* bias, float epsilon) {
    Input input = {values, gain, bias, width, preparation, 0.0f, 1.0f};
    float sum = 0, squares = 0;
    if (preparation == LAYER_NORM) {
        for (int i = threadIdx.x; i < width; i += THREADS) sum += values[i];
        input.mean = block_sum(sum) / width;
    }
    if (preparation >= RMS_NORM) {
        for (int i = threadIdx.x; i < width; i += THREADS)
            squares += (values[i] - input.mean) * (values[i] - input.mean);
        input.factor = 1 / sqrtf(block_sum(squares) / width + epsilon);
    }
    return input;
}

// In pieces of 16 bytes. For F16 a packed input is floats. Else it is 8-bit levels, the first half
// of each block and then the second of each, followed by a step for each block.
INLINE int packed_pieces(int format, int blocks) {
    return format == F16 ? 8 * blocks : 2 * blocks + divide_up(blocks, 4);
}

INLINE const float* steps_of(const uint4* packed, int blocks) {
    return (const float*)(packed + 2 * blocks);
}

INLINE void pack_input(const Input& input, int format, uint4* packed) {
    int blocks = blocks_in(input.width);
    if (format == F16) {
        for (int i = threadIdx.x; i < blocks * BLOCK; i += THREADS) ((float*)packed)[i] = input[i];
        return;
    }
    for (int quad = threadIdx.x; quad - lane() < 8 * blocks; quad += THREADS) {
        float levels[4], step = input.round_four(quad, levels);
        if (quad >= 8 * blocks) continue;
        u32 word = 0;
#pragma unroll
        for (int k = 0; k < 4; k++) word |= (u32)((int)levels[k] & 255) << 8 * k;
        ((u32*)(packed + quad / 4 % 2 * blocks + quad / 8))[quad % 4] = word;
        if (quad % 8 == 0) ((float*)(packed + 2 * blocks))[quad / 8] = step;
    }
}

#define INPUT_PARAMETERS                                                                        \
    const float* values, int width, int preparation, const float* gain, const float* norm_bias, \
        float epsilon

// A block for each token.
KERNEL void pack_inputs(INPUT_PARAMETERS, int stride, int format, float* packed) {
    values += blockIdx.x * stride;
    pack_input(read_input(values, width, preparation, gain, norm_bias, epsilon), format,
               (uint4*)packed + blockIdx.x * packed_pieces(format, blocks_in(width)));
}

// A block for each token. `output` may be `values`.
KERNEL void normalize(INPUT_PARAMETERS, int stride, float* output, int output_stride) {
    values += blockIdx.x * stride;
    Input input = read_input(values, width, preparation, gain, norm_bias, epsilon);
    for (int i = threadIdx.x; i < width; i += THREADS)
        output[blockIdx.x * output_stride + i] = input[i];
}
