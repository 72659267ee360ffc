// A persistent, warp-specialised GEMM on Hopper, for prefill and for large batches.
//
// A block takes tiles of BLOCK_M rows by BLOCK_N outputs in turn. Its producer warp keeps STAGES stages filled by TMA,
// and runs on into the next tile during an epilogue. Each consumer warp has 16 outputs: their weights go through its
// registers as `wgmma`'s A operand, where int8 is widened, and all the rows are the B operand, in shared memory. In
// tuning, the producer's three neighbours hash each tile's noise while the consumers multiply.
//
// K is never split, so an output's bits depend neither on the other rows nor on the size of the tile.
#include "epilogue.cuh"

constexpr u32 CONSUMER_WARPS = BLOCK_N / TILE_OUTPUTS, THREADS = 32 * CONSUMER_WARPS + 128, EIGHTS = BLOCK_M / 8;
constexpr u32 STAGE_K_STEPS = 4;
// Of one stage: the bytes of a warp's weights, those of an eight of rows, where the rows start, and all.
constexpr u32 TILE_BYTES = STAGE_K_STEPS / FRAGMENT_K_STEPS * FRAGMENT_BYTES;
constexpr u32 EIGHT_BYTES = 8 * STAGE_K_STEPS * K_STEP_BYTES;
constexpr u32 ROWS_AT = CONSUMER_WARPS * TILE_BYTES, STAGE_BYTES = ROWS_AT + EIGHTS * EIGHT_BYTES;
// After the stages lie the rounds of noise for each consumer warp, the rows' projections, and then the mbarriers.
constexpr u32 ROUNDS = BLOCK_M / ROUND_ROWS, NOISE_WARPS = 3;
constexpr u32 NOISE_AT = STAGES * STAGE_BYTES, PROJECTIONS_AT = NOISE_AT + CONSUMER_WARPS * ROUNDS * ROUND_BYTES;
constexpr u32 BARRIERS_AT = PROJECTIONS_AT + BLOCK_M * sizeof(float);
// Tiles are taken down a band of this many rows before the next outputs, so that the band stays in L2.
constexpr u32 BAND_ROWS = 2048;
static_assert(OPERAND != F32 && CONSUMER_WARPS % 4 == 0 && UNIT_FRAGMENTS % STAGE_K_STEPS == 0);

using Accumulators = float[EIGHTS][4];
using Fragments = u32[STAGE_K_STEPS][4];

// A stage, and the phase of its mbarriers in the current round of the pipeline.
struct Stage {
    u32 index = 0, phase = 0;

    DEVICE u32 at() const { return index * STAGE_BYTES; }
    DEVICE u32 full() const { return shared_base() + BARRIERS_AT + 16 * index; }
    DEVICE u32 empty() const { return full() + 8; }

    DEVICE void advance() {
        if (++index == STAGES) index = 0, phase ^= 1;
    }
};

// The noise has a pair of mbarriers after those of the stages, with one phase for each tile. Every thread arrives.
DEVICE u32 noise_full() { return Stage{STAGES}.full(); }
DEVICE u32 noise_empty() { return Stage{STAGES}.empty(); }
DEVICE u32 rounds_at(u32 consumer) { return NOISE_AT + consumer * ROUNDS * ROUND_BYTES; }

struct BlockTile {
    u32 first_row, first_tile;

    DEVICE static u32 row_blocks(const Gemm& gemm) { return (gemm.rows + BLOCK_M - 1) / BLOCK_M; }
    DEVICE static u32 output_blocks(const Gemm& gemm) {
        return (gemm.weights.tiles + CONSUMER_WARPS - 1) / CONSUMER_WARPS;
    }
    DEVICE static u32 count(const Gemm& gemm) { return row_blocks(gemm) * output_blocks(gemm); }

    DEVICE BlockTile(const Gemm& gemm, u32 index) {
        constexpr u32 BAND = BAND_ROWS / BLOCK_M;
        const u32 band_tiles = BAND * output_blocks(gemm), first = index / band_tiles * BAND;
        const u32 height = min(BAND, row_blocks(gemm) - first), within = index % band_tiles;
        first_row = (first + within % height) * BLOCK_M;
        first_tile = within / height * CONSUMER_WARPS;
    }
};

DEVICE u32 stages_in_k(const Gemm& gemm) { return gemm.weights.fragments * FRAGMENT_K_STEPS / STAGE_K_STEPS; }

