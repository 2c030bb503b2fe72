// Enough of CUDA to run the kernels' own source on the host. Each thread of a block is a fiber,
// which runs until it meets a shuffle or a barrier. Warps run one after another, so a missing
// barrier shows as a wrong result, and a shuffle that not all lanes reach is reported.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <ucontext.h>
#include <utility>

#define KERNEL
#define INLINE inline
#define __shared__ static
using std::max, std::min;

struct Index { int x, y; };
static Index threadIdx, blockIdx, gridDim;

struct alignas(16) uint4 { unsigned x, y, z, w; };
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
static uint4 dynamic_shared[4096];

template <class To, class From> To same_bits(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}
inline int __float_as_int(float value) { return same_bits<int>(value); }
inline float __int_as_float(int value) { return same_bits<float>(value); }
inline int __ffs(unsigned value) { return __builtin_ffs(value); }
inline float from_half(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short to_half(float value) { return same_bits<unsigned short>((_Float16)value); }
inline int dot_bytes(unsigned a, unsigned b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
}

namespace fibers {

constexpr int COUNT = 256, STACK = 16384;
enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

alignas(64) static char stacks[COUNT][STACK + 64];
static State states[COUNT];
static unsigned offered[32], published[32];
static std::function<void()> kernel;
static void start();

#ifdef __x86_64__  // swapcontext makes a system call, which is fifty times slower
using Context = void*;
extern "C" void switch_stack(Context* from, Context* to);
asm(".text\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax\n");

static void prepare(Context* context, char* stack) {
    void** top = (void**)(stack + STACK);
    top[-2] = (void*)start;
    *context = top - 8;
}
#else
using Context = ucontext_t;
static void switch_stack(Context* from, Context* to) { swapcontext(from, to); }

static void prepare(Context* context, char* stack) {
    getcontext(context);
    context->uc_stack = {stack, 0, STACK};
    makecontext(context, start, 0);
}
#endif

static Context scheduler, contexts[COUNT];

static void pause_at(State state) {
    states[threadIdx.x] = state;
    switch_stack(&contexts[threadIdx.x], &scheduler);
}

static void start() {
    kernel();
    pause_at(DONE);
}

// Until every lane is at a barrier or done. False if only some lanes reach a shuffle.
static bool run_warp(int first) {
    for (;;) {
        for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++)
            if (states[threadIdx.x] == READY) switch_stack(&scheduler, &contexts[threadIdx.x]);
        int shuffling = std::count(states + first, states + first + 32, AT_SHUFFLE);
        if (shuffling < 32) return shuffling == 0;
        std::copy_n(offered, 32, published);
        std::fill_n(states + first, 32, READY);
    }
}

static const char* run_block(int shared_bytes) {
    std::memset(dynamic_shared, 0xff, shared_bytes + 1024);
    for (int i = 0; i < COUNT; i++) prepare(&contexts[i], stacks[i]), states[i] = READY;
    for (;;) {
        for (int first = 0; first < COUNT; first += 32)
            if (!run_warp(first)) return "only some lanes of a warp reached a shuffle";
        int waiting = std::count(states, states + COUNT, AT_BARRIER);
        if (waiting == 0) break;
        if (waiting < COUNT) return "only some threads reached a barrier";
        std::fill_n(states, COUNT, READY);
    }
    const unsigned char* guard = (unsigned char*)dynamic_shared + shared_bytes;
    return std::count(guard, guard + 1024, 0xff) == 1024 ? nullptr : "shared memory was overrun";
}

template <class... Parameters, size_t... I>
static const char* launch(void (*function)(Parameters...), int x, int y, int shared_bytes,
                          void** arguments, const int* sizes, int count, std::index_sequence<I...>) {
    if (count != sizeof...(I) || ((sizes[I] != sizeof(Parameters)) || ...))
        return "the arguments do not match the parameters";
    kernel = [=] { function(*(Parameters*)arguments[I]...); };
    gridDim = {x, y};
    // Backwards, so that nothing can come to rely on the order of blocks.
    for (blockIdx.y = y - 1; blockIdx.y >= 0; blockIdx.y--)
        for (blockIdx.x = x - 1; blockIdx.x >= 0; blockIdx.x--)
            if (const char* fault = run_block(shared_bytes)) return fault;
    return nullptr;
}

template <class... Parameters> auto indices(void (*)(Parameters...)) {
    return std::index_sequence_for<Parameters...>();
}

}  // namespace fibers

inline void __syncthreads() { fibers::pause_at(fibers::AT_BARRIER); }

template <class T> T __shfl_sync(unsigned, T value, int lane) {
    fibers::offered[threadIdx.x % 32] = same_bits<unsigned>(value);
    fibers::pause_at(fibers::AT_SHUFFLE);
    return same_bits<T>(fibers::published[lane]);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
    __shfl_sync(mask, (int)vote, 0);
    unsigned votes = 0;
    for (int lane = 0; lane < 32; lane++) votes |= (unsigned)(fibers::published[lane] != 0) << lane;
    return votes;
}

#define EXPORT(name)                                                                              \
    extern "C" const char* launch_##name(int x, int y, int shared, void** arguments,              \
                                         const int* sizes, int count) {                           \
        return fibers::launch(name, x, y, shared, arguments, sizes, count, fibers::indices(name)); \
    }
