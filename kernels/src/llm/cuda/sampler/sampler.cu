// Samples tokens with the whole GPU. First a warp reduces each *group* of THREADS logits; then one block for each
// logits row looks only at those summaries, and into the groups that matter. It samples the token that the host would.
#include "instructions.cuh"
#include "sampling.cuh"

constexpr u32 GROUP = THREADS, LANE_IDS = GROUP / 32;

struct Sampler {
    const float* logits;     // [logits rows][count]
    float *maxima, *totals;  // [logits rows][groups]: the greatest logit, and Σ exp(logit − that)
    u64* masses;             // [logits rows][groups]: the weights, then scratch
    float* kept_logits;      // [logits rows][count]: the candidates for top-k and top-p, in the order of their ids
    u32* kept_ids;
    u32 count, groups;

    DEVICE Sampler of(u32 logits_row) const {
        const u32 by_id = logits_row * count, by_group = logits_row * groups;
        return {logits + by_id,
                maxima + by_group,
                totals + by_group,
                masses + by_group,
                kept_logits + by_id,
                kept_ids + by_id,
                count,
                groups};
    }

    // A lane's logits of a group, 32 ids apart. Those past the end are −∞.
    DEVICE void read(u32 group, float (&own)[LANE_IDS]) const {
#pragma unroll
        for (u32 i = 0; i < LANE_IDS; ++i) {
            const u32 id = group * GROUP + 32 * i + lane();
            own[i] = id < count ? load_activation(logits + id) : __uint_as_float(0xff800000);
        }
    }

    DEVICE Tokens group_of(const Tokens& all, u32 group) const {
        return {logits + group * GROUP, min(GROUP, count - group * GROUP), all.maximum, all.temperature};
    }

    // The group of the top token, for every thread.
    DEVICE u32 best_group() const { return argmax({maxima, groups}); }

    DEVICE static u32 argmax(const Tokens& tokens) {
        u64 best = 0;
        for (u32 id = threadIdx.x; id < tokens.count; id += THREADS) best = max(best, rank_of(tokens, id));
        return ID_MASK - u32(over_warps(warp_max(best), [](u64 a, u64 b) { return max(a, b); }) & ID_MASK);
    }
};

DEVICE bool has_top_k(const SamplingParams& sampling, u32 count) {
    return sampling.top_k > 0 && sampling.top_k < count;
}

DEVICE u64 block_sum(u64 own) {
    return over_warps(warp_sum(own), [](u64 a, u64 b) { return a + b; });
}

// Fills `maxima` and `totals`. blockIdx.y is the logits row.
SHARING_KERNEL(THREADS, 4) reduce_groups(Sampler all) {
    pdl_launch_dependents();
    const Sampler sampler = all.of(blockIdx.y);
    const u32 group = blockIdx.x * WARPS + warp();
    pdl_wait();
    if (group >= sampler.groups) return;
    float own[LANE_IDS], maximum = -3e38f, total = 0;
    sampler.read(group, own);
#pragma unroll
    for (u32 i = 0; i < LANE_IDS; ++i) maximum = fmaxf(maximum, own[i]);
    maximum = warp_max(maximum);
#pragma unroll
    for (u32 i = 0; i < LANE_IDS; ++i) total += expf(own[i] - maximum);
    total = warp_sum(total);
    if (lane() == 0) sampler.maxima[group] = maximum, sampler.totals[group] = total;
}

// Fills `masses`, which only a draw at a temperature and without top-k needs.
SHARING_KERNEL(THREADS, 4) weigh_groups(Sampler all, Pass pass) {
    pdl_launch_dependents();
    const Sampler sampler = all.of(blockIdx.y);
    const SamplingParams sampling = pass.logits_rows[blockIdx.y].sampling;
    const u32 group = blockIdx.x * WARPS + warp();
    pdl_wait();
    if (sampling.temperature == 0 || has_top_k(sampling, sampler.count)) return;
    float own[LANE_IDS], maximum = -3e38f;
    sampler.read(group, own);
#pragma unroll 4
    for (u32 other = threadIdx.x; other < sampler.groups; other += THREADS)
        maximum = fmaxf(maximum, sampler.maxima[other]);
    maximum = over_warps(warp_max(maximum), [](float a, float b) { return max(a, b); });
    u64 mass = 0;
#pragma unroll
    for (const float logit : own) mass += weight_of_logit({nullptr, 0, maximum, sampling.temperature}, logit);
    mass = warp_sum(mass);
    if (lane() == 0 && group < sampler.groups) sampler.masses[group] = mass;
}

// Turns `masses` into the sums of those before each, and returns the sum of all.
DEVICE u64 accumulate(const Sampler& sampler) {
    Share share = share_of(sampler.groups);
    for (u32 group = share.first; group < share.end; ++group) share.own += sampler.masses[group];
    add_up(share);
    for (u32 group = share.first; group < share.end; ++group) {
        const u64 mass = sampler.masses[group];
        sampler.masses[group] = share.before, share.before += mass;
    }
    __syncthreads();
    return share.all;
}

// With neither top-k nor top-p.
DEVICE u32 sample_from_all(const Sampler& sampler, const Tokens& tokens, u64 random) {
    const u64 point = __umul64hi(random, accumulate(sampler));
    u64 begun = 0;
    for (u32 group = threadIdx.x; group < sampler.groups; group += THREADS) begun += sampler.masses[group] <= point;
    const u32 group = block_sum(begun) - 1;
    const Tokens own = sampler.group_of(tokens, group);
    const u32 id = token_at(own, share_out(own, 0), 0, point - sampler.masses[group]);
    return id == SAMPLE ? SAMPLE : group * GROUP + id;
}

