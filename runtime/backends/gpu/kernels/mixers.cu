// Mixers, between their two projections. A thread takes its share of the state through all of a
// chunk's tokens, reading it once and writing it once. A chunk that starts at position 0 reads none.
// A sequence's state is the convolution's last inputs, [taps - 1][channel], and then for a
// recurrent mixer [head][value][key].

constexpr int WIDEST_KEY = 256, KEY_LANES = 8;  // so many lanes share the keys of one value

// A thread for each channel, with its last inputs in shared memory. A recurrent mixer's inputs are
// replaced by their SiLU. Given `outputs`, they are b, c and u, for c * convolution(b * u).
KERNEL void convolve(float* inputs, int stride, int tokens, int channels, int taps,
                     const float* weights, const float* bias, float* state, const float* start,
                     float* outputs) {
    int channel = blockIdx.x * THREADS + threadIdx.x;
    if (channel >= channels) return;
    float* recent = (float*)dynamic_shared + threadIdx.x;
    for (int tap = 0; tap < taps - 1; tap++)
        recent[tap * THREADS] = *start == 0 ? 0.0f : state[tap * channels + channel];

    for (int token = 0; token < tokens; token++) {
        float* own = inputs + token * stride + channel;
        recent[(taps - 1) * THREADS] = outputs ? own[0] * own[2 * channels] : own[0];
        float total = bias_at(bias, channel);
        for (int tap = 0; tap < taps; tap++) {
            total += weights[tap * channels + channel] * recent[tap * THREADS];
            if (tap) recent[(tap - 1) * THREADS] = recent[tap * THREADS];
        }
        if (outputs)
            outputs[token * stride + channel] = own[channels] * total;
        else
            own[0] = total * sigmoid(total);
    }
    for (int tap = 0; tap < taps - 1; tap++) state[tap * channels + channel] = recent[tap * THREADS];
}

INLINE float key_sum(float value) {
    for (int distance = KEY_LANES / 2; distance; distance /= 2)
        value += from_across(value, distance);
    return value;
}

INLINE float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))); }

// The recurrence: Mamba-2's if there are `skips`, else Gated DeltaNet's. No value's state depends
// on another's, so it stays in the registers of KEY_LANES lanes, and no barrier is needed.
// The grid is (runs of values, heads).
KERNEL void scan(const float* inputs, int stride, int tokens, int groups, int key_size,
                 int value_size, const float* step_bias, const float* rates, const float* skips,
                 float* state, const float* start, float* outputs) {
    constexpr int PER_LANE = WIDEST_KEY / KEY_LANES;
    int heads = gridDim.y, head = blockIdx.y, inner = heads * value_size;
    int value = (blockIdx.x * THREADS + threadIdx.x) / KEY_LANES, first = threadIdx.x % KEY_LANES;
    bool inside = value < value_size;  // lanes past the last value still take part in shuffles
    int place = head * value_size + (inside ? value : 0);
    int count = (key_size - first + KEY_LANES - 1) / KEY_LANES;  // of this lane's keys
    state += place * key_size + first;
    float held[PER_LANE] = {};
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        if (i < count && inside && *start != 0) held[i] = state[i * KEY_LANES];

    for (int token = 0; token < tokens; token++, inputs += stride) {
        const float* queries = inputs + head / (heads / groups) * key_size + first;
        const float *keys = queries + groups * key_size, *values = inputs + 2 * groups * key_size;
        const float* steps = values + 2 * inner;
        float step = softplus(steps[head] + step_bias[head]), decay = expf(-rates[head] * step);
        float written = step * values[place], scale = 1, result = 0;
        if (!skips) {
            float query_squares = 0, key_squares = 0, recalled = 0;
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) {
                if (i >= count) continue;
                float query = queries[i * KEY_LANES], key = keys[i * KEY_LANES];
                query_squares += query * query, key_squares += key * key, recalled += key * held[i];
            }
            float to_unit = 1 / sqrtf(key_sum(key_squares) + 1e-6f);
            float lacking = values[place] - key_sum(recalled) * decay * to_unit;
            written = sigmoid(steps[heads + head]) * lacking * to_unit;
            scale = 1 / sqrtf((key_sum(query_squares) + 1e-6f) * key_size);
        }
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            if (i >= count) continue;
            held[i] = held[i] * decay + keys[i * KEY_LANES] * written;
            result += queries[i * KEY_LANES] * held[i];
        }
        result = key_sum(result) * scale + bias_at(skips, head) * values[place];
        if (inside && first == 0) outputs[token * stride + place] = result;
    }
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        if (i < count && inside) state[i * KEY_LANES] = held[i];
}

// In place: an RMS norm, with the gates' SiLUs before or after it. The grid is (runs, tokens).
KERNEL void gate_outputs(float* outputs, int stride, int run, const float* gates, int gates_last,
                         const float* gain, float epsilon) {
    int offset = blockIdx.y * stride + blockIdx.x * run;
    outputs += offset, gates += offset, gain += blockIdx.x * run;
    float squares = 0;
    for (int i = threadIdx.x; i < run; i += THREADS) {
        float gated = outputs[i] * gates[i] * sigmoid(gates[i]);
        squares += gates_last ? outputs[i] * outputs[i] : gated * gated;
        outputs[i] = gated;
    }
    float factor = 1 / sqrtf(block_sum(squares) / run + epsilon);
    for (int i = threadIdx.x; i < run; i += THREADS) outputs[i] *= factor * gain[i];
}
