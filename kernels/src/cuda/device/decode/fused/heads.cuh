// The arguments of attention with heads of DIM numbers and a cache in DTYPE, and a head's way into it and out of it.
#pragma once
#include "activation.cuh"
#include "pass.cuh"
#include "ring.cuh"

constexpr Dtype STORED = Dtype(DTYPE);
constexpr u32 HEAD_BYTES = DIM * bytes_of(STORED);
// The lanes that prepare one head.
constexpr u32 TEAM = 16;
// A split's answer to a query: its sums, its greatest score, and the total of its weights.
constexpr u32 PARTIAL = DIM + 4, TOP_AT = DIM, TOTAL_AT = DIM + 1;
constexpr float LOWEST = -1e30f;

// Heads that lie `step` numbers apart in rows of f32.
struct Heads {
    Source rows;
    Norm norm;
    u32 step;

    DEVICE const float* head(u32 row, u32 index) const { return rows.row(row) + index * step; }

    DEVICE void prefetch_gain() const {
        if (norm.gain && threadIdx.x < DIM / 8) prefetch(norm.gain + 8 * threadIdx.x);
    }
};

struct Attention {
    Ring ring;
    const float2* angles;         // [rows][true position, held position][pairs]: cosine and sine, times the gain
    float* partials;              // [rows][heads][splits][PARTIAL]
    Heads queries, keys, values;  // it has no keys or values if another operation stores them
    Heads gates;                  // if it has any, the output is times their activation
    Sink out;
    Activation activation;
    u32 pairs, memory, key_heads, group, splits;
    float scale;

    DEVICE u32 place_bytes() const { return 2 * key_heads * HEAD_BYTES; }

    // A key head at the cache's first place. Its values lie half a place on.
    DEVICE u8* stored(const Pass& pass, u32 slot, u32 key_head) const {
        return static_cast<u8*>(memory_of(pass, slot, memory)) + key_head * HEAD_BYTES;
    }

    DEVICE float* partial(u32 row, u32 head, u32 split) const {
        return partials + (u64(row * key_heads * group + head) * splits + split) * PARTIAL;
    }

    DEVICE void answer(u32 row, u32 head, u32 column, float4 four) const {
        if (gates.rows.start) four = four * activation(fresh4(gates.head(row, head) + column));
        out.put(row, head * DIM + column, four);
    }
};

// One head for a team of lanes to norm, turn by `pairs` angles, and write in the cache's format to one or two places.
struct Errand {
    const float* from;  // null if there is nothing to do
    Norm norm;
    const float2* angles;
    u32 pairs;
    u8 *to, *also_to;

    // A lane takes two numbers at a time: a pair that turns together, or else two neighbours.
    DEVICE void run() const {
        constexpr u32 ROUNDS = (DIM / 2 + TEAM - 1) / TEAM;
        const auto item = [](u32 round) { return round * TEAM + threadIdx.x % TEAM; };
        const auto first = [&](u32 round) { return item(round) < pairs ? item(round) : 2 * item(round); };
        const auto second = [&](u32 round) { return first(round) + (item(round) < pairs ? pairs : 1); };
        float a[ROUNDS], b[ROUNDS], squares = 0;
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) {
            const bool has = from && item(round) < DIM / 2;
            a[round] = has ? fresh(from + first(round)) : 0, b[round] = has ? fresh(from + second(round)) : 0;
        }
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) {
            const bool has_gain = norm.gain && item(round) < DIM / 2;
            const float x = a[round] * (has_gain ? norm.gain[first(round)] : 1),
                        y = b[round] * (has_gain ? norm.gain[second(round)] : 1);
            const float2 angle = from && item(round) < pairs ? angles[item(round)] : float2{1, 0};
            squares += a[round] * a[round] + b[round] * b[round];
            a[round] = x * angle.x - y * angle.y, b[round] = y * angle.x + x * angle.y;
        }
        squares = sum_over<TEAM>(squares);
        const float factor = norm.gain ? norm.factor(squares, DIM) : 1;
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) {
            if (!from || item(round) >= DIM / 2) continue;
            write(to, first(round), second(round), a[round] * factor, b[round] * factor);
            if (also_to) write(also_to, first(round), second(round), a[round] * factor, b[round] * factor);
        }
    }

    DEVICE static void write(u8* head, u32 first, u32 second, float a, float b) {
        if (STORED == F32) {
            reinterpret_cast<float*>(head)[first] = a, reinterpret_cast<float*>(head)[second] = b;
        } else {
            const u32 pair = narrow_pair(STORED, a, b);
            reinterpret_cast<u16*>(head)[first] = u16(pair), reinterpret_cast<u16*>(head)[second] = u16(pair >> 16);
        }
    }
};

// Stores a row's key head, or its values, given the head's place in the cache.
DEVICE Errand storing(const Attention& attention, u32 row, u32 key_head, bool is_value, u8* stored) {
    if (is_value) {
        return {attention.values.head(row, key_head),
                attention.values.norm,
                nullptr,
                0,
                stored + attention.place_bytes() / 2,
                nullptr};
    }
    const float2* angles = attention.angles + 2 * row * attention.pairs;
    return {attention.keys.head(row, key_head), attention.keys.norm, angles, attention.pairs, stored, nullptr};
}
