// Sums votes[row, column] = Σ fitness·a[row]·b[column] over pairs, as an int8 GEMM whose K dimension is the
// antithetic pairs. The noise is made in registers where the tensor cores need it, and never touches memory.
#include "noise.cuh"
#include "ptx.cuh"

constexpr int WARPS = 4;

// Up to 64 × 64 weights of one tensor. A gain or a bias is one column whose `b` is 1.
struct VoteTile {
    u32 at;      // The offset of its first weight.
    u32 stride;  // The weights from one row to the next.
    u32 rows, columns;
    u32 a, b;  // Where the values for its first row and its first column lie in a pair's noise.
};

// Transposes four pairs' values of four channels into four channels' values of four pairs.
DEVICE void transpose(u32* channels, const u32 (&pairs)[4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const u32 low = interleaved(pairs[0], pairs[1], half), high = interleaved(pairs[2], pairs[3], half);
        channels[2 * half] = __byte_perm(low, high, 0x5410);
        channels[2 * half + 1] = __byte_perm(low, high, 0x7632);
    }
}

// Makes the eight noise values from `index` on, for four pairs: a word has one value of each pair, times that pair's
// byte of `factors`.
DEVICE void make_operand(u32 (&channels)[8], u64 seed, u32 first_pair, u32 index, u32 factors) {
    u32 low[4], high[4];
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
        const u64 bits = noise_bits(seed, first_pair + pair, index);
        low[pair] = noise_values(u32(bits), i8(factors >> 8 * pair));
        high[pair] = noise_values(u32(bits >> 32), i8(factors >> 8 * pair));
    }
    transpose(channels, low);
    transpose(channels + 4, high);
}

// Split-K: block (x, y) adds tile x's votes from every gridDim.y-th run of 128 pairs, and each of its warps takes a K
// step of 32 of those. `fitness` is a byte a pair, padded with zeros to `pairs`, a multiple of 32. A pair adds at most
// 3,844, so the host gives a block at most 2¹⁹ of them.
KERNEL(32 * WARPS)
sum_votes(u64* votes, const VoteTile* tiles, const u32* fitness, u64 seed, u32 first_pair, u32 pairs) {
    constexpr u32 ONES = 0x01010101;
    __shared__ int totals[128][32];  // [accumulator][lane]
    for (int i = warp(); i < 128; i += WARPS) totals[i][lane()] = 0;
    __syncthreads();

    // The tile takes 4 × 8 `mma`s. Quad q makes the noise of rows and columns 8q..8q+7, which serve as rows q and q + 8
    // of each of the four A operands, and as column q of each of the eight B operands.
    const VoteTile tile = tiles[blockIdx.x];
    int sums[4][8][4] = {};
    for (u32 k = 32 * (WARPS * blockIdx.y + warp()); k < pairs; k += 32 * WARPS * gridDim.y) {
        u32 a[2][8], b[2][8];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 pair = k + 16 * half + 4 * (lane() % 4);
            make_operand(a[half], seed, first_pair + pair, tile.a + lane() / 4 * 8, fitness[pair / 4]);
            make_operand(b[half], seed, first_pair + pair, tile.b + lane() / 4 * 8, ONES);
            if (tile.columns == 1) b[half][0] = ONES;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 rows[4] = {a[0][2 * i], a[0][2 * i + 1], a[1][2 * i], a[1][2 * i + 1]};
#pragma unroll
            for (int j = 0; j < 8; ++j) mma_int8(sums[i][j], rows, b[0][j], b[1][j]);
        }
    }
#pragma unroll
    for (int i = 0; i < 128; ++i) atomicAdd(&totals[i][lane()], sums[i / 32][i / 4 % 8][i % 4]);
    __syncthreads();

    // The epilogue undoes the fragment layout, so that neighbouring threads add to neighbouring votes.
    for (u32 i = threadIdx.x; i < 64 * 64; i += 32 * WARPS) {
        const u32 row = i / 64, column = i % 64;
        const int total =
            totals[row % 8 / 2 * 32 + column % 8 * 4 + row % 2 * 2 + column / 8 % 2][row / 8 * 4 + column / 16];
        if (row < tile.rows && column < tile.columns)
            atomicAdd(&votes[tile.at + row * tile.stride + column], u64(i64(total)));
    }
}
