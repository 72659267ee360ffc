// A whole gated DeltaNet between its products, for key and value heads of DIM numbers: the convolution, its
// activation, the norms of queries and keys, the delta rule, and the gated norm of the answers.
//
// A step, where every run is one token, is one kernel. Longer runs take three, so that only the rule goes in order.
#include "activation.cuh"
#include "pass.cuh"

constexpr u32 WARPS = THREADS / 32, TAPS = 4;
// The lanes that hold one column of a state, and the fours that each has.
constexpr u32 TEAM = 8, FOURS = DIM / (4 * TEAM);
static_assert(DIM % 32 == 0 && DIM <= 128);

struct DeltaNet {
    Source mixed;  // heads of queries, then of keys, then of values
    Source times, strengths, gates;
    const float *taps, *rates;
    float* heads;    // [rows][mixed's heads and then, for each value head, four numbers: decay, strength and padding]
    float* answers;  // [rows][value heads][DIM]
    Norm query_norm, key_norm, answer_norm;
    Sink out;
    Activation mixed_activation, gate_activation;
    u32 past, state, key_heads, group;

    DEVICE u32 value_heads() const { return key_heads * group; }
    DEVICE float* row_of_heads(u32 row) const { return heads + u64(row) * (mixed.width + 4 * value_heads()); }

    DEVICE float4 decay_and_strength(u32 row, u32 head, float rate) const {
        const float time = fresh(times.row(row) + head), strength = fresh(strengths.row(row) + head);
        return {expf(-rate * softplus(time)), quick_sigmoid(strength), 0, 0};
    }
};

// Where a warp has a head, a lane has four numbers of it. The spare lanes of a short head repeat the others.
DEVICE u32 own_column() { return 4 * lane() % DIM; }
DEVICE bool is_spare() { return 4 * lane() >= DIM; }

DEVICE float4 normed(float4 four, const Norm& norm, float4 gain) {
    const float squares = warp_sum(is_spare() ? 0 : dot(four, four));
    return norm.gain ? four * norm.factor(squares, DIM) * gain : four;
}

// A warp's convolution of one head of `mixed`, a row at a time.
class Convolution {
    float4 taps[TAPS], past[TAPS - 1], gain;  // taps[i] is channel i's
    Norm norm;
    float* stored;
    u32 channel;

public:
    DEVICE Convolution(const DeltaNet& net, const Pass& pass, u32 slot, u32 head) : channel(head * DIM + own_column()) {
        norm = head < net.key_heads ? net.query_norm : head < 2 * net.key_heads ? net.key_norm : Norm{};
        gain = norm.gain ? load4(norm.gain + own_column()) : float4{};
        stored = static_cast<float*>(memory_of(pass, slot, net.past)) + channel;
#pragma unroll
        for (u32 i = 0; i < TAPS; ++i) taps[i] = load4(net.taps + (channel + i) * TAPS);
    }

    // Starts where the sequence's last pass ended.
    DEVICE void recall(const DeltaNet& net) {
#pragma unroll
        for (u32 i = 0; i < TAPS - 1; ++i) past[i] = load4(stored + i * net.mixed.width);
    }

    DEVICE void remember(const DeltaNet& net) const {
#pragma unroll
        for (u32 i = 0; i < TAPS - 1; ++i) {
            if (!is_spare()) *reinterpret_cast<float4*>(stored + i * net.mixed.width) = past[i];
        }
    }

    DEVICE float4 read(const DeltaNet& net, u32 row) const { return fresh4(net.mixed.row(row) + channel); }

    DEVICE void push(float4 x) { past[0] = past[1], past[1] = past[2], past[2] = x; }

    DEVICE float4 next(const DeltaNet& net, float4 x) {
        const float4 sums = {
            dot(taps[0], {past[0].x, past[1].x, past[2].x, x.x}), dot(taps[1], {past[0].y, past[1].y, past[2].y, x.y}),
            dot(taps[2], {past[0].z, past[1].z, past[2].z, x.z}), dot(taps[3], {past[0].w, past[1].w, past[2].w, x.w})};
        push(x);
        return normed(net.mixed_activation(sums), norm, gain);
    }
};

// A lane's part of DIM numbers that a team shares: a key, a query, or the column of a state that gives one answer.
struct Part {
    float4 fours[FOURS];

    DEVICE static u32 at(u32 four) { return 4 * (four * TEAM + threadIdx.x % TEAM); }

    DEVICE void load(const float* all) {
#pragma unroll
        for (u32 i = 0; i < FOURS; ++i) fours[i] = load4(all + at(i));
    }

