// FlashAttention over the paged KV cache, for prefill and for large batches.
//
// One kernel applies the norms and RoPE, stores the keys and values, and leaves the queries in the cache's format. Then
// a block takes one KV head of one chunk, and each of its warps 16 of the queries that share that head, with scores and
// outputs in registers. A large decoding batch uses the same code with one warp to a block.
//
// Tiles of KEYS keys start at multiples of KEYS positions, and a key that a query does not see changes none of its
// bits. So a query's output is the same in prefill and in decoding, whatever else is in the pass.
#include "heads.cuh"

// A head's bytes in shared memory. The padding spreads eight of them over the banks.
constexpr u32 LINE = HEAD_BYTES + 16, PIECES = HEAD_BYTES / 16, K_STEPS = HEAD_BYTES / K_STEP_BYTES;
// Shared memory has the stages, each a tile's keys and then its values, and after them the queries.
constexpr u32 VALUES_AT = KEYS * LINE, STAGE_BYTES = 2 * VALUES_AT, QUERIES_AT = STAGES * STAGE_BYTES;
// A wide head's outputs do not fit one warp's registers, so DIM_SPLITS warps have the same queries, and OWN_DIM each.
constexpr u32 OWN_DIM = (DIM / 16 + DIM_SPLITS - 1) / DIM_SPLITS * 16, OUTPUT_STRIDE = OWN_DIM + 4;
constexpr bool HOLDS_QUERIES = HEAD_BYTES <= 256;

// Queries after RoPE lie as [rows][versions][heads][DIM]. With sinks there is a second version, for those.
DEVICE u32 versions(const Attention& attention) { return attention.ring.sinks > 0 ? 2 : 1; }

DEVICE u8* rotated_query(const Attention& attention, u32 row, u32 version, u32 head) {
    const u32 heads = attention.kv_heads * attention.group;
    return reinterpret_cast<u8*>(attention.scratch) +
           (u64(row * versions(attention) + version) * heads + head) * HEAD_BYTES;
}

// A subwarp has one head of one row: a query, a key or a value.
SHARING_KERNEL(ROPE_THREADS, 4) rope_and_store(Attention attention, Pass pass, u32 rows) {
    pdl_launch_dependents();
    const u32 heads = attention.kv_heads * attention.group, queries = versions(attention) * heads;
    const u32 row_tasks = queries + (attention.keys.rows.start ? 2 * attention.kv_heads : 0);
    const u32 subwarp = blockIdx.x * (ROPE_THREADS / SUBWARP) + threadIdx.x / SUBWARP;
    const u32 row = subwarp / row_tasks, index = subwarp % row_tasks;
    HeadTask task = {};
    if (row < rows && index < queries) {
        const u32 version = index >= heads, head = index - version * heads;
        task = query_task(attention, row, head, version, rotated_query(attention, row, version, head));
    } else if (row < rows) {
        const Row own = pass.rows[row];
        const u32 kv_head = (index - queries) / 2;
        u8* key = KvHead(attention, pass, own.table, kv_head).key(place_of(attention.ring, own.position));
        task = store_task(attention, row, kv_head, (index - queries) % 2, key);
    }
    HeadRope<false> rope(task);
    pdl_wait();
    rope.run();
}

// A warp's running softmax. A thread has queries `lane_row()` and 8 more.
class OnlineSoftmax {
    float outputs[OWN_DIM / 8][4] = {};
    float maxima[2] = {LOWEST, LOWEST};  // in powers of two
    float totals[2] = {};                // of this thread's keys
    u32 queries[HOLDS_QUERIES ? K_STEPS : 1][4];
    const u32 queries_at, first_dim;

    DEVICE void load_query(u32 (&a)[4], u32 k_step) const {
        ldmatrix(a, shared_base() + queries_at + lane() % 16 * LINE + k_step * K_STEP_BYTES + lane() / 16 * 16);
    }

    DEVICE void score(float (&scores)[KEYS / 8][4], u32 keys_at) {
        const u32 own = shared_base() + keys_at + (lane() / 16 * 8 + lane() % 8) * LINE + lane() / 8 % 2 * 16;
#pragma unroll
        for (u32 k_step = 0; k_step < K_STEPS; ++k_step) {
            u32(&a)[4] = queries[HOLDS_QUERIES ? k_step : 0], b[4];
            if (!HOLDS_QUERIES) load_query(a, k_step);
#pragma unroll
            for (u32 eight = 0; eight < KEYS / 8; eight += 2) {
                ldmatrix(b, own + 8 * eight * LINE + k_step * K_STEP_BYTES);
                mma_k_step<STORED>(scores[eight], a, b[0], b[1]);
                mma_k_step<STORED>(scores[eight + 1], a, b[2], b[3]);
            }
        }
    }

