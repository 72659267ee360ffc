// The kernels' ptx.cuh in plain C++, following the PTX manual.
#pragma once
#include "types.cuh"

template <class Part>
int part(u32 word, int index) {
    return Part(word >> 8 * sizeof(Part) * index);
}

template <class A, class B>
int add_products(u32 a, u32 b, int c) {
    for (int i = 0; i < int(4 / sizeof(A)); ++i) c += part<A>(a, i) * part<B>(b, i);
    return c;
}

inline int dp4a(u32 a, u32 b, int c) { return add_products<i8, i8>(a, b, c); }
inline int dp4a_unsigned(u32 a, u32 b, int c) { return add_products<u8, i8>(a, b, c); }
inline int dp2a(u32 a, u32 b, int side, int c) { return add_products<short, i8>(a, b >> 16 * side, c); }
inline u32 dp2a_unsigned(u32 a, u32 b, int side, u32 c) {
    return add_products<unsigned short, u8>(a, b >> 16 * side, c);
}

inline u32 add_distances(u32 a, u32 b, u32 c) {
    for (int i = 0; i < 4; ++i) c += __builtin_abs(part<u8>(a, i) - part<u8>(b, i));
    return c;
}

inline u32 saturated(int value, int most) { return max(-most - 1, min(most, value)) & (2 * most + 1); }
inline u32 saturate_to_bytes(int low, int high, u32 above) {
    return saturated(low, 127) | saturated(high, 127) << 8 | above << 16;
}
inline u32 saturate_to_halves(int low, int high) { return saturated(low, 32767) | saturated(high, 32767) << 16; }

inline void hide(u64&) {}

inline u32 shared_base() { return 0; }

template <class Value>
Value* shared_pointer(u32 offset) {
    assert(offset < emulator::shared_bytes);
    return reinterpret_cast<Value*>(emulator::shared + offset);
}

inline void prefetch(const void* global) { (void)*static_cast<const volatile u8*>(global); }

// A copy spoils its target at once and lands as late as it may, so that a missing wait or barrier shows.
struct Copies {
    static constexpr u32 MOST = 128;
    struct {
        u8* to;
        const void* from;
        u32 group;
    } ring[MOST];
    u32 started, landed, committed;
};

static Copies copies[emulator::MOST_THREADS];

inline void cp_async(u32 shared, const void* global) {
    Copies& own = copies[threadIdx.x];
    assert(own.started - own.landed < Copies::MOST && u64(global) % 16 == 0);
    u8* to = static_cast<u8*>(memset(emulator::shared_at(shared, 16), 0xff, 16));
    own.ring[own.started++ % Copies::MOST] = {to, global, own.committed};
}

inline void cp_async_commit() { ++copies[threadIdx.x].committed; }

template <int PENDING>
void cp_async_wait_fenced() {
    for (Copies& own = copies[threadIdx.x]; own.landed != own.started; ++own.landed) {
        const auto& copy = own.ring[own.landed % Copies::MOST];
        if (copy.group + PENDING >= own.committed) break;
        memcpy(copy.to, copy.from, 16);
    }
}

// A barrier in shared memory, with the bulk copies that it waits for. They too land as late as they may.
struct Barrier {
    struct Copy {
        u8* to;
        const void* from;
        u32 bytes;
        bool arrives;
    };
    u32 arrivals, missing, phase;
    std::vector<Copy> copies;
};

static Barrier& barrier_at(u32 address) {
    static Barrier barriers[64];
    return barriers[(emulator::shared_at(address, 8) - emulator::shared) / 8 % 64];
}

inline void mbarrier_init(u32 barrier, u32 arrivals) { barrier_at(barrier) = {arrivals, arrivals}; }

inline void mbarrier_arrive(u32 address, bool is_issuer) {
    if (!is_issuer) return;
    Barrier& barrier = barrier_at(address);
    if (--barrier.missing == 0) barrier = {barrier.arrivals, barrier.arrivals, barrier.phase + 1};
}

