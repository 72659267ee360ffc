// The arguments of attention with heads of DIM numbers and a cache in DTYPE, and a head's way into it and out of it.
#pragma once
#include "activation.cuh"
#include "pass.cuh"
#include "ring.cuh"

constexpr Dtype STORED = Dtype(DTYPE);
constexpr u32 HEAD_BYTES = DIM * bytes_of(STORED);
// In a block of the pool, a head's values lie this far after its keys.
constexpr u32 BLOCK_VALUES_AT = BLOCK_TOKENS * HEAD_BYTES;
constexpr float LOWEST = -1e30f;

// Heads that lie `step` numbers apart in rows of f32.
struct Heads {
    InputRows rows;
    Norm norm;
    u32 step;

    DEVICE const float* head(u32 row, u32 index) const { return rows.row(row) + index * step; }
};

struct Attention {
    Ring ring;
    Placement placement;
    const float2* angles;         // [rows][true position, held position][pairs]: cosine and sine, times the gain
    float* scratch;               // for what one kernel hands to the next
    Heads queries, keys, values;  // it has no keys or values if another operation stores them
    Heads gates;                  // if it has any, the output is times their activation
    OutputRows out;
    Activation activation;
    u32 pairs, kv_heads, group, splits;
    float scale;

    DEVICE float4 gate(u32 row, u32 head, u32 column) const {
        return gates.rows.start ? load_activation4(gates.head(row, head) + column) : float4{};
    }

    DEVICE void write_output(u32 row, u32 head, u32 column, float4 vector, float4 gate) const {
        out.put(row, head * DIM + column, gates.rows.start ? vector * activation(gate) : vector);
    }
};

// One KV head of one sequence, in the pool.
class KvHead {
    const u64* blocks;
    u64 offset;
    u32 groups;

public:
    DEVICE KvHead(const Attention& attention, const Pass& pass, u32 table, u32 kv_head)
        : blocks(pass.block_tables + table + attention.placement.group),
          offset(attention.placement.offset + 2 * kv_head * BLOCK_VALUES_AT),
          groups(attention.placement.groups) {}

    DEVICE u64 block(u32 place) const { return blocks[place / BLOCK_TOKENS * groups]; }

    DEVICE u8* key_in(u64 block, u32 place) const {
        return reinterpret_cast<u8*>(block + offset) + place % BLOCK_TOKENS * HEAD_BYTES;
    }

    DEVICE u8* key(u32 place) const { return key_in(block(place), place); }
};

// `count` of a chunk's queries that share a KV head, from number `first` on. Query q is head `q % group` of row
// `q / group` of the chunk.
struct Queries {
    u32 first_row, kv_head, group, first, count;

    DEVICE u32 row(u32 query) const { return first_row + (first + min(query, count - 1)) / group; }
    DEVICE u32 head(u32 query) const { return kv_head * group + (first + query) % group; }
};

// The keys of a tile that a query sees.
struct Window {
    int first, end;
};

// One head for SUBWARP lanes to norm, rotate by `pairs` angles, and write in the cache's format to one or two
// places.
struct HeadTask {
    const float* from;  // null if there is nothing to do
    Norm norm;
    const float2* angles;
    u32 pairs;  // a multiple of 4
    u8 *to, *also_to;
};

// A lane's part of a task. It takes two vectors at a time: two that rotate together, or else two neighbours.
// If it IS_EARLY, it reads its constants when it is made, which takes many registers.
template <bool IS_EARLY>
class HeadRope {
    static constexpr u32 ROUNDS = (DIM / 8 + SUBWARP - 1) / SUBWARP;
    const HeadTask task;
    float4 gains[ROUNDS][2], angles[ROUNDS][2];

    DEVICE static u32 item(u32 round) { return 4 * (round * SUBWARP + threadIdx.x % SUBWARP); }
    DEVICE bool has(u32 round) const { return task.from && item(round) < DIM / 2; }
    DEVICE bool rotates(u32 round) const { return item(round) < task.pairs; }

    DEVICE u32 column(u32 round, u32 side) const {
        return rotates(round) ? item(round) + side * task.pairs : 2 * item(round) + 4 * side;
    }

    DEVICE static void write(u8* head, u32 column, float4 vector) {
        if (STORED == F32) reinterpret_cast<float4*>(head)[column / 4] = vector;
        else
            reinterpret_cast<uint2*>(head)[column / 4] = {pack_halves(STORED, vector.x, vector.y),
                                                          pack_halves(STORED, vector.z, vector.w)};
    }

    DEVICE void read_constants(u32 round) {
#pragma unroll
        for (u32 side = 0; side < 2; ++side) {
            const float* gain = task.norm.gain + column(round, side);
            const float* angle = reinterpret_cast<const float*>(task.angles + item(round) + 2 * side);
            gains[round][side] = has(round) && task.norm.gain ? load_constant4(gain) : float4{1, 1, 1, 1};
            angles[round][side] = has(round) && rotates(round) ? load_constant4(angle) : float4{1, 0, 1, 0};
        }
    }

public:
    DEVICE explicit HeadRope(const HeadTask& task) : task(task) {
#pragma unroll
        for (u32 round = 0; IS_EARLY && round < ROUNDS; ++round) read_constants(round);
    }

    DEVICE void run() {
        float4 vectors[ROUNDS][2];
        float squares = 0;
#pragma unroll
        for (u32 i = 0; i < 2 * ROUNDS; ++i)
            vectors[i / 2][i % 2] = has(i / 2) ? load_activation4(task.from + column(i / 2, i % 2)) : float4{};
#pragma unroll
        for (u32 i = 0; i < 2 * ROUNDS; ++i) squares += dot(vectors[i / 2][i % 2], vectors[i / 2][i % 2]);
        squares = sum_over<SUBWARP>(squares);
        const float factor = task.norm.gain ? task.norm.factor(squares, DIM) : 1;
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) {
            if (!IS_EARLY) read_constants(round);
            const float4 low = angles[round][0], high = angles[round][1];
            const float4 cosines = {low.x, low.z, high.x, high.z}, sines = {low.y, low.w, high.y, high.w};
            const float4 x = vectors[round][0] * gains[round][0] * factor,
                         y = vectors[round][1] * gains[round][1] * factor;
            const float4 rotated[] = {x * cosines + y * sines * -1, y * cosines + x * sines};
#pragma unroll
            for (u32 side = 0; side < 2; ++side) {
                if (has(round)) write(task.to, column(round, side), rotated[side]);
                if (has(round) && task.also_to) write(task.also_to, column(round, side), rotated[side]);
            }
        }
    }
};

// Prepares a row's query, for the sinks or for the other tokens.
DEVICE HeadTask query_task(const Attention& attention, u32 row, u32 head, bool of_sinks, u8* to) {
    const float2* angles = attention.angles + (2 * row + of_sinks) * attention.pairs;
    return {attention.queries.head(row, head), attention.queries.norm, angles, attention.pairs, to, nullptr};
}

// Stores one head of a row's key or of its value, given the key's place in the pool.
DEVICE HeadTask store_task(const Attention& attention, u32 row, u32 kv_head, bool is_value, u8* stored) {
    if (is_value) {
        return {
            attention.values.head(row, kv_head), attention.values.norm, nullptr, 0, stored + BLOCK_VALUES_AT, nullptr};
    }
    const float2* angles = attention.angles + 2 * row * attention.pairs;
    return {attention.keys.head(row, kv_head), attention.keys.norm, angles, attention.pairs, stored, nullptr};
}