    // Sets the scores of the keys that a query does not see to −∞. Most tiles of a long prompt have none.
    DEVICE void mask(float (&scores)[KEYS / 8][4], const Window (&windows)[2]) const {
        const bool sees_all =
            max(windows[0].first, windows[1].first) <= 0 && min(windows[0].end, windows[1].end) >= int(KEYS);
        if (__ballot_sync(ALL_LANES, !sees_all) == 0) return;
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            const int first = windows[half].first - 2 * int(lane_word()),
                      end = windows[half].end - 2 * int(lane_word());
#pragma unroll
            for (u32 i = 0; i < KEYS / 4; ++i) {
                const int key = i / 2 * 8 + i % 2;
                if (key < first || key >= end) scores[i / 2][2 * half + i % 2] = __uint_as_float(0xff800000);
            }
        }
    }

    // Turns scores into weights, and rescales what came before if a maximum rose.
    DEVICE void weigh(float (&scores)[KEYS / 8][4]) {
        float rescales[2];
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            float maximum = maxima[half];
#pragma unroll
            for (u32 i = 0; i < KEYS / 4; ++i) maximum = fmaxf(maximum, scores[i / 2][2 * half + i % 2]);
            maximum = fmaxf(maximum, __shfl_xor_sync(ALL_LANES, maximum, 1));
            maximum = fmaxf(maximum, __shfl_xor_sync(ALL_LANES, maximum, 2));
            rescales[half] = fast_exp2(maxima[half] - maximum);
            maxima[half] = maximum;
            float total = 0;
#pragma unroll
            for (u32 i = 0; i < KEYS / 4; ++i) {
                float& score = scores[i / 2][2 * half + i % 2];
                score = fast_exp2(score - maximum);
                total += score;
            }
            totals[half] = fmaf(totals[half], rescales[half], total);
        }
        if (__ballot_sync(ALL_LANES, rescales[0] != 1 || rescales[1] != 1) == 0) return;
#pragma unroll
        for (u32 i = 0; i < OWN_DIM / 2; ++i)
            outputs[i / 4][i % 4] = __fmul_rn(outputs[i / 4][i % 4], rescales[i / 2 % 2]);
    }

    DEVICE bool has_dim(u32 dim) const { return DIM % OWN_DIM == 0 || first_dim + dim < DIM; }

    DEVICE void add_values(const float (&weights)[KEYS / 8][4], u32 values_at) {
        if constexpr (STORED == F32) {
            // A thread's keys 2w and 2w + 1 stand in for inputs w and w + 4 of the `mma`, in both operands.
#pragma unroll
            for (u32 eight = 0; eight < KEYS / 8; ++eight) {
                const float (&own)[4] = weights[eight];
                const u32 a[4] = {__float_as_uint(own[0]), __float_as_uint(own[2]), __float_as_uint(own[1]),
                                  __float_as_uint(own[3])};
                const u32* b =
                    shared_pointer<u32>(values_at + (8 * eight + 2 * lane_word()) * LINE) + first_dim + lane_row();
#pragma unroll
                for (u32 dim = 0; dim < OWN_DIM; dim += 8) {
                    if (has_dim(dim)) mma_k_step<F32>(outputs[dim / 8], a, b[dim], b[dim + LINE / 4]);
                }
            }
        } else {
#pragma unroll
            for (u32 eight = 0; eight < KEYS / 8; eight += 2) {
                u32 a[4], b[4];
#pragma unroll
                for (u32 i = 0; i < 4; ++i)
                    a[i] =
                        pack_halves(STORED, weights[eight + i / 2][i % 2 * 2], weights[eight + i / 2][i % 2 * 2 + 1]);
                const u32 own =
                    shared_base() + values_at + (8 * eight + lane() % 16) * LINE + 2 * first_dim + lane() / 16 * 16;
#pragma unroll
                for (u32 dim = 0; dim < OWN_DIM; dim += 16) {
                    if (!has_dim(dim)) break;
                    ldmatrix_trans(b, own + 2 * dim);
                    mma_k_step<STORED>(outputs[dim / 8], a, b[0], b[1]);
                    mma_k_step<STORED>(outputs[dim / 8 + 1], a, b[2], b[3]);
                }
            }
        }
    }

