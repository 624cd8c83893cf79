// The decoder's kernels. shape.rs defines the sizes. Every sum runs in a fixed order, so a row's
// result has the same bits whatever else is in its step.

typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned short bf16;

// One step's work. step.rs writes the same layout.
struct Step {
    u32 tokens[MAX_ROWS];   // A token, or VOCABULARY plus the slot that picked it in the last step.
    u32 lengths[MAX_ROWS];  // The row's position plus one, or zero for padding.
    u32 slots[MAX_ROWS];
    u32 sampled_rows[SLOTS];
    u32 blocks[SLOTS][SLOT_BLOCKS];
};

// What one thread loads at a time.
struct alignas(16) Eight {
    bf16 at[8];
};

static_assert(THREADS == HEAD_WIDTH, "attend gives each thread one value of a head");
static_assert(WIDTH % (8 * THREADS) == 0, "add runs whole blocks");
static_assert(MLP_WIDTH % THREADS == 0, "linear sums THREADS inputs at a time");

__device__ float widen(bf16 x) { return __uint_as_float((u32)x << 16); }

__device__ bf16 narrow(float x) {
    u32 bits = __float_as_uint(x);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Combines one value from each thread of the block, and gives all of them the result.
template <class T, class Combine>
__device__ T reduce(T value, Combine combine) {
    __shared__ T warps[THREADS / 32];
    for (int gap = 16; gap > 0; gap /= 2) value = combine(value, __shfl_xor_sync(~0u, value, gap));
    __syncthreads();  // An earlier call may still be reading `warps`.
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = warps[0];
    for (int warp = 1; warp < THREADS / 32; warp++) value = combine(value, warps[warp]);
    return value;
}

__device__ float sum(float value) {
    return reduce(value, [](float a, float b) { return a + b; });
}

template <class T>
__device__ T largest(T value) {
    return reduce(value, [](T a, T b) { return a > b ? a : b; });
}

// Where a token's keys start in the cache. Its values start VALUES further on.
constexpr int VALUES = BLOCK_TOKENS * KV_WIDTH;
__device__ u64 keys_at(const Step* step, u32 slot, u64 layer, u32 position) {
    u64 block = step->blocks[slot][position / BLOCK_TOKENS];
    return block * BLOCK_VALUES + layer * 2 * VALUES + position % BLOCK_TOKENS * KV_WIDTH;
}

__device__ void copy_row(Eight* to, const Eight* from, u32 row) {
    for (int i = threadIdx.x; i < WIDTH / 8; i += THREADS)
        to[blockIdx.x * (WIDTH / 8) + i] = from[row * (WIDTH / 8) + i];
}

// One block per row.
extern "C" __global__ void embed(Eight* out, const Eight* table, const Step* step,
                                 const u32* picked) {
    u32 token = step->tokens[blockIdx.x];
    // The host has yet to see a failed pick, so that must stay inside the table too.
    if (token >= VOCABULARY) token = picked[token - VOCABULARY] % VOCABULARY;
    copy_row(out, table, token);
}

// Keeps the rows whose next token is wanted. One block per output row.
extern "C" __global__ void select_rows(Eight* out, const Eight* x, const Step* step) {
    copy_row(out, x, step->sampled_rows[blockIdx.x]);
}

// RMS normalisation. One block per row.
extern "C" __global__ void normalize(Eight* out, const Eight* x) {
    int start = blockIdx.x * (WIDTH / 8);
    float squares = 0;
    for (int i = threadIdx.x; i < WIDTH / 8; i += THREADS) {
        Eight v = x[start + i];
        for (int j = 0; j < 8; j++) squares += widen(v.at[j]) * widen(v.at[j]);
    }
    float scale = rsqrtf(sum(squares) / WIDTH + 1e-6f);
    for (int i = threadIdx.x; i < WIDTH / 8; i += THREADS) {
        Eight v = x[start + i];
        for (int j = 0; j < 8; j++) v.at[j] = narrow(widen(v.at[j]) * scale);
        out[start + i] = v;
    }
}

// Adds the product of 16 x 16 weights and 16 x 8 inputs to `sums`, on the tensor cores.
__device__ void multiply(float (&sums)[4], uint2 upper, uint2 lower, uint2 x) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(x.x), "r"(x.y));
}

