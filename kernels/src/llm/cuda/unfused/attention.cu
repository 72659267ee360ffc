// Rotary positions, the cache of keys and values in DTYPE, and attention over it.
#include "floats.cuh"
#include "pass.cuh"
#include "ring.cuh"

constexpr Dtype STORED = Dtype(DTYPE);

struct KvCache {
    Ring ring;
    Placement placement;
    const u64* frequencies;  // [pairs], in 2^-64 turns per position
    u32 pairs;
    float gain;
    u32 heads, head_dim;
};

// A head's numbers in a block, with their padding.
DEVICE u32 padded_dim(const KvCache& cache) { return (cache.head_dim + 15) / 16 * 16; }

// One head of the key at a position. Its value lies `BLOCK_TOKENS · padded_dim` numbers on.
DEVICE u8* key_at(const Pass& pass, const KvCache& cache, u32 table, u32 head, u64 position) {
    const u32 place = place_of(cache.ring, position), line = 2 * head * BLOCK_TOKENS + place % BLOCK_TOKENS;
    return layer_in_block(pass, table, cache.placement, place / BLOCK_TOKENS) +
           line * padded_dim(cache) * (STORED == F32 ? 4 : 2);
}

// Number `i` of a head that is rotated to `position`.
DEVICE float rotated(const KvCache& cache, const float* head, u32 i, u64 position) {
    if (i >= 2 * cache.pairs) return head[i];
    const u32 pair = i % cache.pairs;
    float sine, cosine;
    sincospif(int(cache.frequencies[pair] * position >> 32) * (1.0f / 2147483648.0f), &sine, &cosine);
    const float a = head[pair] * cache.gain, b = head[pair + cache.pairs] * cache.gain;
    return i == pair ? a * cosine - b * sine : b * cosine + a * sine;
}

// A thread has one number of the keys and one of the values, and blockIdx.y is their row.
KERNEL(THREADS) store_kv(Pass pass, KvCache cache, const float* keys, const float* values) {
    const u32 width = cache.heads * cache.head_dim, column = blockIdx.x * THREADS + threadIdx.x;
    if (column >= width) return;
    const Row row = pass.rows[blockIdx.y];
    const u32 from = blockIdx.y * width + column, i = column % cache.head_dim;
    u8* key = key_at(pass, cache, row.table, column / cache.head_dim, row.position);
    narrow(STORED, key, i, rotated(cache, keys + (from - i), i, row.position));
    narrow(STORED, key, BLOCK_TOKENS * padded_dim(cache) + i, values[from]);
}

template <int STEP>
DEVICE float dot(const float* query, const void* stored, u32 len) {
    float sum = 0, key[STEP];
    for (u32 at = 0; at < len; at += STEP) {
        widen(STORED, stored, at, key);
#pragma unroll
        for (int i = 0; i < STEP; ++i) sum += query[at + i] * key[i];
    }
    return sum;
}

// A block has head blockIdx.x of row blockIdx.y, and takes THREADS tokens at a time into a running softmax. First each
// thread scores one token; then each adds up its own numbers of all their values.
KERNEL(THREADS) attend(float* out, u32 width, Pass pass, KvCache cache, const float* queries, float scale) {
    constexpr float LOWEST = -3e38f;
    __shared__ float query[2][MAX_HEAD];  // for the sinks, and for the newest tokens
    __shared__ float weights[THREADS], warp_maxima[THREADS / 32];
    __shared__ const u8* keys[THREADS];

    const Row row = pass.rows[blockIdx.y];
    const Ring ring = cache.ring;
    const u64 held = held_position(ring, row.position), end = row.position + 1;
    const Span sinks = sinks_seen(ring, held, end), newest = newest_seen(ring, end);
    const u32 dim = cache.head_dim, cache_width = cache.heads * dim, seen = sinks.count + newest.count;
    const u32 own = blockIdx.y * width + blockIdx.x * dim, kv_head = blockIdx.x / (width / cache_width);
    for (u32 i = threadIdx.x; i < dim; i += THREADS) {
        if (sinks.count > 0) query[0][i] = rotated(cache, queries + own, i, held);
        query[1][i] = rotated(cache, queries + own, i, row.position);
    }
    __syncthreads();

    float maximum = LOWEST, total = 0, sums[MAX_HEAD / THREADS] = {};
    for (u32 first = 0; first < seen; first += THREADS) {
        const u32 token = first + threadIdx.x, count = min(seen - first, u32(THREADS));
        float score = LOWEST;
        if (token < seen) {
            const bool is_newest = token >= sinks.count;
            const u64 position = is_newest ? newest.first + (token - sinks.count) : sinks.first + token;
            const u8* key = keys[threadIdx.x] = key_at(pass, cache, row.table, kv_head, position);
            score = scale * (dim % 8 == 0 ? dot<8>(query[is_newest], key, dim) : dot<1>(query[is_newest], key, dim));
        }
        const float warp_maximum = warp_max(score);
        if (lane() == 0) warp_maxima[warp()] = warp_maximum;
        __syncthreads();

        const float old_maximum = maximum;
        for (int i = 0; i < THREADS / 32; ++i) maximum = max(maximum, warp_maxima[i]);
        weights[threadIdx.x] = expf(score - maximum);
        __syncthreads();

        const float rescale = expf(old_maximum - maximum);
        float added = 0;
        for (u32 j = 0; j < count; ++j) added += weights[j];
        total = total * rescale + added;
#pragma unroll
        for (int part = 0; part < MAX_HEAD / THREADS; ++part) {
            const u32 i = part * THREADS + threadIdx.x;
            if (i >= dim) continue;
            float sum = 0;
            for (u32 j = 0; j < count; ++j)
                sum += weights[j] * widen(STORED, keys[j], BLOCK_TOKENS * padded_dim(cache) + i);
            sums[part] = sums[part] * rescale + sum;
        }
        __syncthreads();  // the next tokens overwrite `keys`
    }
#pragma unroll
    for (int part = 0; part < MAX_HEAD / THREADS; ++part) {
        const u32 i = part * THREADS + threadIdx.x;
        if (i < dim) out[own + i] = sums[part] / total;
    }
}
