// Split-KV attention (flash-decoding) for a small decoding batch, with its norms, RoPE and gate.
//
// A block has one KV head of one row, some of the queries that share it, and one split of the tokens that they see. It
// walks those from the newest back. It also stores the row's own key and value, and fetches the older ones while the
// earlier kernels still run.
#include "split_softmax.cuh"

// The splits' partial outputs lie as [rows][heads][splits][PARTIAL].
DEVICE float* partial_of(const Attention& attention, u32 row, u32 head, u32 split) {
    const u32 heads = attention.kv_heads * attention.group;
    return attention.scratch + (u64(row * heads + head) * attention.splits + split) * PARTIAL;
}

// The tokens that a row sees of the sinks, or of the others. Tile t ends KEYS · t tokens before the newest of them.
struct KvRange {
    u32 count;
    u32 first_place, places, last_place;  // they lie in a ring of places, and `last_place` counts from its first
    u32 first_tile, end_tile;             // this split's

    DEVICE KvRange(const Ring& ring, u64 position, bool of_sinks, u32 split, u32 splits) {
        const Span seen = seen_from(ring, position, of_sinks);
        count = seen.count;
        first_place = of_sinks ? 0 : ring.sinks;
        places = of_sinks ? ring.sinks : ring.len;
        last_place = count == 0 ? 0 : place_of(ring, seen.first + count - 1) - first_place;
        const u32 tiles = (count + KEYS - 1) / KEYS, each = of_sinks ? tiles : (tiles + splits - 1) / splits;
        first_tile = min(split * each, tiles), end_tile = min(first_tile + each, tiles);
    }

    DEVICE u32 stage_at(u32 tile) const { return (tile - first_tile) % STAGES * STAGE_BYTES; }

    // Starts the copies of a tile, whose line l is the token l before its end. Lines past the oldest token get zeros.
    DEVICE void fetch(const KvHead& head, u32 tile, bool but_newest) const {
        constexpr u32 PIECES = HEAD_BYTES / 16, ROUNDS = (KEYS * PIECES + THREADS - 1) / THREADS;
        const auto line = [](u32 round) { return (round * THREADS + threadIdx.x) / PIECES; };
        if (tile < end_tile) {
            // The block table is read for all rounds at once.
            const u8* keys[ROUNDS];
#pragma unroll
            for (u32 round = 0; round < ROUNDS; ++round) {
                const u32 age = min(tile * KEYS + line(round), count - 1);
                keys[round] =
                    head.key(first_place + (age <= last_place ? last_place - age : last_place + places - age));
            }
#pragma unroll
            for (u32 round = 0; round < ROUNDS; ++round) {
                const u32 byte = (round * THREADS + threadIdx.x) % PIECES * 16, age = tile * KEYS + line(round);
                if (line(round) >= KEYS || (but_newest && age == 0)) continue;
                const u32 to = shared_base() + stage_at(tile) + line(round) * LINE + byte;
                cp_async_zfill(to, keys[round] + byte, age < count);
                cp_async_zfill(to + VALUES_AT, keys[round] + BLOCK_VALUES_AT + byte, age < count);
            }
        }
        cp_async_commit();
    }

    DEVICE Window window(u32 tile) const { return {0, int(count - tile * KEYS)}; }
};

// Writes the outputs, or this split's part of them.
DEVICE void write_outputs(const Attention& attention, const Queries& queries, const float* partials, u32 split) {
    constexpr u32 LANES = THREADS / QUERIES;
    const u32 query = Softmax::own_query(), row = queries.first_row, head = queries.head(query);
    const float* own = partials + query * PARTIAL;
    if (query >= queries.count) return;
    if (attention.splits > 1) {
        float* to = partial_of(attention, row, head, split);
#pragma unroll
        for (u32 first = 0; first < PARTIAL; first += 4 * LANES) {
            const u32 column = first + threadIdx.x % LANES * 4;
            if (column < PARTIAL) *reinterpret_cast<float4*>(to + column) = load4(own + column);
        }
        return;
    }
    const float factor = fast_reciprocal(own[TOTAL_AT]);
#pragma unroll 1
    for (u32 column = threadIdx.x % LANES * 4; column < DIM; column += 4 * LANES)
        attention.write_output(row, head, column, load4(own + column) * factor, attention.gate(row, head, column));
}

// Puts the newest token in the first line of the first stage, when an earlier operation of this pass has stored it.
DEVICE void load_newest(const u8* newest) {
    // The last threads do it, which have no query.
    for (u32 at = 16 * (THREADS - 1 - threadIdx.x); at < 2 * HEAD_BYTES; at += 16 * THREADS) {
        const u32 side = at / HEAD_BYTES, byte = at % HEAD_BYTES;
        *shared_pointer<float4>(side * VALUES_AT + byte) = load_activation4(newest + side * BLOCK_VALUES_AT + byte);
    }
}