// Each row of x times a matrix that has a row for each output. One block per tile of the result,
// whose warps each sum a part of the inputs. cuBLAS is faster, but it chooses the order of its sums
// by the number of rows, so a reply would depend on how it was batched.
extern "C" __global__ void linear(bf16* out, const uint4* x, const uint4* matrix, u32 rows,
                                  u32 inputs, u32 outputs) {
    constexpr int WARPS = THREADS / 32, GROUPS = TILE_ROWS / 8;
    static_assert(TILE_OUTPUTS == 16 && GROUPS == WARPS, "each warp stores eight rows");
    __shared__ float parts[WARPS][GROUPS][4][32];
    u32 tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, stride = inputs / 8;
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    u32 first_row = blockIdx.x % tiles * TILE_ROWS;
    u32 output = blockIdx.x / tiles * TILE_OUTPUTS + lane / 4;
    float sums[GROUPS][4] = {};
#pragma unroll 4
    for (u32 start = 0; start < stride; start += 4 * WARPS) {
        u32 i = start + 4 * warp + lane % 4;
        uint4 upper = matrix[output * stride + i], lower = matrix[(output + 8) * stride + i];
        for (int group = 0; group < GROUPS; group++) {
            uint4 v = x[min(first_row + 8 * group + lane / 4, rows - 1) * stride + i];
            multiply(sums[group], {upper.x, upper.y}, {lower.x, lower.y}, {v.x, v.y});
            multiply(sums[group], {upper.z, upper.w}, {lower.z, lower.w}, {v.z, v.w});
        }
    }
    for (int group = 0; group < GROUPS; group++)
        for (int j = 0; j < 4; j++) parts[warp][group][j][lane] = sums[group][j];
    __syncthreads();
    for (int j = 0; j < 4; j++) {
        float total = 0;
        for (int part = 0; part < WARPS; part++) total += parts[part][warp][j][lane];
        u32 row = first_row + 8 * warp + lane % 4 * 2 + j % 2;
        if (row < rows) out[row * outputs + output + j / 2 * 8] = narrow(total);
    }
}

// One thread per eight values.
extern "C" __global__ void add(Eight* out, const Eight* a, const Eight* b) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    Eight v = a[i], w = b[i];
    for (int j = 0; j < 8; j++) v.at[j] = narrow(widen(v.at[j]) + widen(w.at[j]));
    out[i] = v;
}

// SwiGLU of rows laid out as [gate, up]. One thread per eight outputs.
extern "C" __global__ void gate(Eight* out, const Eight* x, u32 outputs) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i * 8 >= outputs) return;
    int at = i + i / (MLP_WIDTH / 8) * (MLP_WIDTH / 8);
    Eight v = x[at], up = x[at + MLP_WIDTH / 8];
    for (int j = 0; j < 8; j++) {
        float g = widen(v.at[j]);
        v.at[j] = narrow(g / (1.f + __expf(-g)) * widen(up.at[j]));
    }
    out[i] = v;
}

