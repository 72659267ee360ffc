// A whole gated DeltaNet between its GEMMs, for key and value heads of DIM numbers: the convolution, its
// activation, the norms of queries and keys, the delta rule, and the gated norm of the outputs.
//
// Decoding, where every chunk is one token, is one kernel. Longer chunks take three, so that only the rule goes in
// order.
#include "activation.cuh"
#include "pass.cuh"

constexpr u32 WARPS = THREADS / 32, TAPS = 4;
// The lanes that hold one column of a state, and the vectors that each has.
constexpr u32 SUBWARP = 8, VECTORS = DIM / (4 * SUBWARP);
static_assert(DIM % 32 == 0 && DIM <= 128);

struct DeltaNet {
    InputRows mixed;  // heads of queries, then of keys, then of values
    InputRows dt, beta, gates;
    const float *taps, *A;
    float* heads;    // [rows][mixed's heads and then, for each value head, four numbers: decay, beta and padding]
    float* outputs;  // [rows][value heads][DIM]
    Norm query_norm, key_norm, output_norm;
    OutputRows out;
    Activation mixed_activation, gate_activation;
    Placement past, state;
    u32 key_heads, group;

    DEVICE u32 value_heads() const { return key_heads * group; }
    DEVICE float* row_of_heads(u32 row) const { return heads + u64(row) * (mixed.width + 4 * value_heads()); }

    DEVICE float4 decay_and_beta(u32 row, u32 head, float A) const {
        const float own_dt = load_activation(dt.row(row) + head), own_beta = load_activation(beta.row(row) + head);
        return {expf(-A * softplus(own_dt)), fast_sigmoid(own_beta), 0, 0};
    }
};

// Where a warp has a head, a lane has four numbers of it. The spare lanes of a short head repeat the others.
DEVICE u32 own_column() { return 4 * lane() % DIM; }
DEVICE bool is_spare() { return 4 * lane() >= DIM; }

DEVICE float4 normed(float4 vector, const Norm& norm, float4 gain) {
    const float squares = warp_sum(is_spare() ? 0 : dot(vector, vector));
    return norm.gain ? vector * norm.factor(squares, DIM) * gain : vector;
}

// A warp's convolution of one head of `mixed`, a row at a time.
class Convolution {
    float4 taps[TAPS], past[TAPS - 1], gain;  // taps[i] is channel i's
    Norm norm;
    float* stored;
    u32 channel;

public:
    DEVICE Convolution(const DeltaNet& net, const Pass& pass, u32 table, u32 head)
        : channel(head * DIM + own_column()) {
        norm = head < net.key_heads ? net.query_norm : head < 2 * net.key_heads ? net.key_norm : Norm{};
        gain = norm.gain ? load4(norm.gain + own_column()) : float4{};
        stored = recurrent_state(pass, table, net.past) + channel;
#pragma unroll
        for (u32 i = 0; i < TAPS; ++i) taps[i] = load4(net.taps + (channel + i) * TAPS);
    }

    // Starts where the sequence's last pass ended.
    DEVICE void load_past(const DeltaNet& net) {
#pragma unroll
        for (u32 i = 0; i < TAPS - 1; ++i) past[i] = load4(stored + i * net.mixed.width);
    }

    DEVICE void store_past(const DeltaNet& net) const {
#pragma unroll
        for (u32 i = 0; i < TAPS - 1; ++i) {
            if (!is_spare()) *reinterpret_cast<float4*>(stored + i * net.mixed.width) = past[i];
        }
    }

    DEVICE float4 read(const DeltaNet& net, u32 row) const { return load_activation4(net.mixed.row(row) + channel); }

    DEVICE void push(float4 x) { past[0] = past[1], past[1] = past[2], past[2] = x; }

    DEVICE float4 next(const DeltaNet& net, float4 x) {
        const float4 sums = {
            dot(taps[0], {past[0].x, past[1].x, past[2].x, x.x}), dot(taps[1], {past[0].y, past[1].y, past[2].y, x.y}),
            dot(taps[2], {past[0].z, past[1].z, past[2].z, x.z}), dot(taps[3], {past[0].w, past[1].w, past[2].w, x.w})};
        push(x);
        return normed(net.mixed_activation(sums), norm, gain);
    }
};

// A lane's part of DIM numbers that a subwarp shares: a key, a query, or the column of a state that gives one answer.
struct Part {
    float4 vectors[VECTORS];

    DEVICE static u32 at(u32 vector) { return 4 * (vector * SUBWARP + threadIdx.x % SUBWARP); }

    DEVICE void load(const float* all) {
#pragma unroll
        for (u32 i = 0; i < VECTORS; ++i) vectors[i] = load4(all + at(i));
    }