public:
    DEVICE OnlineSoftmax(u32 queries_at, u32 first_dim) : queries_at(queries_at), first_dim(first_dim) {}

    // Call this when the queries have landed in shared memory.
    DEVICE void hold_queries() {
#pragma unroll
        for (u32 k_step = 0; HOLDS_QUERIES && k_step < K_STEPS; ++k_step) load_query(queries[k_step], k_step);
    }

    // Takes in the tile at byte `stage_at`, of which each of the thread's queries sees a window.
    DEVICE void add(u32 stage_at, const Window (&windows)[2], float scale) {
        float scores[KEYS / 8][4] = {};
        score(scores, stage_at);
#pragma unroll
        for (u32 i = 0; i < KEYS / 2; ++i) scores[i / 4][i % 4] = __fmul_rn(scores[i / 4][i % 4], scale);
        mask(scores, windows);
        weigh(scores);
        add_values(scores, stage_at + VALUES_AT);
    }

    // Leaves the warp's outputs as [16][OUTPUT_STRIDE].
    DEVICE void finish(float* all) const {
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            const float factor = fast_reciprocal(sum_over<4>(totals[half]));
            float* own = all + (8 * half + lane_row()) * OUTPUT_STRIDE + 2 * lane_word();
#pragma unroll
            for (u32 eight = 0; eight < OWN_DIM / 8; ++eight)
                *reinterpret_cast<float2*>(own + 8 * eight) = {outputs[eight][2 * half] * factor,
                                                               outputs[eight][2 * half + 1] * factor};
        }
        __syncwarp();
    }
};

// The tile of positions from `tile_start` on, for a block that sees some of them. Lane l looks up key l.
class TileLookup {
    const KvHead& head;
    const bool is_needed;
    u64 block = 0;  // It stays 0 for a key that is not seen.
    u32 place = 0;

public:
    // Starts to read the block table, and does not wait for it.
    DEVICE TileLookup(const KvHead& head, const Ring& ring, Span seen, u64 tile_start)
        : head(head), is_needed(tile_start < seen.first + seen.count) {
        const u64 position = tile_start + lane() % KEYS;
        if (position - seen.first >= seen.count) return;
        place = place_of(ring, position);
        block = head.block(place);
    }

    // Starts the tile's copies. Keys that are not seen get zeros, since their places may hold anything.
    template <u32 THREADS>
    DEVICE void fetch(u32 stage_at) const {
        if (is_needed) {
            const u64 own = block ? u64(head.key_in(block, place)) : 0;
#pragma unroll
            for (u32 round = 0; round < KEYS * PIECES; round += THREADS) {
                const u32 line = (round + threadIdx.x) / PIECES, byte = (round + threadIdx.x) % PIECES * 16;
                const u64 key = __shfl_sync(ALL_LANES, own, line % KEYS);
                if (KEYS * PIECES % THREADS != 0 && line >= KEYS) continue;
                const u8* from = reinterpret_cast<const u8*>(key + byte);
                const u32 to = shared_base() + stage_at + line * LINE + byte;
                cp_async_zfill(to, from, key != 0);
                cp_async_zfill(to + VALUES_AT, from + BLOCK_VALUES_AT, key != 0);
            }
        }
        cp_async_commit();
    }
};