// Awaits the earlier kernels, and fills the queries' lines. `newest` is the place of the row's own key, if this block
// is to bring that in as well. The two subwarps after those with queries then have the key and the value.
DEVICE void prepare(const Attention& attention, const Queries& queries, bool of_sinks, u8* newest) {
    static_assert(THREADS / SUBWARP >= QUERIES + 2);
    const u32 subwarp = threadIdx.x / SUBWARP;
    const bool stores = attention.keys.rows.start;
    HeadTask task = {};
    if (subwarp < queries.count) {
        u8* line = shared_pointer<u8>(Softmax::QUERIES_AT + subwarp * LINE);
        task = query_task(attention, queries.first_row, queries.head(subwarp), of_sinks, line);
    } else if (newest && stores && subwarp / 2 == QUERIES / 2) {
        task = store_task(attention, queries.first_row, queries.kv_head, subwarp % 2, newest);
        task.also_to = shared_pointer<u8>(subwarp % 2 * VALUES_AT);
    }
    HeadRope<true> rope(task);
    pdl_wait();
    if (newest && !stores) load_newest(newest);
    rope.run();
}

// blockIdx.y is the row.
SHARING_KERNEL(THREADS, 2) split_kv_decode(Attention attention, Pass pass) {
    pdl_launch_dependents();
    const Row row = pass.rows[blockIdx.y];
    const u32 split = blockIdx.x % attention.splits, kv_head = blockIdx.x / attention.splits % attention.kv_heads;
    const u32 first = blockIdx.x / (attention.splits * attention.kv_heads) * QUERIES;
    const Queries queries = {blockIdx.y, kv_head, attention.group, first, min(u32(QUERIES), attention.group - first)};
    const KvHead head(attention, pass, row.table, kv_head);
    // Until the cache or the context is full, the sinks are tokens like any other.
    Ring ring = attention.ring;
    if (row.position < min(ring.context, ring.sinks + ring.len)) ring.len += ring.sinks, ring.sinks = 0;

    Softmax softmax;
#pragma unroll 1
    for (u32 of_sinks = 0; of_sinks <= (ring.sinks > 0 && split == 0); ++of_sinks) {
        const KvRange range(ring, row.position, of_sinks, split, attention.splits);
        const bool brings_newest = !of_sinks && split == 0;
#pragma unroll 1
        for (u32 stage = 0; stage < STAGES; ++stage) range.fetch(head, range.first_tile + stage, brings_newest);
        prepare(attention, queries, of_sinks, brings_newest ? head.key(place_of(ring, row.position)) : nullptr);
        for (u32 tile = range.first_tile; tile < range.end_tile; ++tile) {
            cp_async_wait<STAGES - 1>();
            __syncthreads();
            softmax.add(range.stage_at(tile), range.window(tile), attention.scale);
            __syncthreads();
            range.fetch(head, tile + STAGES, false);
        }
        __syncthreads();  // with no tile, nothing else separates these queries from the next
    }
    write_outputs(attention, queries, softmax.partials(), split);
}

// Combines the splits. A warp has 16 numbers of one head, each four of its lanes some splits, and blockIdx.y is the
// row.
SHARING_KERNEL(THREADS, 2) combine_splits(Attention attention) {
    constexpr u32 EACH = MAX_SPLITS / 8;
    pdl_launch_dependents();
    const u32 number = 16 * (blockIdx.x * WARPS + warp()) + 4 * lane_word(), head = number / DIM, column = number % DIM;
    pdl_wait();
    if (head >= attention.kv_heads * attention.group) return;
    const float4 gate = attention.gate(blockIdx.y, head, column);
    float4 sums[EACH], sizes[EACH];
#pragma unroll
    for (u32 i = 0; i < EACH; ++i) {
        const u32 split = 8 * i + lane_row();
        const float* partial = partial_of(attention, blockIdx.y, head, split);
        sums[i] = split < attention.splits ? load_activation4(partial + column) : float4{};
        sizes[i] = split < attention.splits ? load_activation4(partial + MAXIMUM_AT) : float4{LOWEST};
    }
    float maximum = LOWEST, total = 0;
#pragma unroll
    for (u32 i = 0; i < EACH; ++i) maximum = fmaxf(maximum, sizes[i].x);
    maximum = warp_max(maximum);
    float4 sum = {};
#pragma unroll
    for (u32 i = 0; i < EACH; ++i) {
        const float rescale = fast_exp2(sizes[i].x - maximum);
        sum = sum + sums[i] * rescale, total += sizes[i].y * rescale;
    }
#pragma unroll
    for (u32 distance = 4; distance < 32; distance *= 2) {
        const auto other = [&](float own) { return __shfl_xor_sync(ALL_LANES, own, distance); };
        sum = sum + float4{other(sum.x), other(sum.y), other(sum.z), other(sum.w)}, total += other(total);
    }
    if (lane_row() == 0) attention.write_output(blockIdx.y, head, column, sum * fast_reciprocal(total), gate);
}