    DEVICE void store(float* all) const {
#pragma unroll
        for (u32 i = 0; i < VECTORS; ++i) *reinterpret_cast<float4*>(all + at(i)) = vectors[i];
    }

    DEVICE float inner(const Part& other) const {
        float4 sum = {};
#pragma unroll
        for (u32 i = 0; i < VECTORS; ++i) sum = sum + vectors[i] * other.vectors[i];
        return sum_over<SUBWARP>((sum.x + sum.y) + (sum.z + sum.w));
    }

    // The delta rule on a column.
    DEVICE void update(const Part& key, float value, float decay, float beta) {
        const float correction = beta * (value - decay * inner(key));
#pragma unroll
        for (u32 i = 0; i < VECTORS; ++i) vectors[i] = vectors[i] * decay + key.vectors[i] * correction;
    }
};

DEVICE float* column_of(const DeltaNet& net, const Pass& pass, u32 table, u32 column) {
    return recurrent_state(pass, table, net.state) + column * DIM;
}

// A warp's gated norm of one head of outputs.
DEVICE void write_outputs(const DeltaNet& net, u32 row, u32 head, float4 outputs, float4 gain, float4 gates) {
    const float4 vector = normed(outputs, net.output_norm, gain);
    if (!is_spare()) net.out.put(row, head * DIM + own_column(), vector * net.gate_activation(gates));
}

// A block has key head blockIdx.x of chunk blockIdx.y, and its value heads in turn, so no other block needs the past
// that it overwrites. Its first two warps convolve the query and the key, and each further one a value head.
SHARING_KERNEL(THREADS, 2) delta_decode(DeltaNet net, Pass pass) {
    constexpr u32 SUBWARPS = THREADS / SUBWARP, ROUNDS = DIM / SUBWARPS;
    __shared__ float4 heads[WARPS][DIM / 4], outputs[WARPS][DIM / 4], gates[WARPS][DIM / 4], rules[WARPS];
    const auto numbers = [](float4* vectors) { return reinterpret_cast<float*>(vectors); };
    pdl_launch_dependents();
    const Chunk chunk = pass.chunks[blockIdx.y];
    const bool has_values = warp() >= 2 && u32(warp()) < 2 + net.group;
    const u32 first_head = blockIdx.x * net.group, value_head = first_head + (has_values ? warp() - 2 : 0);
    Convolution convolution(net, pass, chunk.table,
                            warp() < 2 ? warp() * net.key_heads + blockIdx.x : 2 * net.key_heads + value_head);
    if (warp() < 2 || has_values) convolution.load_past(net);
    const float A = net.A[value_head];
    const float4 gain = load_constant4(net.output_norm.gain + own_column());
    float* stored = column_of(net, pass, chunk.table, first_head * DIM + threadIdx.x / SUBWARP);
    Part state[ROUNDS], query, key;
#pragma unroll
    for (u32 round = 0; round < ROUNDS; ++round) state[round].load(stored + round * SUBWARPS * DIM);

    pdl_wait();
    if (warp() < 2 || has_values) {
        const float4 x = convolution.read(net, chunk.first),
                     gate = load_activation4(net.gates.row(chunk.first) + value_head * DIM + own_column());
        const float4 rule = net.decay_and_beta(chunk.first, value_head, A), head = convolution.next(net, x);
        if (!is_spare()) heads[warp()][lane()] = head, gates[warp()][lane()] = gate;
        if (lane() == 0) rules[warp()] = rule;
        convolution.store_past(net);
    }
    __syncthreads();

    query.load(numbers(heads[0])), key.load(numbers(heads[1]));
    for (u32 own = 2; own < 2 + net.group; ++own, stored += DIM * DIM) {
        // All rounds go through each stage together, since a store would keep the next round's loads behind it.
        const float4 rule = rules[own];
        float sums[ROUNDS];
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) {
            state[round].update(key, numbers(heads[own])[round * SUBWARPS + threadIdx.x / SUBWARP], rule.x, rule.y);
            sums[round] = state[round].inner(query);
        }
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) {
            if (threadIdx.x % SUBWARP == 0)
                numbers(outputs[own])[round * SUBWARPS + threadIdx.x / SUBWARP] = sums[round];
        }
        __syncthreads();
        if (u32(warp()) == own) {
            const u32 vector = own_column() / 4;
            write_outputs(net, chunk.first, value_head, outputs[own][vector], gain, gates[own][vector]);
        }
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) {
            state[round].store(stored + round * SUBWARPS * DIM);
            if (own + 1 < 2 + net.group) state[round].load(stored + (DIM + round * SUBWARPS) * DIM);
        }
    }
}