    DEVICE void store(float* all) const {
#pragma unroll
        for (u32 i = 0; i < FOURS; ++i) *reinterpret_cast<float4*>(all + at(i)) = fours[i];
    }

    DEVICE float times(const Part& other) const {
        float4 sum = {};
#pragma unroll
        for (u32 i = 0; i < FOURS; ++i) sum = sum + fours[i] * other.fours[i];
        return sum_over<TEAM>((sum.x + sum.y) + (sum.z + sum.w));
    }

    // The delta rule on a column.
    DEVICE void learn(const Part& key, float value, float decay, float strength) {
        const float correction = strength * (value - decay * times(key));
#pragma unroll
        for (u32 i = 0; i < FOURS; ++i) fours[i] = fours[i] * decay + key.fours[i] * correction;
    }
};

DEVICE float* column_of(const DeltaNet& net, const Pass& pass, u32 slot, u32 column) {
    return static_cast<float*>(memory_of(pass, slot, net.state)) + column * DIM;
}

// A warp's gated norm of one head of answers.
DEVICE void write_answers(const DeltaNet& net, u32 row, u32 head, float4 answers, float4 gain, float4 gates) {
    const float4 four = normed(answers, net.answer_norm, gain);
    if (!is_spare()) net.out.put(row, head * DIM + own_column(), four * net.gate_activation(gates));
}

// A block has key head blockIdx.x of run blockIdx.y, and its value heads in turn, so no other block needs the past
// that it overwrites. Its first two warps convolve the query and the key, and each further one a value head.
SHARING_KERNEL(THREADS, 2) delta_step(DeltaNet net, Pass pass) {
    constexpr u32 TEAMS = THREADS / TEAM, ROUNDS = DIM / TEAMS;
    __shared__ float4 heads[WARPS][DIM / 4], answers[WARPS][DIM / 4], gates[WARPS][DIM / 4], rules[WARPS];
    const auto numbers = [](float4* fours) { return reinterpret_cast<float*>(fours); };
    let_next_start();
    const Run run = pass.runs[blockIdx.y];
    const bool has_values = warp() >= 2 && u32(warp()) < 2 + net.group;
    const u32 first_head = blockIdx.x * net.group, value_head = first_head + (has_values ? warp() - 2 : 0);
    Convolution convolution(net, pass, run.slot,
                            warp() < 2 ? warp() * net.key_heads + blockIdx.x : 2 * net.key_heads + value_head);
    if (warp() < 2 || has_values) convolution.recall(net);
    const float rate = net.rates[value_head];
    const float4 gain = fixed4(net.answer_norm.gain + own_column());
    float* stored = column_of(net, pass, run.slot, first_head * DIM + threadIdx.x / TEAM);
    Part state[ROUNDS], query, key;
#pragma unroll
    for (u32 round = 0; round < ROUNDS; ++round) state[round].load(stored + round * TEAMS * DIM);

    await_earlier();
    if (warp() < 2 || has_values) {
        const float4 x = convolution.read(net, run.first),
                     gate = fresh4(net.gates.row(run.first) + value_head * DIM + own_column());
        const float4 rule = net.decay_and_strength(run.first, value_head, rate), head = convolution.next(net, x);
        if (!is_spare()) heads[warp()][lane()] = head, gates[warp()][lane()] = gate;
        if (lane() == 0) rules[warp()] = rule;
        convolution.remember(net);
    }
    __syncthreads();

    query.load(numbers(heads[0])), key.load(numbers(heads[1]));
    for (u32 own = 2; own < 2 + net.group; ++own, stored += DIM * DIM) {
        // All rounds go through each stage together, since a store would keep the next round's loads behind it.
        const float4 rule = rules[own];
        float sums[ROUNDS];
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) {
            state[round].learn(key, numbers(heads[own])[round * TEAMS + threadIdx.x / TEAM], rule.x, rule.y);
            sums[round] = state[round].times(query);
        }
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) {
            if (threadIdx.x % TEAM == 0) numbers(answers[own])[round * TEAMS + threadIdx.x / TEAM] = sums[round];
        }
        __syncthreads();
        if (u32(warp()) == own) {
            const u32 four = own_column() / 4;
            write_answers(net, run.first, value_head, answers[own][four], gain, gates[own][four]);
        }
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) {
            state[round].store(stored + round * TEAMS * DIM);
            if (own + 1 < 2 + net.group) state[round].load(stored + (DIM + round * TEAMS) * DIM);
        }
    }
}

