// Moves the master weights by their votes as `brood_egg::Update` does, and takes digests.
#include "noise.cuh"

constexpr int THREADS = 256;
constexpr int MASTER_LIMIT = 127 << 16;

constexpr int ROLES = 13;

struct Move {
    i64 setting;  // Master units for each vote in Q24, or under `by_threshold` the threshold.
    i64 decay;    // The share of a weight that it loses, in Q24.
};

struct Update {
    Move moves[ROLES];
    i64 by_threshold;
};

// How many rounded weights rose and fell, and the digest of the new state.
struct Applied {
    u64 up, down, digest;
};

DEVICE int moved(Move move, bool by_threshold, int master, i64 votes) {
    const i64 setting = move.setting;
    const i64 decay = (master * move.decay) >> 24;
    const i64 change = by_threshold ? 65536 * (int(votes > setting) - int(votes < -setting))
                                    : (i64(u64(votes) * u64(setting)) >> 24) - decay;
    return int(max(i64(-MASTER_LIMIT), min(i64(MASTER_LIMIT), master + change)));
}

DEVICE int rounded(int master) { return (master + 32768) >> 16; }

DEVICE u64 digest_term(i64 value, u32 index) { return u64(value) * (split_mix(0, index) | 1); }

DEVICE void warp_atomic_add(u64* total, u64 value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    if (lane() == 0) atomicAdd(total, value);
}

// Moves the master weights, and writes each rounded weight where the forward pass reads it. `packed_offsets` has an
// entry for every 4 weights, and `roles` one for every 32.
KERNEL(THREADS)
apply(int* master, i8* weights, Applied* applied, const i64* votes, const u32* packed_offsets, const u8* roles,
      Update update, u32 count) {
    Applied own = {};
    for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS) {
        const int before = master[i];
        const int after = moved(update.moves[roles[i / 32]], update.by_threshold, before, votes[i]);
        master[i] = after;
        weights[packed_offsets[i / 4] + i % 4] = rounded(after);
        own.up += rounded(after) > rounded(before);
        own.down += rounded(after) < rounded(before);
        own.digest += digest_term(after, i);
    }
    warp_atomic_add(&applied->up, own.up);
    warp_atomic_add(&applied->down, own.down);
    warp_atomic_add(&applied->digest, own.digest);
}

KERNEL(THREADS) checksum(u64* total, const i64* votes, u32 count) {
    u64 own = 0;
    for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS)
        own += digest_term(votes[i], i);
    warp_atomic_add(total, own);
}