// Both tensor maps count along K in 8-byte elements, and give zeros past their last tile or eight.
DEVICE void produce(const Gemm& gemm, const TensorMap& weights, const TensorMap& rows) {
    const auto load_weights = [&](const BlockTile& tile, u32 k, Stage stage) {
        tma_load_2d(shared_base() + stage.at(), weights, k * (TILE_BYTES / 8), tile.first_tile, ROWS_AT, stage.full(),
                    lane() == 0);
    };
    // The first weights are fetched while the earlier kernels still run.
    u32 early = min(u32(STAGES), stages_in_k(gemm));
    for (u32 k = 0; k < early; ++k) load_weights(BlockTile(gemm, blockIdx.x), k, {k});
    pdl_wait();
    Stage stage;
    for (u32 index = blockIdx.x; index < BlockTile::count(gemm); index += gridDim.x, early = 0) {
        const BlockTile tile(gemm, index);
        for (u32 k = 0; k < stages_in_k(gemm); ++k, stage.advance()) {
            mbarrier_wait(stage.empty(), stage.phase ^ 1);
            if (k >= early) load_weights(tile, k, stage);
            tma_load_2d(shared_base() + stage.at() + ROWS_AT, rows, k * (EIGHT_BYTES / 8), tile.first_row / 8,
                        EIGHTS * EIGHT_BYTES, stage.full(), lane() == 0);
        }
    }
}

// The noise warps share out the consumers. Lane l holds the key of the block's group l.
DEVICE void produce_noise(const Gemm& gemm, u32 noise_warp) {
    const Perturbation& perturbation = gemm.perturbation;
    pdl_wait();
    for (u32 index = blockIdx.x, phase = 0; index < BlockTile::count(gemm); index += gridDim.x, phase ^= 1) {
        const BlockTile block(gemm, index);
        const auto own_row = [&](u32 round) {
            return min(block.first_row + round * ROUND_ROWS + lane(), gemm.rows - 1);
        };
        const u64 key = perturbation.groups[min(2 * block.first_tile + lane(), 2 * gemm.weights.tiles - 1)].key;
        u64 next_stream = perturbation.rows[own_row(0)].stream;
        mbarrier_wait(noise_empty(), phase ^ 1);
#pragma unroll 1
        for (u32 round = 0; round < ROUNDS; ++round) {
            const u64 stream = next_stream;
            next_stream = perturbation.rows[own_row(round + 1)].stream;
            const float projection = load_activation(perturbation.projections + own_row(round));
#pragma unroll 1
            for (u32 consumer = (noise_warp + round) % NOISE_WARPS; consumer < CONSUMER_WARPS; consumer += NOISE_WARPS)
                write_noise_round(stream, __shfl_sync(ALL_LANES, key, 2 * consumer),
                                  __shfl_sync(ALL_LANES, key, 2 * consumer + 1),
                                  rounds_at(consumer) + round * ROUND_BYTES);
            if (noise_warp == 0) shared_pointer<float>(PROJECTIONS_AT)[round * ROUND_ROWS + lane()] = projection;
        }
        mbarrier_arrive(noise_full(), true);
    }
}

// Starts a stage's `wgmma`s. Those of the stage before may still run, so `fragments` must not be theirs.
DEVICE void start_stage(Accumulators& sums, Fragments& fragments, Stage stage) {
    mbarrier_wait(stage.full(), stage.phase);
    const u32 tile_at = stage.at() + warp() * TILE_BYTES + lane() * 16;
#pragma unroll
    for (u32 k_step = 0; k_step < STAGE_K_STEPS; ++k_step) {
        const uint4 fragment = *shared_pointer<uint4>(tile_at + k_step / FRAGMENT_K_STEPS * FRAGMENT_BYTES);
        unpack<STORED>(fragments[k_step], fragment, k_step % FRAGMENT_K_STEPS);
#pragma unroll
        for (u32& word : fragments[k_step]) fence_register(word);
    }
    wgmma_fence();
#pragma unroll
    for (u32 k_step = 0; k_step < STAGE_K_STEPS; ++k_step) {
        const u32 rows = shared_base() + stage.at() + ROWS_AT + k_step * 8 * K_STEP_BYTES;
        wgmma_float<OPERAND>(sums, fragments[k_step], u32(wgmma_descriptor(rows)) | u64(EIGHT_BYTES / 16) << 32);
    }
    wgmma_commit();
}

DEVICE void fence_accumulators(Accumulators& sums) {
#pragma unroll
    for (u32 i = 0; i < 4 * EIGHTS; ++i) fence_accumulator(sums[i / 4][i % 4]);
}

// A thread has outputs `lane_row()` and 8 more of its warp's tile, in rows `2 · lane_word()` and 1 more of each eight.
struct OutputPair {
    float scales[2], biases[2];

    DEVICE OutputPair(const Gemm& gemm, u32 tile) {
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            const u32 output = tile * TILE_OUTPUTS + 8 * half + lane_row();
            scales[half] = STORED == INT8 ? gemm.weights.scales[output] : 1;
            biases[half] = gemm.bias ? gemm.bias[output] : 0;
        }
    }

    DEVICE float value(const float (&sums)[4], u32 half, u32 row) const {
        return fmaf(sums[2 * half + row], scales[half], biases[half]);
    }
};