// blockIdx.y counts chunks from `first_chunk`. The tiles of queries that see the most come first.
template <u32 QUERY_WARPS>
DEVICE void attend(const Attention& attention, const Pass& pass, u32 first_chunk) {
    constexpr u32 THREADS = 32 * QUERY_WARPS * DIM_SPLITS, QUERIES = 16 * QUERY_WARPS;
    pdl_launch_dependents();
    const Chunk chunk = pass.chunks[first_chunk + blockIdx.y];
    const u32 first = (gridDim.x - 1 - blockIdx.x) / attention.kv_heads * QUERIES;
    if (first >= chunk.len * attention.group) return;
    const Queries queries = {chunk.first, blockIdx.x % attention.kv_heads, attention.group, first,
                             min(QUERIES, chunk.len * attention.group - first)};
    const u64 chunk_position = pass.rows[chunk.first].position;
    const auto position = [&](u32 query) { return chunk_position + (queries.row(query) - chunk.first); };
    const KvHead head(attention, pass, chunk.table, queries.kv_head);
    const Ring& ring = attention.ring;
    const u32 warp_first = warp() / DIM_SPLITS * 16, first_dim = warp() % DIM_SPLITS * OWN_DIM;
    OnlineSoftmax softmax(QUERIES_AT + warp_first * LINE, first_dim);
    pdl_wait();

#pragma unroll 1
    for (u32 of_sinks = 0; of_sinks < versions(attention); ++of_sinks) {
#pragma unroll 2
        for (u32 at = threadIdx.x; at < QUERIES * PIECES; at += THREADS) {
            const u32 query = at / PIECES, byte = at % PIECES * 16;
            const u8* from = rotated_query(attention, queries.row(query), of_sinks, queries.head(query)) + byte;
            cp_async_zfill(shared_base() + QUERIES_AT + query * LINE + byte, from, query < queries.count);
        }
        const Span block_sees = seen_by_any(ring, position(0), position(QUERIES - 1), of_sinks);
        const u64 start = block_sees.first / KEYS * KEYS;
        const auto window = [&](Span seen) -> Window {
            return {int(seen.first - start), int(seen.first - start + seen.count)};
        };
        const Window warp_sees = window(seen_by_any(ring, position(warp_first), position(warp_first + 15), of_sinks));
        Window windows[2] = {window(seen_from(ring, position(warp_first + lane_row()), of_sinks)),
                             window(seen_from(ring, position(warp_first + lane_row() + 8), of_sinks))};
#pragma unroll
        for (u32 stage = 0; stage < STAGES; ++stage)
            TileLookup(head, ring, block_sees, start + stage * KEYS).fetch<THREADS>(stage * STAGE_BYTES);
#pragma unroll 1
        for (int key = 0; key < window(block_sees).end; key += KEYS) {
            const u32 stage_at = key / KEYS % STAGES * STAGE_BYTES;
            // The block table is read during this tile's work.
            const TileLookup later_tile(head, ring, block_sees, start + key + STAGES * KEYS);
            cp_async_wait<STAGES - 1>();
            __syncthreads();
            if (key == 0) softmax.hold_queries();
            if (warp_first < queries.count && key < warp_sees.end && key + int(KEYS) > warp_sees.first)
                softmax.add(stage_at, windows, attention.scale * LOG2_E);
#pragma unroll
            for (Window& own : windows) own.first -= KEYS, own.end -= KEYS;
            __syncthreads();
            later_tile.fetch<THREADS>(stage_at);
        }
        cp_async_wait<0>();
        __syncthreads();
    }

    // The outputs pass through shared memory, so that a lane gets whole vectors, and only real queries take any time.
    if (warp_first >= queries.count) return;
    float* outputs = shared_pointer<float>(0) + warp() * 16 * OUTPUT_STRIDE;
    softmax.finish(outputs);
    const u32 vectors = min(16u, queries.count - warp_first) * (OWN_DIM / 4);
#pragma unroll 1
    for (u32 index = lane(); index < vectors; index += 32) {
        const u32 query = index / (OWN_DIM / 4), dim = index % (OWN_DIM / 4) * 4;
        if (DIM % OWN_DIM != 0 && first_dim + dim >= DIM) continue;
        const u32 row = queries.row(warp_first + query), own_head = queries.head(warp_first + query);
        const float4 gate = attention.gate(row, own_head, first_dim + dim);
        attention.write_output(row, own_head, first_dim + dim, load4(outputs + query * OUTPUT_STRIDE + dim), gate);
    }
}

SHARING_KERNEL(32 * DIM_SPLITS, 1) flash_decode(Attention attention, Pass pass, u32 first_chunk) {
    attend<1>(attention, pass, first_chunk);
}

SHARING_KERNEL(32 * PREFILL_WARPS * DIM_SPLITS, PREFILL_BLOCKS)
flash_prefill(Attention attention, Pass pass, u32 first_chunk) { attend<PREFILL_WARPS>(attention, pass, first_chunk); }

// The cosines and sines of one RoPE for each row, which every layer then shares. A thread has one of them.
KERNEL(ROPE_THREADS)
rope_table(float2* angles, Pass pass, u32 rows, Ring ring, const u64* frequencies, u32 pairs, float gain) {
    pdl_launch_dependents();
    pdl_wait();
    const u32 index = blockIdx.x * ROPE_THREADS + threadIdx.x, row = index / (2 * pairs), i = index % (2 * pairs);
    if (row >= rows) return;
    const u64 position = pass.rows[row].position;
    const u64 angle = frequencies[i % pairs] * (i < pairs ? position : held_position(ring, position));
    float sine, cosine;
    sincospif(int(angle >> 32) * (1.0f / 2147483648.0f), &sine, &cosine);
    angles[index] = {cosine * gain, sine * gain};
}
