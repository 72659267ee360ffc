// What the two products of many rows share: a block's shape, the way in of its operands, and the way out of its sums.
//
// A block's warps lie ACROSS the outputs, DOWN the rows and ALONG the inputs. Each has WARP_TILES tiles by WARP_EIGHTS
// eights of rows. Both operands pass through a ring of STAGES stages of STAGE_SLABS slabs each, in the order that they
// have in memory. The first weights are fetched while the earlier kernels still run. After the ring lie its barriers.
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
static_assert(FRAGMENTS % ALONG == 0 && WARP_EIGHTS % 2 == 0 && (TILES & (TILES - 1)) == 0);

// A prompt's tiles have so many strips that starting a bulk copy for each would hold up the tensor cores.
#define IN_BULK (WARPGROUPS && DOWN * WARP_EIGHTS <= 4)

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

    // The copy engine tells `barrier` of each strip.
    DEVICE void fetch(u32 shared, u32 step, u32 barrier, bool is_read_once) const {
#if IN_BULK
        const u32 bytes = WHOLE_STAGES ? BYTES : min(BYTES, len - step * BYTES);
#pragma unroll
        for (u32 round = 0; round < COUNT; round += THREADS / 32) {
            const u32 strip = round + warp();
            if (strip >= arrivals()) break;
            const u8* from = first + (strip * stride + step * BYTES);
            if (is_read_once) copy_once(shared + strip * BYTES, from, bytes, barrier, lane() == 0);
            else copy_bulk(shared + strip * BYTES, from, bytes, barrier, lane() == 0);
        }
#else
#pragma unroll
        for (u32 round = 0; round < COUNT * BYTES; round += 16 * THREADS) {
            const u32 at = round + 16 * threadIdx.x, strip = at / BYTES, byte = step * BYTES + at % BYTES;
            if (strip < count && (WHOLE_STAGES || byte < len)) copy_async(shared + at, first + (strip * stride + byte));
        }
#endif
    }
};

using Sums = float[WARP_TILES][WARP_EIGHTS][4];

DEVICE u32 across() { return warp() % ACROSS; }
DEVICE u32 down() { return warp() / ACROSS % DOWN; }
DEVICE u32 along() { return ALONG == 1 ? 0 : warp() / (ACROSS * DOWN); }

// What a block works on. Blocks that share weights are neighbours, so that those are read from memory once.
struct Share {
    u32 first_row, first_tile, part, first_fragment, fragments;

    DEVICE explicit Share(const Product& product)
        : first_row(blockIdx.x / product.parts * 8 * EIGHTS),
          first_tile(blockIdx.y * TILES),
          part(blockIdx.x % product.parts) {
        const u32 steps = (product.pack.fragments + FRAGMENTS - 1) / FRAGMENTS;
        const auto start = [&](u32 part) { return steps * part / product.parts * FRAGMENTS; };
        first_fragment = start(part), fragments = min(start(part + 1), product.pack.fragments) - first_fragment;
    }
};

// A block's operands, on their way through the ring AHEAD steps before their use.
template <u32 AHEAD>
class Feed {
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
        if (!IN_BULK) commit_copies();
    }

public:
    const u32 steps;

    DEVICE static u32 stage_at(u32 step) { return step % STAGES * STAGE_BYTES; }

    // It awaits the earlier kernels.
    DEVICE Feed(const Product& product, const Share& share)
        : weights{product.pack.tile(share.first_tile) + share.first_fragment * FRAGMENT_BYTES,
                  product.pack.fragments * FRAGMENT_BYTES, share.fragments * FRAGMENT_BYTES,
                  product.pack.tiles - share.first_tile},
          rows{product.operand + u64(share.first_row) * product.row_bytes() +
                   share.first_fragment * EIGHT_FRAGMENT_BYTES,
               8 * product.row_bytes(), share.fragments * EIGHT_FRAGMENT_BYTES,
               (product.rows - share.first_row + 7) / 8},
          has_all_rows(product.rows <= 8 * EIGHTS),
          steps((share.fragments + FRAGMENTS - 1) / FRAGMENTS) {
#if IN_BULK
        if (threadIdx.x < STAGES) init_barrier(barrier(threadIdx.x), weights.arrivals() + rows.arrivals());
        __syncthreads();
#endif
#pragma unroll 1
        for (u32 step = 0; step < AHEAD; ++step) fetch_weights(step);
        await_earlier();
#pragma unroll 1
        for (u32 step = 0; step < AHEAD; ++step) fetch_rows(step);
    }

    // Returns when a step's stage has landed, and every warp has come this far.
    DEVICE void await(u32 step) const {
#if IN_BULK
        wait_for_phase(barrier(step), step / STAGES % 2);
#else
        wait_for_copies<AHEAD - 1>();
#endif
        __syncthreads();
    }

    // Every warp must be done with step `step + AHEAD − STAGES`.
    DEVICE void refill(u32 step) const { fetch_weights(step + AHEAD), fetch_rows(step + AHEAD); }
};

DEVICE void write_out(const Product& product, const Sums& sums, const Share& share) {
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
    // A warp writes 4 fours of each of 8 rows, which fills whole sectors whether the rows are tiled or not. If there
    // are more teams of 8 lanes than fours, they share out the eights.
    constexpr u32 TEAMS = THREADS / 8, EACH = 4 * TILES * EIGHTS / TEAMS, COUNT = EACH > 4 ? 4 : EACH > 1 ? EACH : 1;
    const u32 fours = TILES << product.log_fours(), apart = 8 * max(TEAMS / TILES >> product.log_fours(), 1u);
    const u32 rows = min(8 * EIGHTS, product.rows - share.first_row), team = threadIdx.x / 8;
#pragma unroll 1
    for (u32 four = team & (fours - 1); four < fours; four += TEAMS) {
        Ending<COUNT> ending(product, share.first_tile, four, share.part == 0);
        u32 row = 8 * (team / TILES >> product.log_fours()) + threadIdx.x % 8;
#pragma unroll 1
        for (u32 left = (rows + apart - 1 - min(row, rows)) / apart; row < rows; row += COUNT * apart, left -= COUNT) {
            ending.aim(share.part * product.rows + share.first_row + row, apart, left);
            ending.write([&](u32 index, u32 output) {
                const float* first = all + (row + (index < left ? index * apart : 0)) * SUMS_STRIDE + output;
                float4 total = load4(first);
#pragma unroll
                for (u32 i = 1; i < ALONG; ++i) total = total + load4(first + i * 8 * EIGHTS * SUMS_STRIDE);
                return total;
            });
        }
    }
}
