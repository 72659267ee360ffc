// What the two products of many rows share: a block's shape, the way in of its operands, and the way out of its sums.
//
// A block's warps lie ACROSS the outputs, DOWN the rows and ALONG the inputs. Each has WARP_TILES tiles by WARP_EIGHTS
// eights of rows. Both operands pass through a ring of STAGES stages of STAGE_SLABS slabs each, in the order that they
// have in memory. The first weights are fetched while the earlier kernels still run.
#pragma once
#include "product_ends.cuh"

constexpr u32 THREADS = 32 * ACROSS * DOWN * ALONG;
constexpr u32 TILES = ACROSS * WARP_TILES, EIGHTS = DOWN * WARP_EIGHTS, FRAGMENTS = STAGE_SLABS / FRAGMENT_SLABS;
// Of one stage: a tile's bytes, an eight's, where the eights start, and all.
constexpr u32 TILE_BYTES = FRAGMENTS * FRAGMENT_BYTES, EIGHT_BYTES = 8 * STAGE_SLABS * SLAB_BYTES;
constexpr u32 EIGHTS_AT = TILES * TILE_BYTES, STAGE_BYTES = EIGHTS_AT + EIGHTS * EIGHT_BYTES;
// At the end the sums take the ring's place, as [ALONG][rows][SUMS_STRIDE]. The padding spreads them over the banks.
constexpr u32 SUMS_STRIDE = TILES * TILE_OUTPUTS + 4;
static_assert(ALONG * 8 * EIGHTS * SUMS_STRIDE * sizeof(float) <= STAGES * STAGE_BYTES);
static_assert(FRAGMENTS % ALONG == 0 && WARP_EIGHTS % 2 == 0);

// Whether a matrix's inputs always end with a stage.
constexpr bool WHOLE_STAGES = UNIT_FRAGMENTS % FRAGMENTS == 0;

// COUNT strips of memory, tiles or eights of rows, of which a stage takes BYTES each. Those past `count` are left out:
// whatever stands in their place reaches only sums that are not written.
template <u32 COUNT, u32 BYTES>
struct Strips {
    static_assert(COUNT * BYTES % (16 * THREADS) == 0);
    const u8* first;
    u32 len, count;

    DEVICE void fetch(u32 shared, u32 step) const {
#pragma unroll
        for (u32 round = 0; round < COUNT * BYTES; round += 16 * THREADS) {
            const u32 at = round + 16 * threadIdx.x, strip = at / BYTES, byte = step * BYTES + at % BYTES;
            if (strip < count && (WHOLE_STAGES || byte < len)) copy_async(shared + at, first + (strip * len + byte));
        }
    }
};

using Sums = float[WARP_TILES][WARP_EIGHTS][4];

DEVICE u32 across() { return warp() % ACROSS; }
DEVICE u32 down() { return warp() / ACROSS % DOWN; }
DEVICE u32 along() { return ALONG == 1 ? 0 : warp() / (ACROSS * DOWN); }

// A block's operands, on their way through the ring AHEAD steps before their use. Blocks that share weights are
// neighbours, so that those are read from memory once.
template <u32 AHEAD>
class Feed {
    Strips<TILES, TILE_BYTES> weights;
    Strips<EIGHTS, EIGHT_BYTES> rows;

public:
    const u32 steps;

    DEVICE static u32 first_row() { return blockIdx.x * 8 * EIGHTS; }
    DEVICE static u32 first_tile() { return blockIdx.y * TILES; }
    DEVICE static u32 stage_at(u32 step) { return step % STAGES * STAGE_BYTES; }

    // It awaits the earlier kernels.
    DEVICE explicit Feed(const Product& product)
        : weights{product.pack.tile(first_tile()), product.pack.fragments * FRAGMENT_BYTES,
                  product.pack.tiles - first_tile()},
          rows{product.operand + u64(first_row()) * product.row_bytes(), 8 * product.row_bytes(),
               (product.rows - first_row() + 7) / 8},
          steps((product.pack.fragments + FRAGMENTS - 1) / FRAGMENTS) {
#pragma unroll 1
        for (u32 step = 0; step < min(AHEAD, steps); ++step) weights.fetch(shared_base() + stage_at(step), step);
        if (gridDim.x == 1 && threadIdx.x < min(TILES, weights.count)) {
            product.prefetch_tile(first_tile() + threadIdx.x, AHEAD * TILE_BYTES,
                                  AHEAD * TILE_BYTES + AHEAD_BYTES / TILES);
        }
        await_earlier();
#pragma unroll 1
        for (u32 step = 0; step < AHEAD; ++step) {
            if (step < steps) rows.fetch(shared_base() + stage_at(step) + EIGHTS_AT, step);
            commit_copies();
        }
    }

    // Every warp must be done with step `step + AHEAD − STAGES`.
    DEVICE void refill(u32 step) const {
        if (const u32 later = step + AHEAD; later < steps) {
            weights.fetch(shared_base() + stage_at(later), later);
            rows.fetch(shared_base() + stage_at(later) + EIGHTS_AT, later);
        }
        commit_copies();
    }
};

DEVICE void write_out(const Product& product, const Sums& sums, u32 first_row, u32 first_tile) {
    float* all = shared_pointer<float>(0);
    float* own = all + (8 * (along() * EIGHTS + down() * WARP_EIGHTS) + 2 * lane_word()) * SUMS_STRIDE +
                 across() * WARP_TILES * TILE_OUTPUTS + lane_row();
#pragma unroll
    for (int tile = 0; tile < WARP_TILES; ++tile) {
#pragma unroll
        for (int i = 0; i < 4 * WARP_EIGHTS; ++i)
            own[(i / 4 * 8 + i % 2) * SUMS_STRIDE + tile * TILE_OUTPUTS + i / 2 % 2 * 8] = sums[tile][i / 4][i % 4];
    }
    __syncthreads();
    // A warp writes 4 fours of each of 8 rows, which fills whole sectors whether the rows are tiled or not.
    const u32 fours = TILES << product.log_fours();
    for (u32 row = threadIdx.x % 8; row < min(8 * EIGHTS, product.rows - first_row); row += 8) {
        for (u32 four = threadIdx.x / 8; four < fours; four += THREADS / 8) {
            Ending(product, first_row + row, first_tile, four).write([&](u32 output) {
                float4 total = load4(all + row * SUMS_STRIDE + output);
#pragma unroll
                for (u32 i = 1; i < ALONG; ++i)
                    total = total + load4(all + (i * 8 * EIGHTS + row) * SUMS_STRIDE + output);
                return total;
            });
        }
    }
}
