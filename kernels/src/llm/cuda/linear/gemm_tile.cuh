// A GEMM block's tile, its pipeline of operands, and the way out of its accumulators.
//
// M counts rows (tokens), N outputs and K inputs. A block has WARPS_M × WARPS_N × WARPS_K warps, and each warp has
// WARP_TILES tiles of 16 outputs by WARP_EIGHTS eights of rows. The weights are the tall operand of each `mma`, so a
// small batch wastes little. Both operands pass through STAGES stages of STAGE_K_STEPS K steps each, in the order that
// they have in memory. The first weights are fetched while the earlier kernels still run. The mbarriers lie after the
// stages.
#pragma once
#include "epilogue.cuh"

constexpr u32 THREADS = 32 * WARPS_N * WARPS_M * WARPS_K;
constexpr u32 TILES = WARPS_N * WARP_TILES, EIGHTS = WARPS_M * WARP_EIGHTS,
              FRAGMENTS = STAGE_K_STEPS / FRAGMENT_K_STEPS;
// Of one stage: a tile's bytes, an eight's, where the eights start, and all.
constexpr u32 TILE_BYTES = FRAGMENTS * FRAGMENT_BYTES, EIGHT_BYTES = 8 * STAGE_K_STEPS * K_STEP_BYTES;
constexpr u32 EIGHTS_AT = TILES * TILE_BYTES, STAGE_BYTES = EIGHTS_AT + EIGHTS * EIGHT_BYTES;
// At the end the sums take the stages' place, as [WARPS_K][rows][SUMS_STRIDE]. The padding spreads them over the banks.
constexpr u32 SUMS_STRIDE = TILES * TILE_OUTPUTS + 4;
static_assert(WARPS_K * 8 * EIGHTS * SUMS_STRIDE * sizeof(float) <= STAGES * STAGE_BYTES);
static_assert(FRAGMENTS % WARPS_K == 0 && WARP_EIGHTS % 2 == 0 && (TILES & (TILES - 1)) == 0);

// A prompt's tiles have so many strips that starting a bulk copy for each would hold up the tensor cores.
#define USES_TMA (HAS_WGMMA && WARPS_M * WARP_EIGHTS <= 4)

// Whether a matrix's inputs always end with a stage.
constexpr bool WHOLE_STAGES = UNIT_FRAGMENTS % FRAGMENTS == 0;

// COUNT strips of memory, tiles or eights of rows, of which a stage takes BYTES each. Those past `count` are left out:
// whatever stands in their place reaches only sums that are not written.
template <u32 COUNT, u32 BYTES>
struct Strips {
    static_assert(COUNT * BYTES % (16 * THREADS) == 0);
    const u8* first;
    u32 stride, len, count;

    DEVICE u32 arrivals() const { return min(count, COUNT); }

    // TMA tells `barrier` of each strip.
    DEVICE void fetch(u32 shared, u32 step, u32 barrier, bool is_read_once) const {
#if USES_TMA
        const u32 bytes = WHOLE_STAGES ? BYTES : min(BYTES, len - step * BYTES);
#pragma unroll
        for (u32 round = 0; round < COUNT; round += THREADS / 32) {
            const u32 strip = round + warp();
            if (strip >= arrivals()) break;
            const u8* from = first + (strip * stride + step * BYTES);
            if (is_read_once) tma_load_evict_first(shared + strip * BYTES, from, bytes, barrier, lane() == 0);
            else tma_load(shared + strip * BYTES, from, bytes, barrier, lane() == 0);
        }
#else
#pragma unroll
        for (u32 round = 0; round < COUNT * BYTES; round += 16 * THREADS) {
            const u32 at = round + 16 * threadIdx.x, strip = at / BYTES, byte = step * BYTES + at % BYTES;
            if (strip < count && (WHOLE_STAGES || byte < len)) cp_async(shared + at, first + (strip * stride + byte));
        }
#endif
    }
};

using Accumulators = float[WARP_TILES][WARP_EIGHTS][4];

DEVICE u32 warp_n() { return warp() % WARPS_N; }
DEVICE u32 warp_m() { return warp() / WARPS_N % WARPS_M; }
DEVICE u32 warp_k() { return WARPS_K == 1 ? 0 : warp() / (WARPS_N * WARPS_M); }

// What a block works on. Blocks that share weights are neighbours, so that those are read from memory once.
struct BlockTile {
    u32 first_row, first_tile, k_split, first_fragment, fragments;

    DEVICE explicit BlockTile(const Gemm& gemm)
        : first_row(blockIdx.x / gemm.k_splits * 8 * EIGHTS),
          first_tile(blockIdx.y * TILES),
          k_split(blockIdx.x % gemm.k_splits) {
        const u32 steps = (gemm.weights.fragments + FRAGMENTS - 1) / FRAGMENTS;
        const auto start = [&](u32 k_split) { return steps * k_split / gemm.k_splits * FRAGMENTS; };
        first_fragment = start(k_split), fragments = min(start(k_split + 1), gemm.weights.fragments) - first_fragment;
    }
};

