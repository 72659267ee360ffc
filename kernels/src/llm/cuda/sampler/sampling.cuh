// How a block samples a token from logits, as `llm/sampler.rs` does. Top-k and top-p need no sort: each is a least
// rank, which is found four bits at a time.
#pragma once
#include "floats.cuh"
#include "pass.cuh"

constexpr int WARPS = THREADS / 32, ID_BITS = 20, BINS = 16;
constexpr u32 ID_MASK = (1 << ID_BITS) - 1;
constexpr float FULL_WEIGHT = float(1ull << 40);

struct Sampled {
    u32 id;
    float logprob;
};

struct Tokens {
    const float* logits;
    u32 count;
    float maximum, temperature;
};

// A greater logit ranks higher, and then a lower id.
DEVICE u64 rank_of(const Tokens& tokens, u32 id) {
    const u32 bits = tokens.logits[id] == 0 ? 0 : __float_as_uint(tokens.logits[id]);
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << ID_BITS | (ID_MASK - id);
}

DEVICE u64 weight_of_logit(const Tokens& tokens, float logit) {
    return u64(fmaxf(expf((logit - tokens.maximum) / tokens.temperature), 0.0f) * FULL_WEIGHT);  // 0 for a NaN
}

DEVICE u64 weight_of(const Tokens& tokens, u32 id) { return weight_of_logit(tokens, tokens.logits[id]); }

// Joins what each warp has found, and gives it to every thread.
template <class Number, class Join>
DEVICE Number over_warps(Number of_warp, Join join) {
    __shared__ Number scratch[WARPS];
    if (lane() == 0) scratch[warp()] = of_warp;
    __syncthreads();
    Number all = scratch[0];
    for (int i = 1; i < WARPS; ++i) all = join(all, scratch[i]);
    __syncthreads();  // another call overwrites the scratch
    return all;
}

// The least rank among the fewest top tokens whose weights, or else whose number, reach `goal`.
DEVICE u64 least_rank(const Tokens& tokens, bool by_weight, u64 goal) {
    __shared__ u64 bins[BINS][THREADS], totals[BINS];
    u64 prefix = 0;
    for (int shift = 32 + ID_BITS - 4;; shift -= 4) {
        for (int bin = 0; bin < BINS; ++bin) bins[bin][threadIdx.x] = 0;
        for (u32 id = threadIdx.x; id < tokens.count; id += THREADS) {
            const u64 digits = rank_of(tokens, id) >> shift;
            if (digits / BINS == prefix) bins[digits % BINS][threadIdx.x] += by_weight ? weight_of(tokens, id) : 1;
        }
        __syncthreads();
        for (int bin = warp(); bin < BINS; bin += WARPS) {
            u64 total = 0;
            for (int i = lane(); i < THREADS; i += 32) total += bins[bin][i];
            total = warp_sum(total);
            if (lane() == 0) totals[bin] = total;
        }
        __syncthreads();
        int bin = BINS - 1;
        while (bin > 0 && totals[bin] < goal) goal -= totals[bin--];
        prefix = prefix * BINS + bin;
        if (shift == 0 || totals[bin] == goal) return prefix << shift;
    }
}

// A thread's neighbouring ids. The weights are those of the tokens that are kept: before it, in it, and in all.
struct Share {
    u32 first, end;
    u64 before, own, all;
};

// Fills `before` and `all` from every thread's `own`.
DEVICE void add_up(Share& share) {
    __shared__ u64 scratch[WARPS];
    u64 through = share.own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const u64 lower = __shfl_sync(ALL_LANES, through, max(lane() - distance, 0));
        if (lane() >= distance) through += lower;
    }
    if (lane() == 31) scratch[warp()] = through;
    __syncthreads();
    share.before = through - share.own, share.all = 0;
    for (int i = 0; i < WARPS; ++i) share.before += i < warp() ? scratch[i] : 0, share.all += scratch[i];
    __syncthreads();  // another call overwrites the scratch
}

// A thread's share of `count` items, with no weights yet.
DEVICE Share share_of(u32 count) {
    const u32 each = (count + THREADS - 1) / THREADS;
    return {threadIdx.x * each, min((threadIdx.x + 1) * each, count), 0, 0, 0};
}

DEVICE Share share_out(const Tokens& tokens, u64 least) {
    Share share = share_of(tokens.count);
    for (u32 id = share.first; id < share.end; ++id)
        share.own += rank_of(tokens, id) >= least ? weight_of(tokens, id) : 0;
    add_up(share);
    return share;
}

// The id at which the weights of the tokens from rank `least` up pass `point`. Like every draw, it gives that to one
// thread and SAMPLE to the others.
DEVICE u32 token_at(const Tokens& tokens, const Share& share, u64 least, u64 point) {
    u64 sum = share.before;
    for (u32 id = share.first; id < share.end && sum <= point && point < share.before + share.own; ++id) {
        sum += rank_of(tokens, id) >= least ? weight_of(tokens, id) : 0;
        if (sum > point) return id;
    }
    return SAMPLE;
}

DEVICE u32 sample_token(const Tokens& tokens, const SamplingParams& sampling) {
    u64 least = sampling.top_k > 0 && sampling.top_k < tokens.count ? least_rank(tokens, false, sampling.top_k) : 0;
    if (sampling.top_p < 1) {
        const u64 goal = u64(double(sampling.top_p) * double(share_out(tokens, least).all));
        least = max(least, least_rank(tokens, true, max(goal, 1ull)));
    }
    const Share share = share_out(tokens, least);
    return token_at(tokens, share, least, __umul64hi(sampling.random, share.all));
}
