// A block's running softmax of QUERIES queries over tiles of KEYS keys, on the tensor cores.
//
// Keys are the tall side of both products, so a few queries waste little. Scores pass through shared memory, which
// lets the warps share out each product in its own way, at any size of head.
#pragma once
#include "heads.cuh"

constexpr u32 WARPS = THREADS / 32;
// A head's bytes in shared memory. The padding spreads eight of them over the banks.
constexpr u32 LINE = HEAD_BYTES + 16;
// A stage is a tile's keys and then its values.
constexpr u32 VALUES_AT = KEYS * LINE, STAGE_BYTES = 2 * VALUES_AT;

// A split's partial output for a query: its sums, its greatest score, and the total of its weights.
constexpr u32 PARTIAL = DIM + 4, MAXIMUM_AT = DIM, TOTAL_AT = DIM + 1;

class Softmax {
    static constexpr u32 EIGHTS = QUERIES / 8, KEY_TILES = KEYS / 16, DIM_TILES = (DIM / 16 + WARPS - 1) / WARPS;
    // For the scores, warps share out the keys, then the queries, and if any are left the numbers of a head.
    static constexpr u32 QUERY_PARTS = WARPS / KEY_TILES < EIGHTS ? WARPS / KEY_TILES : EIGHTS;
    static constexpr u32 DIM_PARTS = WARPS / KEY_TILES / QUERY_PARTS;
    // The lanes that weigh one query's scores.
    static constexpr u32 LANES = THREADS / QUERIES, LANE_KEYS = (KEYS + LANES - 1) / LANES;
    static constexpr u32 SCORES_STRIDE = KEYS + 4, WEIGHTS_LINE = KEYS * bytes_of(STORED) + 16;

public:
    // Shared memory, after the stages. `Geometry` in `split_kv.rs` adds it up.
    static constexpr u32 QUERIES_AT = STAGES * STAGE_BYTES, SCORES_AT = QUERIES_AT + QUERIES * LINE;
    static constexpr u32 WEIGHTS_AT = SCORES_AT + DIM_PARTS * QUERIES * SCORES_STRIDE * 4;
    static constexpr u32 RESCALES_AT = WEIGHTS_AT + QUERIES * WEIGHTS_LINE;
    static_assert(QUERIES * PARTIAL * 4 <= QUERIES_AT);

    // The query whose scores this thread weighs.
    DEVICE static u32 own_query() { return threadIdx.x / LANES; }

    // Takes in the tile at byte `stage_at`. It must have landed, and be in sight of every thread.
    DEVICE void add(u32 stage_at, Window window, float scale) {
        score(stage_at);
        __syncthreads();
        weigh(window, scale);
        __syncthreads();
        add_values(stage_at + VALUES_AT);
    }

    // Leaves [QUERIES][PARTIAL] at the start of shared memory, over the stages.
    DEVICE const float* partials() const {
        float* all = shared_pointer<float>(0);
#pragma unroll
        for (u32 tile = 0; tile < DIM_TILES; ++tile) {
            const u32 dim = 16 * (tile * WARPS + warp()) + lane_row();
#pragma unroll
            for (u32 i = 0; i < 4 * EIGHTS; ++i) {
                if (dim < DIM)
                    all[(i / 4 * 8 + 2 * lane_word() + i % 2) * PARTIAL + dim + i / 2 % 2 * 8] =
                        sums[tile][i / 4][i % 4];
            }
        }
        const float whole = sum_over<LANES>(total);
        if (threadIdx.x % LANES == 0)
            *reinterpret_cast<float4*>(all + own_query() * PARTIAL + MAXIMUM_AT) = {maximum, whole, 0, 0};
        __syncthreads();
        return all;
    }

private:
    float sums[DIM_TILES][EIGHTS][4] = {};
    // Of this thread's query: the greatest score in powers of two, and this thread's part of the weights.
    float maximum = LOWEST, total = 0;

    // Adds `a` times a K step of the 8 lines from byte `at` on.
    DEVICE static void multiply(float (&d)[4], const u32 (&a)[4], u32 at, u32 line) {
        const u32* b = shared_pointer<u32>(at + lane_row() * line) + lane_word();
        mma_k_step<STORED>(d, a, b[0], b[4]);
    }

