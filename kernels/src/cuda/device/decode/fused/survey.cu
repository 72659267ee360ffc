// Chooses tokens with the whole GPU. First a warp sums up each *group* of THREADS logits; then one block for each pick
// looks only at those summaries, and into the groups that matter. It draws the token that the host would.
#include "draw.cuh"
#include "instructions.cuh"

constexpr u32 GROUP = THREADS, LANE_IDS = GROUP / 32;

struct Survey {
    const float* logits;   // [picks][count]
    float *tops, *totals;  // [picks][groups]: the greatest logit, and Σ exp(logit − that)
    u64* masses;           // [picks][groups]: the weights, then scratch
    float* kept_logits;    // [picks][count]: the candidates for top-k and top-p, in the order of their ids
    u32* kept_ids;
    u32 count, groups;

    DEVICE Survey of(u32 pick) const {
        const u32 by_id = pick * count, by_group = pick * groups;
        return {logits + by_id,
                tops + by_group,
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
            own[i] = id < count ? fresh(logits + id) : __uint_as_float(0xff800000);
        }
    }

    DEVICE Tokens group_of(const Tokens& all, u32 group) const {
        return {logits + group * GROUP, min(GROUP, count - group * GROUP), all.top, all.temperature};
    }

    // The group of the likeliest token, for every thread.
    DEVICE u32 best_group() const { return likeliest({tops, groups}); }

    DEVICE static u32 likeliest(const Tokens& tokens) {
        u64 best = 0;
        for (u32 id = threadIdx.x; id < tokens.count; id += THREADS) best = max(best, rank_of(tokens, id));
        return ID_MASK - u32(over_warps(warp_max(best), [](u64 a, u64 b) { return max(a, b); }) & ID_MASK);
    }
};

DEVICE bool has_top_k(const Draw& draw, u32 count) { return draw.top_k > 0 && draw.top_k < count; }

DEVICE u64 block_sum(u64 own) {
    return over_warps(warp_sum(own), [](u64 a, u64 b) { return a + b; });
}

// Fills `tops` and `totals`. blockIdx.y is the pick.
SHARING_KERNEL(THREADS, 4) survey_groups(Survey all) {
    let_next_start();
    const Survey survey = all.of(blockIdx.y);
    const u32 group = blockIdx.x * WARPS + warp();
    await_earlier();
    if (group >= survey.groups) return;
    float own[LANE_IDS], top = -3e38f, total = 0;
    survey.read(group, own);
#pragma unroll
    for (u32 i = 0; i < LANE_IDS; ++i) top = fmaxf(top, own[i]);
    top = warp_max(top);
#pragma unroll
    for (u32 i = 0; i < LANE_IDS; ++i) total += expf(own[i] - top);
    total = warp_sum(total);
    if (lane() == 0) survey.tops[group] = top, survey.totals[group] = total;
}

// Fills `masses`, which only a draw at a temperature and without top-k needs.
SHARING_KERNEL(THREADS, 4) weigh_groups(Survey all, Pass pass) {
    let_next_start();
    const Survey survey = all.of(blockIdx.y);
    const Draw draw = pass.picks[blockIdx.y].draw;
    const u32 group = blockIdx.x * WARPS + warp();
    await_earlier();
    if (draw.temperature == 0 || has_top_k(draw, survey.count)) return;
    float own[LANE_IDS], top = -3e38f;
    survey.read(group, own);
#pragma unroll 4
    for (u32 other = threadIdx.x; other < survey.groups; other += THREADS) top = fmaxf(top, survey.tops[other]);
    top = over_warps(warp_max(top), [](float a, float b) { return max(a, b); });
    u64 mass = 0;
#pragma unroll
    for (const float logit : own) mass += weight_of_logit({nullptr, 0, top, draw.temperature}, logit);
    mass = warp_sum(mass);
    if (lane() == 0 && group < survey.groups) survey.masses[group] = mass;
}

// Turns `masses` into the sums of those before each, and returns the sum of all.
DEVICE u64 accumulate(const Survey& survey) {
    Share share = share_of(survey.groups);
    for (u32 group = share.first; group < share.end; ++group) share.own += survey.masses[group];
    add_up(share);
    for (u32 group = share.first; group < share.end; ++group) {
        const u64 mass = survey.masses[group];
        survey.masses[group] = share.before, share.before += mass;
    }
    __syncthreads();
    return share.all;
}

// With neither top-k nor top-p.
DEVICE u32 draw_from_all(const Survey& survey, const Tokens& tokens, u64 random) {
    const u64 point = __umul64hi(random, accumulate(survey));
    u64 begun = 0;
    for (u32 group = threadIdx.x; group < survey.groups; group += THREADS) begun += survey.masses[group] <= point;
    const u32 group = block_sum(begun) - 1;
    const Tokens own = survey.group_of(tokens, group);
    const u32 id = token_at(own, share_out(own, 0), 0, point - survey.masses[group]);
    return id == DRAWN ? DRAWN : group * GROUP + id;
}

