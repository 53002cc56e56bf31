// Enough of CUDA C to run the project's kernels on a CPU, one block after another.
// As a library, a block's threads take turns. As a PROGRAM, for the sanitizers, they are real threads.
struct Index {
    unsigned x, y, z;
};
static Index gridDim, blockDim;
static const char* arguments;  // eight bytes each
static void run_thread();

#define __global__
#define __device__
#define __shared__ static

template <class To, class From>
static inline To same_bits(From value) {
    To result;
    __builtin_memcpy(&result, &value, sizeof result);
    return result;
}
template <class Type>
static inline Type argument(int place) {
    Type result;
    __builtin_memcpy(&result, arguments + 8 * place, sizeof result);
    return result;
}
static inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
static inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
static inline int __float2int_rn(float value) {
    return value > -2e9f && value < 2e9f ? (int)__builtin_rintf(value) : 0;
}
static inline void atomicAdd(unsigned long long* sum, unsigned long long term) {
    __atomic_fetch_add(sum, term, __ATOMIC_RELAXED);
}

#ifdef PROGRAM
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static thread_local Index threadIdx, blockIdx;
static pthread_barrier_t barrier;
static inline void __syncthreads() { pthread_barrier_wait(&barrier); }

static void* run_blocks(void* thread) {
    const unsigned number = (unsigned)(size_t)thread;
    threadIdx = {number % blockDim.x, number / blockDim.x, 0};
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        run_thread();
        if (BARRIERS) __syncthreads();  // the next block takes over the shared memory
    }
    return nullptr;
}

static long long read_word() {
    long long word;
    if (fread(&word, 8, 1, stdin) != 1) abort();
    return word;
}

// Reads the launch and its arguments, and writes the arrays back.
int main() {
    gridDim.x = read_word(), blockDim.x = read_word(), blockDim.y = read_word();
    const int count = read_word();
    long long words[32], sizes[32];
    char* arrays[32];
    for (int place = 0; place < count; ++place) {
        sizes[place] = read_word(), words[place] = read_word();
        if (!sizes[place]) continue;
        arrays[place] = (char*)malloc(sizes[place]);
        if (fread(arrays[place], sizes[place], 1, stdin) != 1) abort();
        words[place] += (long long)arrays[place];
    }
    arguments = (const char*)words;

    const size_t threads = blockDim.x * blockDim.y;
    pthread_t handles[1024];
    pthread_attr_t small;
    pthread_attr_init(&small), pthread_attr_setstacksize(&small, 1 << 18);
    pthread_barrier_init(&barrier, nullptr, threads);
    for (size_t thread = 0; thread < threads; ++thread)
        if (pthread_create(handles + thread, &small, run_blocks, (void*)thread)) abort();
    for (size_t thread = 0; thread < threads; ++thread) pthread_join(handles[thread], nullptr);
    for (int place = 0; place < count; ++place)
        if (sizes[place]) fwrite(arrays[place], sizes[place], 1, stdout);
}

#else
#include <setjmp.h>
#include <ucontext.h>

static Index threadIdx, blockIdx;
static jmp_buf scheduler, fibers[BARRIERS ? 1024 : 1];
static unsigned running, started;
static bool block_ended;

// swapcontext would do, but makes a system call each time.
__attribute__((noinline)) static void pass_on(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}
static inline void __syncthreads() { pass_on(fibers[running], scheduler); }

static void run_fiber() {
    for (;; block_ended = true) {
        __syncthreads();
        run_thread();
    }
}

static void start_fiber() {
    static char stacks[BARRIERS ? 1024 : 1][1 << 14];
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[running = started++], context.uc_stack.ss_size = sizeof *stacks;
    makecontext(&context, run_fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

extern "C" void launch(unsigned blocks, unsigned width, unsigned height, const char* words) {
    gridDim.x = blocks, blockDim = {width, height, 1}, arguments = words;
    while (BARRIERS && started < width * height) start_fiber();
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        block_ended = !BARRIERS;
        do {  // each round takes every thread to its next barrier
            for (running = 0; running < width * height; ++running) {
                threadIdx = {running % width, running / width, 0};
                BARRIERS ? pass_on(scheduler, fibers[running]) : run_thread();
            }
        } while (!block_ended);
    }
}
#endif