// Rows of f32. One store of a warp fills a sector in each of four rows.
DEVICE void store_plain(const Gemm& gemm, const Accumulators& sums, OutputPair outputs, u32 tile, u32 first_row) {
    const u32 column = tile * TILE_OUTPUTS + lane_row(), own_row = first_row + 2 * lane_word();
    // How many of the rows from `own_row` on to store, for each of the two outputs.
    const int rows[2] = {column < gemm.out.width ? int(gemm.rows - own_row) : 0,
                         column + 8 < gemm.out.width ? int(gemm.rows - own_row) : 0};
    u8* first = gemm.out.start + u64(own_row) * gemm.out.row_bytes + column * sizeof(float);
#pragma unroll
    for (u32 i = 0; i < 2 * EIGHTS; ++i) {
        const int row = i / 2 * 8 + i % 2;
        float* at = reinterpret_cast<float*>(first + u64(row) * gemm.out.row_bytes);
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            if (row < rows[half]) at[8 * half] = outputs.value(sums[i / 2], half, i % 2);
        }
    }
}

// SiLU or GELU of the gate, times the other output, as the next GEMM's operand. A warp's 8 results for an eight of rows
// are one core matrix, once they are transposed.
DEVICE void store_gated(const Gemm& gemm, const Accumulators& sums, OutputPair outputs, u32 tile, u32 first_row) {
    const bool is_gelu = gemm.activation.function == GELU_TANH, is_padding = 8 * tile + lane_row() >= gemm.out.width;
    // Both are x · sigmoid(x · (linear + cubic · x²)). These are in powers of two, and negated.
    const float linear = -LOG2_E * (is_gelu ? ROOT_8_OVER_PI : 1), cubic = is_gelu ? linear * GELU_CUBIC : 0;
    u8* first = gemm.out.place(first_row, 8 * tile) + 4 * lane();
#pragma unroll
    for (u32 eight = 0; eight < EIGHTS; ++eight) {
        const auto gated = [&](u32 row) {
            const float x = outputs.value(sums[eight], 0, row);
            const float sigmoid = fast_reciprocal(1 + fast_exp2(x * fmaf(x * x, cubic, linear)));
            return x * sigmoid * outputs.value(sums[eight], 1, row);
        };
        const u32 pair = movmatrix_trans(is_padding ? 0 : pack_halves(OPERAND, gated(0), gated(1)));
        if (first_row + 8 * eight < gemm.rows)
            *reinterpret_cast<u32*>(first + u64(8 * eight) * gemm.out.row_bytes) = pair;
    }
}

DEVICE void consume(const Gemm& gemm) {
    pdl_wait();
    Stage stage;
    for (u32 index = blockIdx.x, phase = 0; index < BlockTile::count(gemm); index += gridDim.x, phase ^= 1) {
        const BlockTile block(gemm, index);
        // The epilogue's constants are read now, so that it does not wait for them.
        const u32 tile = block.first_tile + warp(), real_tile = min(tile, gemm.weights.tiles - 1);
        const OutputPair outputs(gemm, real_tile);
        const OutputNoise noise(gemm.perturbation, gemm.weights, real_tile);

        Accumulators sums = {};
        Fragments even, odd;
        u32 k = 0, in_use = 0;
        // Once a stage has started, the one before it is free.
        const auto multiply = [&](Fragments& fragments) {
            start_stage(sums, fragments, stage);
            wgmma_wait<1>();
            mbarrier_arrive(in_use, k > 0 && lane() == 0);
            in_use = stage.empty();
            stage.advance();
            return ++k < stages_in_k(gemm);
        };
        fence_accumulators(sums);
        while (multiply(even) && multiply(odd)) {
        }
        wgmma_wait<0>();
        fence_accumulators(sums);
        mbarrier_arrive(in_use, lane() == 0);

        if (gemm.perturbation.groups) {
            mbarrier_wait(noise_full(), phase);
            noise.add_to(sums, rounds_at(warp()), PROJECTIONS_AT);
            mbarrier_arrive(noise_empty(), true);
        }
        if (tile != real_tile) continue;
        if (gemm.is_gated) store_gated(gemm, sums, outputs, tile, block.first_row);
        else store_plain(gemm, sums, outputs, tile, block.first_row);
    }
}

KERNEL(THREADS)
gemm_wgmma(Gemm gemm, const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap rows) {
    pdl_launch_dependents();
    if (threadIdx.x < STAGES) {
        const Stage stage = {threadIdx.x};
        mbarrier_init(stage.full(), 2);
        mbarrier_init(stage.empty(), CONSUMER_WARPS);
    } else if (threadIdx.x == STAGES) {
        mbarrier_init(noise_full(), 32 * NOISE_WARPS);
        mbarrier_init(noise_empty(), 32 * CONSUMER_WARPS);
    }
    __syncthreads();
    // The producer's warpgroup gives most of its registers to the consumers.
    if (u32(warp()) >= CONSUMER_WARPS) {
        release_registers<CONSUMER_WARPS == 8 ? 40 : 32>();
        if (warp() == CONSUMER_WARPS) produce(gemm, weights, rows);
        else if (gemm.perturbation.groups) produce_noise(gemm, warp() - CONSUMER_WARPS - 1);
    } else {
        claim_registers<CONSUMER_WARPS == 8 ? 232 : 160>();
        consume(gemm);
    }
}