// Rotates queries and keys by position, and appends keys and values to the cache. One block per
// row and KV head.
extern "C" __global__ void rotate_and_store(bf16* queries, bf16* cache, const bf16* qkv,
                                            const Step* step, u32 layer) {
    constexpr int GROUP = HEADS / KV_HEADS, HALF = HEAD_WIDTH / 2;
    int row = blockIdx.x / KV_HEADS, kv_head = blockIdx.x % KV_HEADS, i = threadIdx.x;
    if (step->lengths[row] == 0) return;
    u32 position = step->lengths[row] - 1;
    float sine, cosine;
    sincosf(position * powf(10000.f, -(float)(i % HALF) / HALF), &sine, &cosine);
    auto rotated = [&](const bf16* head) {
        return narrow(widen(head[i]) * cosine + widen(head[i ^ HALF]) * (i < HALF ? -sine : sine));
    };
    qkv += row * QKV_WIDTH;
    for (int head = kv_head * GROUP; head < (kv_head + 1) * GROUP; head++)
        queries[row * WIDTH + head * HEAD_WIDTH + i] = rotated(qkv + head * HEAD_WIDTH);
    const bf16* key = qkv + WIDTH + kv_head * HEAD_WIDTH;
    cache += keys_at(step, step->slots[row], layer, position) + kv_head * HEAD_WIDTH;
    cache[i] = rotated(key);
    cache[VALUES + i] = key[KV_WIDTH + i];
}

// Causal attention over the paged cache. One block per row and head.
extern "C" __global__ void attend(bf16* out, const bf16* queries, const bf16* cache,
                                  const Step* step, u32 layer) {
    constexpr int PARTS = HEAD_WIDTH / 8, TEAMS = THREADS / PARTS;
    __shared__ float query[HEAD_WIDTH], scores[MAX_TOKENS], partial[TEAMS][HEAD_WIDTH];
    int row = blockIdx.x / HEADS, head = blockIdx.x % HEADS, i = threadIdx.x;
    int own = blockIdx.x * HEAD_WIDTH + i;
    u32 length = step->lengths[row], slot = step->slots[row];
    if (length == 0) {
        out[own] = 0;
        return;
    }
    cache += head / (HEADS / KV_HEADS) * HEAD_WIDTH;
    query[i] = widen(queries[own]) * rsqrtf((float)HEAD_WIDTH);
    __syncthreads();

    float top = -1e30f, total = 0;
    for (u32 token = i; token < length; token += THREADS) {
        const Eight* key = (const Eight*)(cache + keys_at(step, slot, layer, token));
        float score = 0;
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            Eight k = key[part];
            for (int j = 0; j < 8; j++) score += query[part * 8 + j] * widen(k.at[j]);
        }
        scores[token] = score;
        top = fmaxf(top, score);
    }
    top = largest(top);
    for (u32 token = i; token < length; token += THREADS)
        total += scores[token] = __expf(scores[token] - top);
    total = sum(total);  // Its barriers also publish `scores`.

    // Each team of threads weighs every TEAMS-th token's values.
    int team = i / PARTS, part = i % PARTS;
    float mixed[8] = {};
#pragma unroll 4
    for (u32 token = team; token < length; token += TEAMS) {
        Eight v = ((const Eight*)(cache + keys_at(step, slot, layer, token) + VALUES))[part];
        for (int j = 0; j < 8; j++) mixed[j] += scores[token] * widen(v.at[j]);
    }
    for (int j = 0; j < 8; j++) partial[team][part * 8 + j] = mixed[j];
    __syncthreads();
    float value = 0;
    for (team = 0; team < TEAMS; team++) value += partial[team][i];
    out[own] = narrow(value / total);
}

// The first of the largest logits, or VOCABULARY if one is not finite. One block per row.
extern "C" __global__ void pick(u32* tokens, const Eight* logits) {
    static_assert(VOCABULARY < 0xffff, "a token shares a word with its logit");
    u32 best = 0;
    for (int i = threadIdx.x; i < VOCABULARY / 8; i += THREADS) {
        Eight v = logits[blockIdx.x * (VOCABULARY / 8) + i];
        for (int j = 0; j < 8; j++) {
            u32 bits = v.at[j], rank = bits & 0x8000 ? bits ^ 0xffff : bits | 0x8000;
            bool finite = (bits & 0x7f80) != 0x7f80;
            best = max(best, finite ? rank << 16 | (0xffff - (i * 8 + j)) : ~0u - VOCABULARY);
        }
    }
    best = largest(best);
    if (threadIdx.x == 0) tokens[blockIdx.x] = 0xffff - (best & 0xffff);
}
