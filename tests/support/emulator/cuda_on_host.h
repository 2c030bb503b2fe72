// Enough of CUDA and HIP to run the kernels' own source on the host. Each thread of a block is a
// fiber, which runs until it meets its warp's other lanes or a barrier. Warps run in turn,
// so a missing barrier shows as a wrong result, and a shuffle that not all lanes reach is reported.
// WAVE is how many lanes run together: 32, or 64 as on AMD's CDNA.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <ucontext.h>
#include <utility>

#define KERNEL inline
#define INLINE inline
#define __shared__ static
#define __expf expf
using std::max, std::min;

struct Index { int x, y; };
static Index threadIdx, blockIdx, gridDim;

struct alignas(8) uint2 { unsigned x, y; };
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
inline int __popc(unsigned value) { return __builtin_popcount(value); }

namespace fibers {

constexpr int COUNT = 256, STACK = 16384;
enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

alignas(64) static char stacks[COUNT][STACK + 64];
static State states[COUNT];
struct Offer { unsigned words[6]; };
static Offer offered[WAVE], published[WAVE];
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

// Until every lane is at a barrier or done. False if only some of 32 lanes reach a shuffle.
// The halves of a wide wave may have taken different branches, and then see each other's offers.
static bool run_wave(int first) {
    for (bool exchanged = true; exchanged;) {
        for (threadIdx.x = first; threadIdx.x < first + WAVE; threadIdx.x++)
            if (states[threadIdx.x] == READY) switch_stack(&scheduler, &contexts[threadIdx.x]);
        std::copy_n(offered, WAVE, published);
        exchanged = false;
        for (State* half = states + first; half < states + first + WAVE; half += 32) {
            int shuffling = std::count(half, half + 32, AT_SHUFFLE);
            if (shuffling % 32) return false;
            if (shuffling) std::fill_n(half, 32, READY), exchanged = true;
        }
    }
    return true;
}

// What each lane of the wave has offered.
inline const Offer* exchange(Offer own) {
    offered[threadIdx.x % WAVE] = own;
    pause_at(AT_SHUFFLE);
    return published;
}

static const char* run_block(int shared_bytes) {
    std::memset(dynamic_shared, 0xff, shared_bytes + 1024);
    for (int i = 0; i < COUNT; i++) prepare(&contexts[i], stacks[i]), states[i] = READY;
    for (;;) {
        for (int first = 0; first < COUNT; first += WAVE)
            if (!run_wave(first)) return "only some lanes of a warp reached a shuffle";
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

#ifdef __HIP__
#include "amd_instructions.h"
#else
#include "nvidia_instructions.h"
#endif

#define EXPORT(name)                                                                              \
    extern "C" const char* launch_##name(int x, int y, int shared, void** arguments,              \
                                         const int* sizes, int count) {                           \
        return fibers::launch(name, x, y, shared, arguments, sizes, count, fibers::indices(name)); \
    }
