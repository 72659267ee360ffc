// The product of many rows with a matrix.
//
// A block's warps lie ACROSS the outputs, DOWN the rows and ALONG the inputs. Each has WARP_TILES tiles by WARP_EIGHTS
// eights of rows. Both operands pass through a ring of STAGES stages of STAGE_SLABS slabs each, in the order that they
// have in memory. The first weights are fetched while the earlier kernels still run.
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

DEVICE void multiply_fragment(Sums& sums, u32 stage_at, u32 fragment) {
    const u32 tiles_at = stage_at + across() * WARP_TILES * TILE_BYTES + fragment * FRAGMENT_BYTES + lane() * 16;
    const u32 eights_at =
        shared_base() + stage_at + EIGHTS_AT + (down() * WARP_EIGHTS + lane() / 16) * EIGHT_BYTES + lane() % 16 * 16;
#pragma unroll
    for (int slab = 0; slab < FRAGMENT_SLABS; ++slab) {
        u32 a[WARP_TILES][4], b[4];
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; ++tile)
            unpack<STORED>(a[tile], *shared_pointer<uint4>(tiles_at + tile * TILE_BYTES), slab);
#pragma unroll
        for (int eight = 0; eight < WARP_EIGHTS; eight += 2) {
            load_matrices(b, eights_at + eight * EIGHT_BYTES + (fragment * FRAGMENT_SLABS + slab) * 8 * SLAB_BYTES);
#pragma unroll
            for (int tile = 0; tile < WARP_TILES; ++tile) {
                multiply_slab<OPERAND>(sums[tile][eight], a[tile], b[0], b[1]);
                multiply_slab<OPERAND>(sums[tile][eight + 1], a[tile], b[2], b[3]);
            }
        }
    }
}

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
            product.finish(first_row + row, first_tile, four, [&](u32 output) {
                float4 total = load4(all + row * SUMS_STRIDE + output);
#pragma unroll
                for (u32 i = 1; i < ALONG; ++i)
                    total = total + load4(all + (i * 8 * EIGHTS + row) * SUMS_STRIDE + output);
                return total;
            });
        }
    }
}

// Blocks that share weights are neighbours, so that those are read from memory once.
SHARING_KERNEL(THREADS, 2) multiply_tiles(Product product) {
    let_next_start();
    const u32 first_row = blockIdx.x * 8 * EIGHTS, first_tile = blockIdx.y * TILES, fragments = product.pack.fragments;
    const Strips<TILES, TILE_BYTES> weights = {product.pack.tile(first_tile), fragments * FRAGMENT_BYTES,
                                               product.pack.tiles - first_tile};
    const Strips<EIGHTS, EIGHT_BYTES> rows = {product.operand + u64(first_row) * product.row_bytes(),
                                              8 * product.row_bytes(), (product.rows - first_row + 7) / 8};
    const u32 steps = (fragments + FRAGMENTS - 1) / FRAGMENTS;
    for (u32 step = 0; step < min(u32(STAGES - 1), steps); ++step)
        weights.fetch(shared_base() + step * STAGE_BYTES, step);
    if (gridDim.x == 1 && threadIdx.x < min(TILES, weights.count)) {
        product.prefetch_tile(first_tile + threadIdx.x, (STAGES - 1) * TILE_BYTES,
                              (STAGES - 1) * TILE_BYTES + AHEAD_BYTES / TILES);
    }

    await_earlier();
    for (u32 step = 0; step < STAGES - 1; ++step) {
        if (step < steps) rows.fetch(shared_base() + step * STAGE_BYTES + EIGHTS_AT, step);
        commit_copies();
    }
    Sums sums = {};
    for (u32 step = 0, stage_at = 0, free_at = (STAGES - 1) * STAGE_BYTES; step < steps; ++step) {
        await_copies<STAGES - 2>();
        __syncthreads();  // this stage has landed, and every warp has left the one before it
        if (const u32 later = step + STAGES - 1; later < steps) {
            weights.fetch(shared_base() + free_at, later);
            rows.fetch(shared_base() + free_at + EIGHTS_AT, later);
        }
        commit_copies();
#pragma unroll
        for (u32 i = 0; i < FRAGMENTS; i += ALONG) {
            if (WHOLE_STAGES || step * FRAGMENTS + i + along() < fragments)
                multiply_fragment(sums, stage_at, i + along());
        }
        free_at = stage_at;
        stage_at = stage_at == (STAGES - 1) * STAGE_BYTES ? 0 : stage_at + STAGE_BYTES;
    }
    __syncthreads();
    write_out(product, sums, first_row, first_tile);
}
