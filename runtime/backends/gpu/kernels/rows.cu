// Operations on the first `width` floats of each token's row. The grid is (runs of those, tokens).

// target = kept * target + factor * source, if there is a source.
KERNEL void add_scaled(float* target, int stride, int width, float kept, const float* source,
                       int source_stride, float factor) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i >= width) return;
    float& value = target[blockIdx.y * stride + i];
    value = kept * value + (source ? factor * source[blockIdx.y * source_stride + i] : 0.0f);
}

// gates = activation(gates) * ups, if there are ups.
KERNEL void activate_gates(float* gates, int stride, int width, int activation, const float* ups,
                           int up_stride) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i >= width) return;
    float& value = gates[blockIdx.y * stride + i];
    value = activate(activation, 0, value) * (ups ? ups[blockIdx.y * up_stride + i] : 1.0f);
}

// hidden = (hidden if `keep`) + bias + the sum of `portions` partial sums, in a fixed order.
KERNEL void merge(float* hidden, int stride, int width, int keep, const float* bias,
                  const float* sums, int portions) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i >= width) return;
    float total = bias_at(bias, i);
#pragma unroll 8
    for (int portion = 0; portion < portions; portion++)
        total += sums[(portion * gridDim.y + blockIdx.y) * width + i];
    float& value = hidden[blockIdx.y * stride + i];
    value = keep ? value + total : total;
}

// Runs of `count` words, `stride` apart. Either side may be the host's pinned memory.
KERNEL void copy_words(const float* source, float* target, int count, int stride) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    long long place = (long long)blockIdx.y * stride + i;
    if (i < count) ((u32*)target)[place] = ((const u32*)source)[place];
}

KERNEL void scatter_words(const int* words, const int* targets, int count, int* output) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i < count) output[targets[i]] = words[i];
}
