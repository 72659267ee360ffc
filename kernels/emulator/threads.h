// CUDA's threads and built-in functions on one host thread.
//
// Each CUDA thread is a coroutine. A warp's lanes take turns up to their next exchange, and a warp runs as far as the
// next barrier before another starts, so a missing barrier gives a wrong result.
#pragma once
#include <assert.h>
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "function.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static

static struct {
    unsigned x, y;
} threadIdx, blockIdx, gridDim;

namespace emulator {

enum class Stop { exchange, poll, barrier, end };

constexpr unsigned MOST_THREADS = 512, STACK_BYTES = 128 << 10;
// Shared memory starts as NaNs, and so do these bytes after it, which must stay so.
constexpr unsigned GUARD_BYTES = 1024;

struct Thread {
    jmp_buf resume;
    bool started;
    unsigned exchanges;
    bool has_awaited;  // the kernels before this one
};

static Thread threads[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static jmp_buf scheduler;
static Stop last_stop;
static void (*kernel)(void**);
static void** arguments;
alignas(128) static unsigned char shared[(227 << 10) + GUARD_BYTES];
static unsigned shared_bytes;

static void stop(Stop why) {
    last_stop = why;
    if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

// A coroutine serves block after block, since starting one takes system calls.
static void start() {
    for (;;) {
        kernel(arguments);
        stop(Stop::end);
    }
}

static Stop run_thread(unsigned index) {
    threadIdx.x = index;
    if (_setjmp(scheduler)) return last_stop;
    if (std::exchange(threads[index].started, true)) _longjmp(threads[index].resume, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[index], 0, STACK_BYTES};
    makecontext(&context, start, 0);
    setcontext(&context);
    __builtin_unreachable();
}

static Stop run_warp(unsigned first) {
    for (;;) {
        const Stop stop = run_thread(first);
        for (unsigned lane = 1; lane < 32; ++lane) assert(run_thread(first + lane) == stop);
        if (stop != Stop::exchange) return stop;
    }
}

static void run_block(unsigned count) {
    for (unsigned index = 0; index < count; ++index) threads[index].exchanges = threads[index].has_awaited = 0;
    memset(shared, 0xff, shared_bytes + GUARD_BYTES);
    std::vector<Stop> warps(count / 32, Stop::poll);
    const auto all = [&](Stop stop) { return std::count(warps.begin(), warps.end(), stop) == count / 32; };
    while (!all(Stop::end)) {
        if (all(Stop::barrier)) warps.assign(count / 32, Stop::poll);
        assert(std::count(warps.begin(), warps.end(), Stop::poll) > 0);  // or some warp missed a barrier
        for (unsigned warp = 0; warp < count / 32; ++warp) {
            if (warps[warp] == Stop::poll) warps[warp] = run_warp(32 * warp);
        }
    }
    assert(std::count(shared + shared_bytes, shared + shared_bytes + GUARD_BYTES, 0xff) == GUARD_BYTES);
}

// Each lane writes its part of a board, and then reads all of it. Two boards take turns, since lane 0 runs on to the
// next exchange before lane 31 has read.
template <class Board, class Write>
const Board& exchange(Write write) {
    static Board boards[2];
    Board& board = boards[threads[threadIdx.x].exchanges++ % 2];
    write(board);
    stop(Stop::exchange);
    return board;
}

// Every lane's value.
template <class Value>
const Value* gather(Value own) {
    return exchange<Value[32]>([&](Value* values) { values[threadIdx.x % 32] = own; });
}

static unsigned char* shared_at(unsigned address, unsigned bytes) {
    assert(address + bytes <= shared_bytes && address % std::min(bytes, 16u) == 0);
    return shared + address;
}

template <class... Parameter, size_t... INDEX>
void call(void (*function)(Parameter...), void** values, std::index_sequence<INDEX...>) {
    function(*static_cast<Parameter*>(values[INDEX])...);
}

template <class... Parameter>
void call(void (*function)(Parameter...), void** values) {
    call(function, values, std::index_sequence_for<Parameter...>());
}

// The size of each parameter, and then 0.
template <class... Parameter>
const size_t* sizes(void (*)(Parameter...)) {
    static const size_t all[] = {sizeof(Parameter)..., 0};
    return all;
}

// Returns whether any thread awaited the kernels before it.
static bool run_grid(void (*body)(void**), unsigned x, unsigned y, unsigned count, unsigned bytes, void** values) {
    assert(count <= MOST_THREADS && count % 32 == 0 && bytes + GUARD_BYTES <= sizeof shared);
    kernel = body, arguments = values, shared_bytes = bytes, gridDim = {x, y};
    bool has_awaited = false;
    for (blockIdx.y = 0; blockIdx.y < y; ++blockIdx.y) {
        for (blockIdx.x = 0; blockIdx.x < x; ++blockIdx.x) run_block(count), has_awaited |= threads[0].has_awaited;
    }
    return has_awaited;
}

}  // namespace emulator

#define LAUNCHER(name)                                                                                           \
    extern "C" {                                                                                                 \
    __attribute__((visibility("default"))) emulator::Function function_##name = {                                \
        [](unsigned x, unsigned y, unsigned threads, unsigned bytes, void** values) {                            \
            return emulator::run_grid([](void** values) { emulator::call(name, values); }, x, y, threads, bytes, \
                                      values);                                                                   \
        },                                                                                                       \
        emulator::sizes(name)};                                                                                  \
    }

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(8) float2 {
    float x, y;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

inline void __syncthreads() { emulator::stop(emulator::Stop::barrier); }
inline void __syncwarp() { emulator::stop(emulator::Stop::exchange); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline void __stcg(uint4* address, uint4 value) { *address = value; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return static_cast<unsigned __int128>(a) * b >> 64;
}
inline void sincospif(float x, float* sine, float* cosine) { *sine = sin(M_PI * x), *cosine = cos(M_PI * x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline int __ffs(unsigned value) { return __builtin_ffs(value); }
inline int __clz(unsigned value) { return __builtin_clz(value); }

template <class Value>
Value __ldcg(const Value* address) {
    return *address;
}

template <class Value>
Value min(Value a, Value b) {
    return a < b ? a : b;
}

template <class Value>
Value max(Value a, Value b) {
    return a < b ? b : a;
}

template <class Value>
void atomicAdd(Value* address, Value value) {
    *address += value;
}

template <class Value>
Value __shfl_sync(unsigned, Value value, int lane) {
    return emulator::gather(value)[lane];
}

template <class Value>
Value __shfl_xor_sync(unsigned, Value value, int distance) {
    return emulator::gather(value)[threadIdx.x % 32 ^ distance];
}

inline unsigned __ballot_sync(unsigned, bool vote) {
    const bool* votes = emulator::gather(vote);
    unsigned all = 0;
    for (int lane = 0; lane < 32; ++lane) all |= unsigned(votes[lane]) << lane;
    return all;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    const unsigned long long both = static_cast<unsigned long long>(high) << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (both >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

inline unsigned __vaddss4(unsigned a, unsigned b) {
    unsigned result = 0;
    for (int bit = 0; bit < 32; bit += 8) {
        const int sum = static_cast<signed char>(a >> bit) + static_cast<signed char>(b >> bit);
        result |= unsigned(max(-128, min(127, sum)) & 0xff) << bit;
    }
    return result;
}