// Fills `heads`. A warp has one head of PIECE rows of run blockIdx.y. Only the first piece reads the stored past, so
// it is the one that replaces it.
SHARING_KERNEL(THREADS, 2) delta_inputs(DeltaNet net, Pass pass) {
    static_assert(PIECE >= TAPS - 1 && PIECE <= 32);
    let_next_start();
    const Run run = pass.runs[blockIdx.y];
    const u32 count = net.mixed.width / DIM, task = blockIdx.x * WARPS + warp(), head = task % count;
    const u32 first = run.first + task / count * PIECE, end = min(first + PIECE, run.first + run.len);
    if (first >= end) return;
    Convolution convolution(net, pass, run.slot, head);
    await_earlier();
    if (first == run.first) convolution.recall(net);
    else
        for (u32 row = first - (TAPS - 1); row < first; ++row) convolution.push(convolution.read(net, row));
    float4 x = convolution.read(net, first);
    for (u32 row = first; row < end; ++row) {
        const float4 later = convolution.read(net, min(row + 1, end - 1)), four = convolution.next(net, x);
        if (!is_spare()) *reinterpret_cast<float4*>(net.row_of_heads(row) + head * DIM + own_column()) = four;
        x = later;
    }
    if (const u32 row = first + lane(); head >= 2 * net.key_heads && row < end) {
        const u32 value_head = head - 2 * net.key_heads;
        reinterpret_cast<float4*>(net.row_of_heads(row) + net.mixed.width)[value_head] =
            net.decay_and_strength(row, value_head, net.rates[value_head]);
    }
    if (first != run.first) return;
    for (u32 row = max(end, run.first + run.len - min(run.len, TAPS - 1)); row < run.first + run.len; ++row)
        convolution.push(convolution.read(net, row));
    convolution.remember(net);
}

// The rule, from `heads` to `answers`. A team has one column of run blockIdx.y. The rows come through two stages of
// PIECE lines, each a query, a key, the block's values, and the decay and strength.
SHARING_KERNEL(SCAN_THREADS, 4) delta_scan(DeltaNet net, Pass pass) {
    constexpr u32 TEAMS = SCAN_THREADS / TEAM, LINE = 2 * DIM + TEAMS + 4;
    let_next_start();
    const Run run = pass.runs[blockIdx.y];
    const u32 first_column = blockIdx.x * TEAMS, team = threadIdx.x / TEAM, head = first_column / DIM;
    const u32 query_at = head / net.group * DIM, key_width = net.key_heads * DIM;
    const auto fetch = [&](u32 first) {
        for (u32 at = 4 * threadIdx.x; at < PIECE * LINE && first + at / LINE < run.len; at += 4 * SCAN_THREADS) {
            const u32 i = at % LINE;
            const u32 column = i < DIM               ? query_at + i
                               : i < 2 * DIM         ? key_width + query_at + (i - DIM)
                               : i < 2 * DIM + TEAMS ? 2 * key_width + first_column + (i - 2 * DIM)
                                                     : net.mixed.width + 4 * head;
            copy_async(shared_base() + 4 * (first / PIECE % 2 * PIECE * LINE + at),
                       net.row_of_heads(run.first + first + at / LINE) + column);
        }
        commit_copies();
    };
    float* stored = column_of(net, pass, run.slot, first_column + team);
    Part state, query, key;
    state.load(stored);
    await_earlier();
    fetch(0);
    float* answer = net.answers + u64(run.first) * net.value_heads() * DIM + first_column + team;
    for (u32 first = 0; first < run.len; first += PIECE) {
        await_copies<0>();
        __syncthreads();
        fetch(first + PIECE);
        const float* line = shared_pointer<float>(0) + first / PIECE % 2 * PIECE * LINE;
        const u32 count = min(u32(PIECE), run.len - first);
#pragma unroll 4
        for (u32 row = 0; row < count; ++row, line += LINE, answer += net.value_heads() * DIM) {
            query.load(line), key.load(line + DIM);
            state.learn(key, line[2 * DIM + team], line[LINE - 4], line[LINE - 3]);
            const float own = state.times(query);
            if (threadIdx.x % TEAM == 0) *answer = own;
        }
    }
    state.store(stored);
}

// From `answers` to the output. A warp has one value head, and blockIdx.y is its row.
SHARING_KERNEL(THREADS, 4) delta_outputs(DeltaNet net) {
    let_next_start();
    const u32 row = blockIdx.y, head = blockIdx.x * WARPS + warp(), column = head * DIM + own_column();
    await_earlier();
    if (head >= net.value_heads()) return;
    write_answers(net, row, head, fresh4(net.answers + u64(row) * net.value_heads() * DIM + column),
                  load4(net.answer_norm.gain + own_column()), fresh4(net.gates.row(row) + column));
}
