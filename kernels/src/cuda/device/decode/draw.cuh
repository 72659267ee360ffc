// How a block draws a token from logits, as `decode/sample.rs` does. Top-k and top-p need no sort: each is a least
// rank, which is found four bits at a time.
#pragma once
#include "floats.cuh"
#include "pass.cuh"

constexpr int WARPS = THREADS / 32, ID_BITS = 20, BINS = 16;
constexpr u32 ID_MASK = (1 << ID_BITS) - 1;
constexpr float FULL_WEIGHT = float(1ull << 40);

struct Chosen {
    u32 id;
    float logprob;
};

struct Tokens {
    const float* logits;
    u32 count;
    float top, temperature;
};

// A greater logit ranks higher, and then a lower id.
DEVICE u64 rank_of(const Tokens& tokens, u32 id) {
    const u32 bits = tokens.logits[id] == 0 ? 0 : __float_as_uint(tokens.logits[id]);
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << ID_BITS | (ID_MASK - id);
}

DEVICE u64 weight_of(const Tokens& tokens, u32 id) {
    return u64(fmaxf(expf((tokens.logits[id] - tokens.top) / tokens.temperature), 0.0f) * FULL_WEIGHT);  // 0 for a NaN
}

// Joins what each warp has found, and gives it to every thread.
template <class Number, class Join>
DEVICE Number over_warps(Number of_warp, Join join) {
    __shared__ Number board[WARPS];
    if (lane() == 0) board[warp()] = of_warp;
    __syncthreads();
    Number all = board[0];
    for (int i = 1; i < WARPS; ++i) all = join(all, board[i]);
    __syncthreads();  // another call overwrites the board
    return all;
}

// The least rank among the fewest likeliest tokens whose weights, or else whose number, reach `goal`.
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

DEVICE Share share_out(const Tokens& tokens, u64 least) {
    __shared__ u64 board[THREADS];
    const u32 each = (tokens.count + THREADS - 1) / THREADS;
    Share share = {threadIdx.x * each, min((threadIdx.x + 1) * each, tokens.count), 0, 0, 0};
    for (u32 id = share.first; id < share.end; ++id)
        share.own += rank_of(tokens, id) >= least ? weight_of(tokens, id) : 0;
    board[threadIdx.x] = share.own;
    __syncthreads();
    for (u32 i = 0; i < THREADS; ++i) {
        share.before += i < threadIdx.x ? board[i] : 0;
        share.all += board[i];
    }
    __syncthreads();  // another call overwrites the board
    return share;
}

// The id at which the weights of the tokens from rank `least` up pass `point`. Like every draw, it gives that to one
// thread and DRAWN to the others.
DEVICE u32 token_at(const Tokens& tokens, const Share& share, u64 least, u64 point) {
    u64 sum = share.before;
    for (u32 id = share.first; id < share.end && sum <= point && point < share.before + share.own; ++id) {
        sum += rank_of(tokens, id) >= least ? weight_of(tokens, id) : 0;
        if (sum > point) return id;
    }
    return DRAWN;
}

DEVICE u32 draw_token(const Tokens& tokens, const Draw& draw) {
    u64 least = draw.top_k > 0 && draw.top_k < tokens.count ? least_rank(tokens, false, draw.top_k) : 0;
    if (draw.top_p < 1) {
        const u64 goal = u64(double(draw.top_p) * double(share_out(tokens, least).all));
        least = max(least, least_rank(tokens, true, max(goal, 1ull)));
    }
    const Share share = share_out(tokens, least);
    return token_at(tokens, share, least, __umul64hi(draw.random, share.all));
}