// Fills `heads`. A warp has one head of PIECE rows of chunk blockIdx.y. Only the first piece reads the stored past, so
// it is the one that replaces it.
SHARING_KERNEL(THREADS, 2) delta_inputs(DeltaNet net, Pass pass) {
    static_assert(PIECE >= TAPS - 1 && PIECE <= 32);
    pdl_launch_dependents();
    const Chunk chunk = pass.chunks[blockIdx.y];
    const u32 count = net.mixed.width / DIM, task = blockIdx.x * WARPS + warp(), head = task % count;
    const u32 first = chunk.first + task / count * PIECE, end = min(first + PIECE, chunk.first + chunk.len);
    if (first >= end) return;
    Convolution convolution(net, pass, chunk.table, head);
    pdl_wait();
    if (first == chunk.first) convolution.load_past(net);
    else
        for (u32 row = first - (TAPS - 1); row < first; ++row) convolution.push(convolution.read(net, row));
    float4 x = convolution.read(net, first);
    for (u32 row = first; row < end; ++row) {
        const float4 later = convolution.read(net, min(row + 1, end - 1)), vector = convolution.next(net, x);
        if (!is_spare()) *reinterpret_cast<float4*>(net.row_of_heads(row) + head * DIM + own_column()) = vector;
        x = later;
    }
    if (const u32 row = first + lane(); head >= 2 * net.key_heads && row < end) {
        const u32 value_head = head - 2 * net.key_heads;
        reinterpret_cast<float4*>(net.row_of_heads(row) + net.mixed.width)[value_head] =
            net.decay_and_beta(row, value_head, net.A[value_head]);
    }
    if (first != chunk.first) return;
    for (u32 row = max(end, chunk.first + chunk.len - min(chunk.len, TAPS - 1)); row < chunk.first + chunk.len; ++row)
        convolution.push(convolution.read(net, row));
    convolution.store_past(net);
}

// The rule, from `heads` to `outputs`. A subwarp has one column of chunk blockIdx.y. The rows come through two stages
// of PIECE lines, each a query, a key, the block's values, and the decay and beta.
SHARING_KERNEL(SCAN_THREADS, 4) delta_scan(DeltaNet net, Pass pass) {
    constexpr u32 SUBWARPS = SCAN_THREADS / SUBWARP, LINE = 2 * DIM + SUBWARPS + 4;
    pdl_launch_dependents();
    const Chunk chunk = pass.chunks[blockIdx.y];
    const u32 first_column = blockIdx.x * SUBWARPS, subwarp = threadIdx.x / SUBWARP, head = first_column / DIM;
    const u32 query_at = head / net.group * DIM, key_width = net.key_heads * DIM;
    const auto fetch = [&](u32 first) {
        for (u32 at = 4 * threadIdx.x; at < PIECE * LINE && first + at / LINE < chunk.len; at += 4 * SCAN_THREADS) {
            const u32 i = at % LINE;
            const u32 column = i < DIM                  ? query_at + i
                               : i < 2 * DIM            ? key_width + query_at + (i - DIM)
                               : i < 2 * DIM + SUBWARPS ? 2 * key_width + first_column + (i - 2 * DIM)
                                                        : net.mixed.width + 4 * head;
            cp_async(shared_base() + 4 * (first / PIECE % 2 * PIECE * LINE + at),
                     net.row_of_heads(chunk.first + first + at / LINE) + column);
        }
        cp_async_commit();
    };
    float* stored = column_of(net, pass, chunk.table, first_column + subwarp);
    Part state, query, key;
    state.load(stored);
    pdl_wait();
    fetch(0);
    float* output = net.outputs + u64(chunk.first) * net.value_heads() * DIM + first_column + subwarp;
    for (u32 first = 0; first < chunk.len; first += PIECE) {
        cp_async_wait<0>();
        __syncthreads();
        fetch(first + PIECE);
        const float* line = shared_pointer<float>(0) + first / PIECE % 2 * PIECE * LINE;
        const u32 count = min(u32(PIECE), chunk.len - first);
#pragma unroll 4
        for (u32 row = 0; row < count; ++row, line += LINE, output += net.value_heads() * DIM) {
            query.load(line), key.load(line + DIM);
            state.update(key, line[2 * DIM + subwarp], line[LINE - 4], line[LINE - 3]);
            const float own = state.inner(query);
            if (threadIdx.x % SUBWARP == 0) *output = own;
        }
    }
    state.store(stored);
}

// From `outputs` to the output. A warp has one value head, and blockIdx.y is its row.
SHARING_KERNEL(THREADS, 4) delta_outputs(DeltaNet net) {
    pdl_launch_dependents();
    const u32 row = blockIdx.y, head = blockIdx.x * WARPS + warp(), column = head * DIM + own_column();
    pdl_wait();
    if (head >= net.value_heads()) return;
    write_outputs(net, row, head, load_activation4(net.outputs + u64(row) * net.value_heads() * DIM + column),
                  load4(net.output_norm.gain + own_column()), load_activation4(net.gates.row(row) + column));
}
