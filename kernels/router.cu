// Chooses each token's experts, a warp to a token.
#include "matrix.cuh"

// In the order of `Score` in Rust.
enum Score { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

// The place of the largest rank, the earlier on a tie. That rank becomes 0, below any score's.
INLINE int take_best(unsigned* ranks, int count) {
    unsigned best = 0;
    int place = count;
    for (int i = threadIdx.x; i < count; i += 32)
        if (ranks[i] > best) best = ranks[i], place = i;
    for (int step = 16; step > 0; step /= 2) {
        const unsigned other = __shfl_xor_sync(WARP, best, step);
        const int other_place = __shfl_xor_sync(WARP, place, step);
        if (other > best || (other == best && other_place < place)) best = other, place = other_place;
    }
    if (place % 32 == threadIdx.x) ranks[place] = 0;
    return place;
}

// Shared memory holds three words for each expert and one for each group. With no groups, `groups` is 0.
KERNEL __launch_bounds__(32)
    choose_experts(const Element* logits COUNT(gridDim.x * experts), int experts, int score,
                   const float* bias COUNT_OR_NULL(experts), int groups, int kept_groups, int best_of_group, int top_k,
                   int normalise, float scale, unsigned* chosen COUNT(gridDim.x * top_k),
                   float* weights COUNT(gridDim.x * top_k))
    REQUIRES(blockDim.x == 32, top_k <= experts) {
    DYNAMIC_SHARED(shared);
    float *scores = (float*)shared, *merits = scores + experts;
    unsigned *ranks = (unsigned*)(merits + experts), *group_ranks = ranks + experts;
    logits += (Index)blockIdx.x * experts, chosen += (Index)blockIdx.x * top_k, weights += (Index)blockIdx.x * top_k;

    float top = -INFINITE, total = 0.0f;
    for (int i = threadIdx.x; i < experts; i += 32) top = fmaxf(top, widen(logits[i]));
    top = max_across(32, top);
    for (int i = threadIdx.x; i < experts; i += 32) total += expf(widen(logits[i]) - top);
    total = sum_across(32, total);
    for (int i = threadIdx.x; i < experts; i += 32) {
        const float logit = widen(logits[i]);
        scores[i] = score == SOFTMAX   ? expf(logit - top) / total
                    : score == SIGMOID ? sigmoid(logit)
                                       : sqrtf(fmaxf(logit, 0.0f) + log1pf(expf(-fabsf(logit))));
        merits[i] = scores[i] + (bias ? bias[i] : 0.0f);
        ranks[i] = rank(merits[i]);
    }
    __syncthreads();

    if (groups) {
        const int size = experts / groups;
        for (int group = 0; group < groups; group++) {
            float sum = 0.0f;
            for (int i = 0; i < best_of_group; i++) sum += merits[group * size + take_best(ranks + group * size, size)];
            if (threadIdx.x == 0) group_ranks[group] = rank(sum);
        }
        __syncthreads();
        for (int i = 0; i < kept_groups; i++) take_best(group_ranks, groups);
        __syncthreads();
        for (int i = threadIdx.x; i < experts; i += 32) ranks[i] = rank(group_ranks[i / size] ? -INFINITE : merits[i]);
    }

    total = 0.0f;
    for (int i = 0; i < top_k; i++) {
        const int expert = take_best(ranks, experts);
        total += scores[expert];
        if (i % 32 == threadIdx.x) chosen[i] = expert;
    }
    for (int i = threadIdx.x; i < top_k; i += 32)
        weights[i] = scale * (normalise ? scores[chosen[i]] / (total + 1e-20f) : scores[chosen[i]]);
}