// A block's operands, on their way through the stages AHEAD steps before their use.
template <u32 AHEAD>
class Pipeline {
    static constexpr u32 EIGHT_FRAGMENT_BYTES = EIGHT_BYTES / FRAGMENTS;
    Strips<TILES, TILE_BYTES> weights;
    Strips<EIGHTS, EIGHT_BYTES> rows;
    bool has_all_rows;

    DEVICE static u32 barrier(u32 step) { return shared_base() + STAGES * STAGE_BYTES + step % STAGES * 8; }

    DEVICE void fetch_weights(u32 step) const {
        if (step < steps) weights.fetch(shared_base() + stage_at(step), step, barrier(step), has_all_rows);
    }

    DEVICE void fetch_rows(u32 step) const {
        if (step < steps) rows.fetch(shared_base() + stage_at(step) + EIGHTS_AT, step, barrier(step), false);
        if (!USES_TMA) cp_async_commit();
    }

public:
    const u32 steps;

    DEVICE static u32 stage_at(u32 step) { return step % STAGES * STAGE_BYTES; }

    // It awaits the earlier kernels.
    DEVICE Pipeline(const Gemm& gemm, const BlockTile& block)
        : weights{gemm.weights.tile(block.first_tile) + block.first_fragment * FRAGMENT_BYTES,
                  gemm.weights.fragments * FRAGMENT_BYTES, block.fragments * FRAGMENT_BYTES,
                  gemm.weights.tiles - block.first_tile},
          rows{gemm.operand + u64(block.first_row) * gemm.row_bytes() + block.first_fragment * EIGHT_FRAGMENT_BYTES,
               8 * gemm.row_bytes(), block.fragments * EIGHT_FRAGMENT_BYTES, (gemm.rows - block.first_row + 7) / 8},
          has_all_rows(gemm.rows <= 8 * EIGHTS),
          steps((block.fragments + FRAGMENTS - 1) / FRAGMENTS) {
#if USES_TMA
        if (threadIdx.x < STAGES) mbarrier_init(barrier(threadIdx.x), weights.arrivals() + rows.arrivals());
        __syncthreads();
#endif
#pragma unroll 1
        for (u32 step = 0; step < AHEAD; ++step) fetch_weights(step);
        pdl_wait();
#pragma unroll 1
        for (u32 step = 0; step < AHEAD; ++step) fetch_rows(step);
    }

    // Returns when a step's stage has landed, and every warp has come this far.
    DEVICE void await(u32 step) const {
#if USES_TMA
        mbarrier_wait(barrier(step), step / STAGES % 2);
#else
        cp_async_wait_fenced<AHEAD - 1>();
#endif
        __syncthreads();
    }

    // Every warp must be done with step `step + AHEAD − STAGES`.
    DEVICE void refill(u32 step) const { fetch_weights(step + AHEAD), fetch_rows(step + AHEAD); }
};

DEVICE void run_epilogue(const Gemm& gemm, const Accumulators& sums, const BlockTile& block) {
    float* all = shared_pointer<float>(0);
    float* own = all + (8 * (warp_k() * EIGHTS + warp_m() * WARP_EIGHTS) + 2 * lane_word()) * SUMS_STRIDE +
                 warp_n() * WARP_TILES * TILE_OUTPUTS + lane_row();
#pragma unroll
    for (int tile = 0; tile < WARP_TILES; ++tile) {
#pragma unroll
        for (int i = 0; i < 4 * WARP_EIGHTS; ++i)
            own[(i / 4 * 8 + i % 2) * SUMS_STRIDE + tile * TILE_OUTPUTS + i / 2 % 2 * 8] = sums[tile][i / 4][i % 4];
    }
    __syncthreads();
    // A warp writes 4 vectors of each of 8 rows, which fills whole sectors whether the rows are tiled or not. If there
    // are more subwarps of 8 lanes than vectors, they share out the eights.
    constexpr u32 SUBWARPS = THREADS / 8, EACH = 4 * TILES * EIGHTS / SUBWARPS,
                  COUNT = EACH > 4   ? 4
                          : EACH > 1 ? EACH
                                     : 1;
    const u32 vectors = TILES << gemm.log_vectors(), apart = 8 * max(SUBWARPS / TILES >> gemm.log_vectors(), 1u);
    const u32 rows = min(8 * EIGHTS, gemm.rows - block.first_row), subwarp = threadIdx.x / 8;
#pragma unroll 1
    for (u32 vector = subwarp & (vectors - 1); vector < vectors; vector += SUBWARPS) {
        Epilogue<COUNT> epilogue(gemm, block.first_tile, vector, block.k_split == 0);
        u32 row = 8 * (subwarp / TILES >> gemm.log_vectors()) + threadIdx.x % 8;
#pragma unroll 1
        for (u32 left = (rows + apart - 1 - min(row, rows)) / apart; row < rows; row += COUNT * apart, left -= COUNT) {
            epilogue.select_rows(block.k_split * gemm.rows + block.first_row + row, apart, left);
            epilogue.write([&](u32 index, u32 output) {
                const float* first = all + (row + (index < left ? index * apart : 0)) * SUMS_STRIDE + output;
                float4 total = load4(first);
#pragma unroll
                for (u32 i = 1; i < WARPS_K; ++i) total = total + load4(first + i * 8 * EIGHTS * SUMS_STRIDE);
                return total;
            });
        }
    }
}
