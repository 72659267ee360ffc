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

    DEVICE float4 gate(u32 row, u32 head, u32 column) const {
        return gates.rows.start ? fresh4(gates.head(row, head) + column) : float4{};
    }

    DEVICE void answer(u32 row, u32 head, u32 column, float4 four, float4 gate) const {
        out.put(row, head * DIM + column, gates.rows.start ? four * activation(gate) : four);
    }
};

// One head for a team of lanes to norm, turn by `pairs` angles, and write in the cache's format to one or two places.
struct Errand {
    const float* from;  // null if there is nothing to do
    Norm norm;
    const float2* angles;
    u32 pairs;  // a multiple of 4
    u8 *to, *also_to;
};

// A lane's part of an errand. It takes two fours at a time: two that turn together, or else two neighbours.
// If it IS_EARLY, it reads its constants when it is made, which takes many registers.
template <bool IS_EARLY>
class Turner {
    static constexpr u32 ROUNDS = (DIM / 8 + TEAM - 1) / TEAM;
    const Errand errand;
    float4 gains[ROUNDS][2], angles[ROUNDS][2];

    DEVICE static u32 item(u32 round) { return 4 * (round * TEAM + threadIdx.x % TEAM); }
    DEVICE bool has(u32 round) const { return errand.from && item(round) < DIM / 2; }
    DEVICE bool turns(u32 round) const { return item(round) < errand.pairs; }

    DEVICE u32 column(u32 round, u32 side) const {
        return turns(round) ? item(round) + side * errand.pairs : 2 * item(round) + 4 * side;
    }

    DEVICE static void write(u8* head, u32 column, float4 four) {
        if (STORED == F32) reinterpret_cast<float4*>(head)[column / 4] = four;
        else
            reinterpret_cast<uint2*>(head)[column / 4] = {narrow_pair(STORED, four.x, four.y),
                                                          narrow_pair(STORED, four.z, four.w)};
    }

    DEVICE void read_constants(u32 round) {
#pragma unroll
        for (u32 side = 0; side < 2; ++side) {
            const float* gain = errand.norm.gain + column(round, side);
            const float* angle = reinterpret_cast<const float*>(errand.angles + item(round) + 2 * side);
            gains[round][side] = has(round) && errand.norm.gain ? fixed4(gain) : float4{1, 1, 1, 1};
            angles[round][side] = has(round) && turns(round) ? fixed4(angle) : float4{1, 0, 1, 0};
        }
    }

public:
    DEVICE explicit Turner(const Errand& errand) : errand(errand) {
#pragma unroll
        for (u32 round = 0; IS_EARLY && round < ROUNDS; ++round) read_constants(round);
    }

    DEVICE void run() {
        float4 fours[ROUNDS][2];
        float squares = 0;
#pragma unroll
        for (u32 i = 0; i < 2 * ROUNDS; ++i)
            fours[i / 2][i % 2] = has(i / 2) ? fresh4(errand.from + column(i / 2, i % 2)) : float4{};
#pragma unroll
        for (u32 i = 0; i < 2 * ROUNDS; ++i) squares += dot(fours[i / 2][i % 2], fours[i / 2][i % 2]);
        squares = sum_over<TEAM>(squares);
        const float factor = errand.norm.gain ? errand.norm.factor(squares, DIM) : 1;
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) {
            if (!IS_EARLY) read_constants(round);
            const float4 low = angles[round][0], high = angles[round][1];
            const float4 cosines = {low.x, low.z, high.x, high.z}, sines = {low.y, low.w, high.y, high.w};
            const float4 x = fours[round][0] * gains[round][0] * factor, y = fours[round][1] * gains[round][1] * factor;
            const float4 turned[] = {x * cosines + y * sines * -1, y * cosines + x * sines};
#pragma unroll
            for (u32 side = 0; side < 2; ++side) {
                if (has(round)) write(errand.to, column(round, side), turned[side]);
                if (has(round) && errand.also_to) write(errand.also_to, column(round, side), turned[side]);
            }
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