inline void mbarrier_wait(u32 address, u32 parity) {
    __syncwarp();
    for (Barrier& barrier = barrier_at(address); barrier.phase % 2 == parity;) {
        if (barrier.copies.empty()) emulator::stop(emulator::Stop::poll);
        for (const auto& copy : std::exchange(barrier.copies, {}))
            memcpy(copy.to, copy.from, copy.bytes), mbarrier_arrive(address, copy.arrives);
    }
    __syncwarp();
}

inline void start_bulk_copy(u32 shared, const void* global, u32 bytes, u32 address, bool arrives) {
    Barrier& barrier = barrier_at(address);
    const auto arriving =
        std::count_if(barrier.copies.begin(), barrier.copies.end(), [](auto copy) { return copy.arrives; });
    assert(arriving < barrier.missing && (u64(global) | bytes) % 16 == 0 && bytes > 0);
    u8* to = static_cast<u8*>(memset(emulator::shared_at(shared, bytes), 0xff, bytes));
    barrier.copies.push_back({to, global, bytes, arrives});
}

inline void tma_load(u32 shared, const void* global, u32 bytes, u32 address, bool is_issuer) {
    if (is_issuer) start_bulk_copy(shared, global, bytes, address, true);
}

inline u32 shared_word(u32 address) { return *reinterpret_cast<const u32*>(emulator::shared_at(address, 4)); }

inline void ldmatrix(u32 (&b)[4], u32 shared) {
    const u32* rows = emulator::gather(shared);
    for (int matrix = 0; matrix < 4; ++matrix)
        b[matrix] = shared_word(rows[8 * matrix + lane() / 4] + 4 * (lane() % 4));
}

// Every lane's four words of `a` and two of `b`.
struct Operands {
    u32 words[6][32];
};

inline const Operands& share(const u32 (&own)[6]) {
    return emulator::exchange<Operands>([&](Operands& all) {
        for (int word = 0; word < 6; ++word) all.words[word][lane()] = own[word];
    });
}

// Where a lane finds a row or a column of 32 inputs: two sides of 16 bytes.
using Inputs = const void* [2];

// A lane's four sums of a 16 × 8 tile: its two rows of `a` by its two columns of `b`.
__attribute__((noinline)) static void mma_16x8(int* d, const Operands& a, const Inputs (&b)[2]) {
    for (int i = 0; i < 4; ++i) {
        for (int side = 0; side < 2; ++side) {
            const i8* row = reinterpret_cast<const i8*>(a.words[2 * side + i / 2] + threadIdx.x % 32 / 4 * 4);
            const i8* column = static_cast<const i8*>(b[i % 2][side]);
            int sum = 0;
#pragma GCC unroll 1
            for (int k = 0; k < 16; ++k) sum += row[k] * column[k];
            d[i] += sum;
        }
    }
}

inline void mma_int8(int* d, const u32 (&a)[4], u32 b0, u32 b1) {
    const Operands& all = share({a[0], a[1], a[2], a[3], b0, b1});
    const u32 *low = all.words[4] + 8 * (lane() % 4), *high = all.words[5] + 8 * (lane() % 4);
    mma_16x8(d, all, {{low, high}, {low + 4, high + 4}});
}

template <class Word>
void fence_register(Word&) {}

inline void wgmma_fence() {}
inline void wgmma_commit() {}

template <int PENDING>
void wgmma_wait() {}

// The bytes in the field of a matrix's description that starts at `bit`.
inline u32 described(u64 matrix, int bit) { return u32(matrix >> bit) % 16384 * 16; }

template <int SUMS>
void wgmma_int8(int (&d)[SUMS], const u32 (&a)[4], u64 b, bool adds) {
    const Operands& all = share({a[0], a[1], a[2], a[3]});
    if (!adds) memset(d, 0, sizeof d);
    for (int eight = 0; eight < SUMS / 4; ++eight) {
        const u32 first = described(b, 0) + eight * described(b, 32) + 32 * (lane() % 4);
        const u8 *low = emulator::shared_at(first, 32), *high = emulator::shared_at(first + described(b, 16), 32);
        mma_16x8(d + 4 * eight, all, {{low, high}, {low + 16, high + 16}});
    }
}