// Counts the logits from `floor` up in each group, or else copies them to the places that `masses` gives.
DEVICE void compact_candidates(const Sampler& sampler, float floor, bool copies) {
    for (u32 first = warp(); first < sampler.groups; first += THREADS) {
        const u32 own_group = first + lane() * WARPS;
        const bool has_any = own_group < sampler.groups && sampler.maxima[own_group] >= floor;
        if (!copies && !has_any && own_group < sampler.groups) sampler.masses[own_group] = 0;
        for (u32 left = __ballot_sync(ALL_LANES, has_any); left != 0; left &= left - 1) {
            const u32 group = first + (__ffs(left) - 1) * WARPS;
            u32 place = copies ? sampler.masses[group] : 0;
            float own[LANE_IDS];
            sampler.read(group, own);
#pragma unroll
            for (u32 i = 0; i < LANE_IDS; ++i) {
                const u32 kept = __ballot_sync(ALL_LANES, own[i] >= floor),
                          to = place + __popc(kept & ((1u << lane()) - 1));
                if (copies && own[i] >= floor)
                    sampler.kept_logits[to] = own[i], sampler.kept_ids[to] = group * GROUP + 32 * i + lane();
                place += __popc(kept);
            }
            if (!copies && lane() == 0) sampler.masses[group] = place;
        }
    }
    __syncthreads();
}

// The tokens with logits from `floor` up. Their order is that of their ids, so they rank as they did.
DEVICE Tokens candidates(const Sampler& sampler, const Tokens& tokens, float floor) {
    floor = fmaxf(floor, -3.4e38f);
    compact_candidates(sampler, floor, false);
    const u32 count = accumulate(sampler);
    compact_candidates(sampler, floor, true);
    return {sampler.kept_logits, count, tokens.maximum, tokens.temperature};
}

// At least k tokens reach the least of the k greatest tops.
DEVICE float floor_of_top_k(const Sampler& sampler, u32 k) {
    if (k > sampler.groups) return -3.4e38f;
    const Tokens maxima = {sampler.maxima, sampler.groups};
    const u64 least = least_rank(maxima, false, k);
    float lowest = 3.4e38f;
    for (u32 group = threadIdx.x; group < sampler.groups; group += THREADS) {
        if (rank_of(maxima, group) >= least) lowest = fminf(lowest, sampler.maxima[group]);
    }
    return -over_warps(warp_max(-lowest), [](float a, float b) { return max(a, b); });
}

DEVICE u32 sample_top_k_top_p(const Sampler& sampler, const Tokens& tokens, const SamplingParams& sampling) {
    u32 place;
    if (has_top_k(sampling, sampler.count)) {
        place = sample_token(candidates(sampler, tokens, floor_of_top_k(sampler, sampling.top_k)), sampling);
    } else {
        // Tokens under this floor weigh less than half of what top-p leaves out, all of them together.
        const u64 all = accumulate(sampler);
        const float weight = 0.5f * (1 - sampling.top_p) * (all / FULL_WEIGHT) / sampler.count;
        const float floor = tokens.maximum + tokens.temperature * logf(weight);
        const Tokens kept = candidates(sampler, tokens, floor - 1e-6f * fabsf(floor));
        const u64 least = least_rank(kept, true, max(u64(double(sampling.top_p) * double(all)), 1ull));
        const Share share = share_out(kept, least);
        place = token_at(kept, share, least, __umul64hi(sampling.random, share.all));
    }
    return place == SAMPLE ? SAMPLE : sampler.kept_ids[place];
}

// A block has one logits row.
KERNEL(THREADS) sample_tokens(Sampled* sampled, Sampler all, Pass pass) {
    const Sampler sampler = all.of(blockIdx.x);
    const LogitsRow logits_row = pass.logits_rows[blockIdx.x];
    pdl_wait();
    const u32 best = sampler.best_group();
    const Tokens tokens = {sampler.logits, sampler.count, sampler.maxima[best], logits_row.sampling.temperature};
    float total = 0;
    for (u32 group = threadIdx.x; group < sampler.groups; group += THREADS)
        total += sampler.totals[group] * expf(sampler.maxima[group] - tokens.maximum);
    total = over_warps(warp_sum(total), [](float a, float b) { return a + b; });

    // Logits that are not finite make the total a NaN, and nothing can be drawn from them.
    u32 id = logits_row.target;
    if (id == SAMPLE && tokens.temperature > 0 && total >= 1) {
        const bool is_narrowed = has_top_k(logits_row.sampling, sampler.count) || logits_row.sampling.top_p < 1;
        id = is_narrowed ? sample_top_k_top_p(sampler, tokens, logits_row.sampling)
                         : sample_from_all(sampler, tokens, logits_row.sampling.random);
    } else {
        if (id == SAMPLE) id = best * GROUP + Sampler::argmax(sampler.group_of(tokens, best));
        if (threadIdx.x > 0) id = SAMPLE;
    }
    if (id != SAMPLE) sampled[blockIdx.x] = {id, sampler.logits[id] - tokens.maximum - logf(total)};
}
