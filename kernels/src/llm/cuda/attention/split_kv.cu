// Attention with its norms, rotary positions and gate.
//
// A block has one KV head of one chunk, some of the queries that share it, and one split of the tokens that they see.
// It walks those from the newest back. In a *step*, where every chunk is one token, the block also stores that token's
// key and value, and fetches the older ones while the earlier kernels still run.
#include "softmax.cuh"

DEVICE Span seen_from(const Ring& ring, u64 position, bool of_sinks) {
    return of_sinks ? sinks_seen(ring, held_position(ring, position), position + 1) : newest_seen(ring, position + 1);
}

// The tokens that a block's queries see of the sinks, or of the others. Tile t ends KEYS · t tokens before `end`.
struct KvRange {
    const u8* first_place;
    u64 end;
    u32 count, places, last_place;  // counted from first_place, as a ring
    u32 first_tile, end_tile;       // this split's

    DEVICE KvRange(const Attention& attention, const Ring& ring, const u8* stored, u64 oldest, u64 newest,
                   bool of_sinks, u32 split) {
        const Span early = seen_from(ring, oldest, of_sinks);
        const u64 base = of_sinks ? 0 : ring.sinks;
        end = of_sinks ? min(ring.sinks, newest + 1) : newest + 1;
        count = minus(end, early.first);
        first_place = stored + base * attention.place_bytes();
        places = of_sinks ? ring.sinks : ring.len;
        last_place = minus(place_of(ring, end - 1), base);
        const u32 tiles = (count + KEYS - 1) / KEYS,
                  each = of_sinks ? tiles : (tiles + attention.splits - 1) / attention.splits;
        first_tile = min(split * each, tiles), end_tile = min(first_tile + each, tiles);
    }

    DEVICE u32 stage_at(u32 tile) const { return (tile - first_tile) % STAGES * STAGE_BYTES; }

    // Starts the copies of a tile, whose line l is the token l before its end. Lines past the oldest token get zeros.
    DEVICE void fetch(const Attention& attention, u32 tile, bool but_newest) const {
        constexpr u32 PIECES = HEAD_BYTES / 16;
#pragma unroll
        for (u32 round = 0; round < KEYS * PIECES; round += THREADS) {
            const u32 line = (round + threadIdx.x) / PIECES, byte = (round + threadIdx.x) % PIECES * 16,
                      age = tile * KEYS + line;
            if (tile >= end_tile || line >= KEYS || (but_newest && age == 0)) continue;
            const u32 place = age >= count        ? last_place
                              : age <= last_place ? last_place - age
                                                  : last_place + places - age;
            const u8* key = first_place + u64(place) * attention.place_bytes() + byte;
            const u32 to = shared_base() + stage_at(tile) + line * LINE + byte;
            cp_async_zfill(to, key, age < count);
            cp_async_zfill(to + VALUES_AT, key + attention.place_bytes() / 2, age < count);
        }
        cp_async_commit();
    }

    DEVICE Window window(Span seen, u32 tile) const {
        const int first = int(end - (seen.first + seen.count)) - int(tile * KEYS);
        return {first, first + int(seen.count)};
    }
};

// A block's queries. Query q is head `q % group` of row `q / group` of the chunk.
template <u32 QUERIES>
struct Queries {
    u32 first_row, kv_head, group, first, count;

    DEVICE u32 row(u32 query) const { return first_row + (first + min(query, count - 1)) / group; }
    DEVICE u32 head(u32 query) const { return kv_head * group + (first + query) % group; }

    DEVICE HeadTask task(const Attention& attention, u32 query, bool of_sinks) const {
        const float2* angles = attention.angles + (2 * row(query) + of_sinks) * attention.pairs;
        const float* from = query < count ? attention.queries.head(row(query), head(query)) : nullptr;
        return {from,
                attention.queries.norm,
                angles,
                attention.pairs,
                shared_pointer<u8>(Softmax<QUERIES>::QUERIES_AT + query % QUERIES * LINE),
                nullptr};
    }

    // Writes the outputs, or this split's part of them.
    DEVICE void write_output(const Attention& attention, const float* partials, u32 split) const {
        const u32 query = Softmax<QUERIES>::own_query(), own_row = row(query), own_head = head(query);
        constexpr u32 LANES = THREADS / QUERIES;
        const float* own = partials + query * PARTIAL;
        if (query >= count) return;
        if (attention.splits > 1) {
            float* to = attention.partial(own_row, own_head, split);
#pragma unroll
            for (u32 first = 0; first < PARTIAL; first += 4 * LANES) {
                const u32 column = first + threadIdx.x % LANES * 4;
                if (column < PARTIAL) *reinterpret_cast<float4*>(to + column) = load4(own + column);
            }
            return;
        }
        const float factor = fast_reciprocal(own[TOTAL_AT]);
#pragma unroll 1
        for (u32 column = threadIdx.x % LANES * 4; column < DIM; column += 4 * LANES) {
            const float4 gate = attention.gate(own_row, own_head, column);
            attention.write_output(own_row, own_head, column, load4(own + column) * factor, gate);
        }
    }
};

// Puts the newest token in the first line of the first stage, when an earlier operation of this pass has stored it.
DEVICE void borrow_newest(const Attention& attention, const u8* newest) {
    // The last threads do it, which have no query.
    for (u32 at = 16 * (THREADS - 1 - threadIdx.x); at < 2 * HEAD_BYTES; at += 16 * THREADS) {
        const u32 side = at / HEAD_BYTES, byte = at % HEAD_BYTES;
        *shared_pointer<float4>(side * VALUES_AT + byte) =
            load_activation4(newest + side * attention.place_bytes() / 2 + byte);
    }
}