// Counts the logits from `floor` up in each group, or else copies them to the places that `masses` gives.
DEVICE void sift(const Survey& survey, float floor, bool copies) {
    for (u32 first = warp(); first < survey.groups; first += THREADS) {
        const u32 own_group = first + lane() * WARPS;
        const bool has_any = own_group < survey.groups && survey.tops[own_group] >= floor;
        if (!copies && !has_any && own_group < survey.groups) survey.masses[own_group] = 0;
        for (u32 left = __ballot_sync(ALL_LANES, has_any); left != 0; left &= left - 1) {
            const u32 group = first + (__ffs(left) - 1) * WARPS;
            u32 place = copies ? survey.masses[group] : 0;
            float own[LANE_IDS];
            survey.read(group, own);
#pragma unroll
            for (u32 i = 0; i < LANE_IDS; ++i) {
                const u32 kept = __ballot_sync(ALL_LANES, own[i] >= floor),
                          to = place + __popc(kept & ((1u << lane()) - 1));
                if (copies && own[i] >= floor)
                    survey.kept_logits[to] = own[i], survey.kept_ids[to] = group * GROUP + 32 * i + lane();
                place += __popc(kept);
            }
            if (!copies && lane() == 0) survey.masses[group] = place;
        }
    }
    __syncthreads();
}

// The tokens with logits from `floor` up. Their order is that of their ids, so they rank as they did.
DEVICE Tokens candidates(const Survey& survey, const Tokens& tokens, float floor) {
    floor = fmaxf(floor, -3.4e38f);
    sift(survey, floor, false);
    const u32 count = accumulate(survey);
    sift(survey, floor, true);
    return {survey.kept_logits, count, tokens.top, tokens.temperature};
}

// At least k tokens reach the least of the k greatest tops.
DEVICE float floor_of_top_k(const Survey& survey, u32 k) {
    if (k > survey.groups) return -3.4e38f;
    const Tokens tops = {survey.tops, survey.groups};
    const u64 least = least_rank(tops, false, k);
    float lowest = 3.4e38f;
    for (u32 group = threadIdx.x; group < survey.groups; group += THREADS) {
        if (rank_of(tops, group) >= least) lowest = fminf(lowest, survey.tops[group]);
    }
    return -over_warps(warp_max(-lowest), [](float a, float b) { return max(a, b); });
}

DEVICE u32 draw_from_likeliest(const Survey& survey, const Tokens& tokens, const Draw& draw) {
    u32 place;
    if (has_top_k(draw, survey.count)) {
        place = draw_token(candidates(survey, tokens, floor_of_top_k(survey, draw.top_k)), draw);
    } else {
        // Tokens under this floor weigh less than half of what top-p leaves out, all of them together.
        const u64 all = accumulate(survey);
        const float weight = 0.5f * (1 - draw.top_p) * (all / FULL_WEIGHT) / survey.count;
        const float floor = tokens.top + tokens.temperature * logf(weight);
        const Tokens kept = candidates(survey, tokens, floor - 1e-6f * fabsf(floor));
        const u64 least = least_rank(kept, true, max(u64(double(draw.top_p) * double(all)), 1ull));
        const Share share = share_out(kept, least);
        place = token_at(kept, share, least, __umul64hi(draw.random, share.all));
    }
    return place == DRAWN ? DRAWN : survey.kept_ids[place];
}

// A block has one pick.
KERNEL(THREADS) choose_surveyed(Chosen* chosen, Survey all, Pass pass) {
    const Survey survey = all.of(blockIdx.x);
    const Pick pick = pass.picks[blockIdx.x];
    await_earlier();
    const u32 best = survey.best_group();
    const Tokens tokens = {survey.logits, survey.count, survey.tops[best], pick.draw.temperature};
    float total = 0;
    for (u32 group = threadIdx.x; group < survey.groups; group += THREADS)
        total += survey.totals[group] * expf(survey.tops[group] - tokens.top);
    total = over_warps(warp_sum(total), [](float a, float b) { return a + b; });

    // Logits that are not finite make the total a NaN, and nothing can be drawn from them.
    u32 id = pick.target;
    if (id == DRAWN && tokens.temperature > 0 && total >= 1) {
        const bool is_narrowed = has_top_k(pick.draw, survey.count) || pick.draw.top_p < 1;
        id = is_narrowed ? draw_from_likeliest(survey, tokens, pick.draw)
                         : draw_from_all(survey, tokens, pick.draw.random);
    } else {
        if (id == DRAWN) id = best * GROUP + Survey::likeliest(survey.group_of(tokens, best));
        if (threadIdx.x > 0) id = DRAWN;
    }
    if (id != DRAWN) chosen[blockIdx.x] = {id, survey.logits[id] - tokens.top - logf(total)};
}
