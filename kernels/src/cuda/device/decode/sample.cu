// Chooses a token from each row of logits.
#include "draw.cuh"

// A block has one pick.
KERNEL(THREADS) choose(Chosen* chosen, Pass pass, const float* logits, u32 count) {
    const Pick pick = pass.picks[blockIdx.x];
    Tokens tokens = {logits + blockIdx.x * count, count, 0, pick.draw.temperature};
    u64 best = 0;
    for (u32 id = threadIdx.x; id < count; id += THREADS) best = max(best, rank_of(tokens, id));
    best = over_warps(warp_max(best), [](u64 a, u64 b) { return max(a, b); });
    const u32 likeliest = ID_MASK - u32(best & ID_MASK);
    tokens.top = tokens.logits[likeliest];
    double total = 0;
    for (u32 id = threadIdx.x; id < count; id += THREADS) total += expf(tokens.logits[id] - tokens.top);
    total = over_warps(warp_sum(total), [](double a, double b) { return a + b; });

    // Logits that are not finite make the total a NaN, and nothing can be drawn from them.
    const bool draws = pick.target == DRAWN && tokens.temperature > 0 && total >= 1;
    const u32 given = pick.target == DRAWN ? likeliest : pick.target;
    const u32 id = draws ? draw_token(tokens, pick.draw) : threadIdx.x == 0 ? given : DRAWN;
    if (id != DRAWN) chosen[blockIdx.x] = {id, tokens.logits[id] - tokens.top - logf(float(total))};
}