// Awaits the earlier kernels, and fills the queries' lines. In a step, `newest` is the place of the token, if this
// block is to bring it in as well.
template <u32 QUERIES>
DEVICE void prepare(const Attention& attention, const Queries<QUERIES>& queries, bool of_sinks, u8* newest) {
#pragma unroll 1
    for (u32 first = 0; first < QUERIES; first += THREADS / SUBWARP) {
        const u32 subwarp = first + threadIdx.x / SUBWARP;
        HeadTask task = queries.task(attention, subwarp, of_sinks);
        if (newest && attention.keys.rows.start && subwarp / 2 == QUERIES / 2) {
            task = store_task(attention, queries.first_row, queries.kv_head, subwarp % 2, newest);
            task.also_to = shared_pointer<u8>(subwarp % 2 * VALUES_AT);
        }
        HeadRope<QUERIES == 8> rope(task);
        pdl_wait();
        if (newest && !attention.keys.rows.start) borrow_newest(attention, newest);
        rope.run();
    }
}

// blockIdx.y is the chunk. The tiles of queries that see the most come first.
template <u32 QUERIES, bool IS_DECODE>
DEVICE void attend(const Attention& attention, const Pass& pass) {
    pdl_launch_dependents();
    const Chunk chunk = pass.chunks[blockIdx.y];
    const u32 split = blockIdx.x % attention.splits, kv_head = blockIdx.x / attention.splits % attention.kv_heads;
    const u32 first = (gridDim.x - 1 - blockIdx.x) / (attention.splits * attention.kv_heads) * QUERIES;
    if (first >= chunk.len * attention.group) return;
    const Queries<QUERIES> queries = {chunk.first, kv_head, attention.group, first,
                                      min(QUERIES, chunk.len * attention.group - first)};
    const auto position = [&](u32 query) { return pass.rows[queries.row(query)].position; };
    const u64 oldest = position(0), newest = position(QUERIES - 1), own = position(Softmax<QUERIES>::own_query());
    u8* stored = attention.stored(pass, chunk.slot, kv_head);
    // Until the cache or the context is full, the sinks are tokens like any other.
    Ring ring = attention.ring;
    if (newest < min(ring.context, ring.sinks + ring.len)) ring.len += ring.sinks, ring.sinks = 0;

    Softmax<QUERIES> softmax;
    if (!IS_DECODE) pdl_wait();
#pragma unroll 1
    for (u32 of_sinks = 0; of_sinks <= (ring.sinks > 0 && split == 0); ++of_sinks) {
        const KvRange range(attention, ring, stored, oldest, newest, of_sinks, split);
        const Span seen = seen_from(ring, own, of_sinks);
        const bool brings_newest = IS_DECODE && !of_sinks && split == 0;
#pragma unroll 1
        for (u32 stage = 0; stage < STAGES; ++stage) range.fetch(attention, range.first_tile + stage, brings_newest);
        u8* newest_place = stored + place_of(ring, newest) * attention.place_bytes();
        prepare(attention, queries, of_sinks, brings_newest ? newest_place : nullptr);
        for (u32 tile = range.first_tile; tile < range.end_tile; ++tile) {
            cp_async_wait<STAGES - 1>();
            __syncthreads();
            softmax.add(range.stage_at(tile), range.window(seen, tile), attention.scale);
            __syncthreads();
            range.fetch(attention, tile + STAGES, false);
        }
        __syncthreads();  // with no tile, nothing else parts these queries from the next
    }
    queries.write_output(attention, softmax.partials(), split);
}

SHARING_KERNEL(THREADS, 2) attend_decode(Attention attention, Pass pass) { attend<8, true>(attention, pass); }

SHARING_KERNEL(THREADS, 2) attend_prefill(Attention attention, Pass pass) {
    attend<PREFILL_QUERIES, false>(attention, pass);
}

// Stores the keys and values of chunks. A subwarp has one head of them, and blockIdx.y is its row.
SHARING_KERNEL(THREADS, 2) store_kv(Attention attention, Pass pass) {
    pdl_launch_dependents();
    const Row row = pass.rows[blockIdx.y];
    const u32 subwarp = (blockIdx.x * THREADS + threadIdx.x) / SUBWARP, kv_head = subwarp / 2;
    u8* stored =
        attention.stored(pass, row.slot, kv_head) + place_of(attention.ring, row.position) * attention.place_bytes();
    HeadTask task = store_task(attention, blockIdx.y, kv_head, subwarp % 2, stored);
    if (kv_head >= attention.kv_heads) task.from = nullptr;
    HeadRope<true> rope(task);
    pdl_wait();
    rope.run();
}

// Joins the splits. A warp has 16 numbers of one head, each four of its lanes some splits, and blockIdx.y is the row.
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
        const float* partial = attention.partial(blockIdx.y, head, split);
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

// The angles of a rope for each row, which every layer then shares.
KERNEL(THREADS) rope_table(float2* angles, Pass pass, Ring ring, const u64* frequencies, u32 pairs, float gain) {
    pdl_launch_dependents();
    pdl_wait();
    const u64 position = pass.rows[blockIdx.x].position;
    for (u32 i = threadIdx.x; i < 2 * pairs; i += THREADS) {
        const u64 angle = frequencies[i % pairs] * (i < pairs ? position : held_position(ring, position));
        float sine, cosine;
        sincospif(int(angle >> 32) * (1.0f / 2147483648.0f), &sine, &cosine);
        angles[blockIdx.x * 2 * pairs + i] = {cosine * gain, sine * gain};
    }
}