    DEVICE static void score(u32 keys_at) {
        constexpr u32 OWN_EIGHTS = EIGHTS / QUERY_PARTS, K_STEPS = HEAD_BYTES / K_STEP_BYTES;
        const u32 key = warp() % KEY_TILES * 16, query = warp() / KEY_TILES % QUERY_PARTS * OWN_EIGHTS * 8;
        const u32 part = DIM_PARTS == 1 ? 0 : warp() / (KEY_TILES * QUERY_PARTS);
        float scores[OWN_EIGHTS][4] = {};
#pragma unroll
        for (u32 first = 0; first < K_STEPS; first += DIM_PARTS) {
            const u32 byte = (first + part) * K_STEP_BYTES;
            if (K_STEPS % DIM_PARTS != 0 && byte >= HEAD_BYTES) break;
            u32 a[4];
            ldmatrix(a, shared_base() + keys_at + (key + lane() % 16) * LINE + byte + lane() / 16 * 16);
#pragma unroll
            for (u32 eight = 0; eight < OWN_EIGHTS; ++eight)
                multiply(scores[eight], a, QUERIES_AT + (query + 8 * eight) * LINE + byte, LINE);
        }
        float* own = shared_pointer<float>(SCORES_AT) + (part * QUERIES + query + 2 * lane_word()) * SCORES_STRIDE +
                     key + lane_row();
#pragma unroll
        for (u32 i = 0; i < 4 * OWN_EIGHTS; ++i)
            own[(i / 4 * 8 + i % 2) * SCORES_STRIDE + i / 2 % 2 * 8] = scores[i / 4][i % 4];
    }

    DEVICE void weigh(Window window, float scale) {
        const auto key = [](u32 i) { return int(i * LANES + threadIdx.x % LANES); };
        const auto is_seen = [&](u32 i) { return key(i) >= window.first && key(i) < min(window.end, int(KEYS)); };
        const float* all = shared_pointer<float>(SCORES_AT) + own_query() * SCORES_STRIDE;
        const float old_maximum = maximum;
        float scores[LANE_KEYS] = {};
#pragma unroll
        for (u32 i = 0; i < LANE_KEYS; ++i) {
#pragma unroll
            for (u32 part = 0; part < DIM_PARTS; ++part)
                scores[i] += all[part * QUERIES * SCORES_STRIDE + key(i) % KEYS];
            scores[i] *= scale * LOG2_E;
            maximum = fmaxf(maximum, is_seen(i) ? scores[i] : LOWEST);
        }
#pragma unroll
        for (u32 distance = LANES / 2; distance > 0; distance /= 2)
            maximum = fmaxf(maximum, __shfl_xor_sync(ALL_LANES, maximum, distance));
        const float rescale = fast_exp2(old_maximum - maximum);
        if (threadIdx.x % LANES == 0) shared_pointer<float>(RESCALES_AT)[own_query()] = rescale;
        total *= rescale;
        u8* weights = shared_pointer<u8>(WEIGHTS_AT + own_query() * WEIGHTS_LINE);
#pragma unroll
        for (u32 i = 0; i < LANE_KEYS; ++i) {
            const float weight = is_seen(i) ? fast_exp2(scores[i] - maximum) : 0;
            total += weight;
            if (key(i) >= int(KEYS)) break;
            if (STORED == F32) reinterpret_cast<float*>(weights)[key(i)] = weight;
            else reinterpret_cast<u16*>(weights)[key(i)] = u16(pack_halves(STORED, weight, 0));
        }
    }

    // 16 numbers of one K step's worth of values, from byte `at` on, with the tokens along the K step.
    DEVICE static void load_values(u32 (&a)[4], u32 at) {
        if constexpr (STORED == F32) {
#pragma unroll
            for (u32 i = 0; i < 4; ++i)
                a[i] = shared_pointer<u32>(at + (lane_word() + i / 2 * 4) * LINE)[lane_row() + i % 2 * 8];
        } else {
            ldmatrix_trans(a, shared_base() + at + (lane() / 16 * 8 + lane() % 8) * LINE + lane() / 8 % 2 * 16);
        }
    }

    DEVICE void add_values(u32 values_at) {
        constexpr u32 K_STEP_KEYS = K_STEP_BYTES / bytes_of(STORED);
#pragma unroll
        for (u32 tile = 0; tile < DIM_TILES; ++tile) {
            const u32 dim = 16 * (tile * WARPS + warp());
            if (DIM % (16 * WARPS) != 0 && dim >= DIM) break;
#pragma unroll
            for (u32 i = 0; i < 4 * EIGHTS; ++i)
                sums[tile][i / 4][i % 4] *= shared_pointer<float>(RESCALES_AT)[i / 4 * 8 + 2 * lane_word() + i % 2];
#pragma unroll
            for (u32 k_step = 0; k_step < KEYS / K_STEP_KEYS; ++k_step) {
                u32 a[4];
                load_values(a, values_at + k_step * K_STEP_KEYS * LINE + dim * bytes_of(STORED));
#pragma unroll
                for (u32 eight = 0; eight < EIGHTS; ++eight)
                    multiply(sums[tile][eight], a, WEIGHTS_AT + 8 * eight * WEIGHTS_LINE + k_step * K_STEP_BYTES,
                             WEIGHTS_LINE);
            }
        }
    }
};
