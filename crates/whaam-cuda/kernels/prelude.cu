// What every kernel may use. All blocks have THREADS threads.

typedef long long i64;
typedef unsigned long long u64;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

constexpr int THREADS = 256;
#define INLINE __device__ __forceinline__
#define INF __int_as_float(0x7f800000)

// n / d for n below 2^31, from numbers that the host derives from d.
INLINE int quotient(unsigned n, unsigned magic, int shift) { return (__umulhi(n, magic) + n) >> shift; }

#ifdef __CUDA_ARCH__
INLINE float to_float(f16 x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}
INLINE f16 to_f16(float x) {
    f16 y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
}
#else
INLINE float to_float(f16 x) { return __builtin_bit_cast(_Float16, x); }
INLINE f16 to_f16(float x) { return __builtin_bit_cast(f16, (_Float16)x); }
#endif
INLINE float to_float(bf16 x) { return __int_as_float((unsigned)x.bits << 16); }
INLINE bf16 to_bf16(float x) {
    unsigned bits = __float_as_int(x);
    return {(unsigned short)(x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
template <class T> INLINE i64 to_integer(T x) {
    return x != x ? 0 : x >= (T)0x1p63 ? ~0ull >> 1 : x <= (T)-0x1p63 ? 1ull << 63 : (u64)(i64)x;
}

template <class T> INLINE T sum(T x, T y) { return x + y; }
template <class T> INLINE T product(T x, T y) { return x * y; }
INLINE i64 sum(i64 x, i64 y) { return (u64)x + (u64)y; }
INLINE i64 product(i64 x, i64 y) { return (u64)x * (u64)y; }
template <class T> INLINE T larger(T x, T y) { return x != x || x >= y ? x : y; }
template <class T> INLINE T smaller(T x, T y) { return x != x || x <= y ? x : y; }

INLINE i64 power(i64 base, i64 exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    u64 result = 1, square = base;
    for (u64 bits = exponent; bits; bits >>= 1, square *= square) result *= bits & 1 ? square : 1;
    return result;
}

INLINE i64 philox(u64 key, u64 counter) {
    unsigned k0 = key, k1 = key >> 32, w0 = counter, w1 = counter >> 32, w2 = 0, w3 = 0;
    for (int round = 0; round < 10; round++, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
        u64 first = (u64)w0 * 0xD2511F53u, second = (u64)w2 * 0xCD9E8D57u;
        w0 = (second >> 32) ^ w1 ^ k0, w1 = second, w2 = (first >> 32) ^ w3 ^ k1, w3 = first;
    }
    return (u64)w1 << 32 | w0;
}

// Gives all `lanes` neighbouring threads the combination of their values. Lanes are part of a warp,
// or else the block.
template <bool IS_MAX> INLINE float across(float x, int lanes) {
    for (int distance = (lanes < 32 ? lanes : 32) / 2; distance; distance /= 2) {
        float other = __shfl_xor_sync(0xffffffff, x, distance);
        x = IS_MAX ? larger(x, other) : x + other;
    }
    if (lanes <= 32) return x;
    __shared__ float warps[THREADS / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = warps[0];
    for (int warp = 1; warp < THREADS / 32; warp++) x = IS_MAX ? larger(x, warps[warp]) : x + warps[warp];
    return x;
}

// Records the first check that fails, and a value that it refused.
INLINE void fail(u64* status, int check, i64 value) {
    if (atomicCAS(status, 0ull, (u64)check + 1) == 0) status[1] = value;
}
