// The text that every generated kernel starts with: types, scalar functions that mean what they do
// in the reference interpreter, a reduction over neighbouring threads, and the report of a failed
// check.
//
// It includes no header, because NVRTC finds none unless the CUDA toolkit is installed.

typedef long long i64;
typedef unsigned long long u64;

// Half-precision numbers are only stored. Kernels convert them to float to compute.
struct f16 {
    unsigned short bits;
};
struct bf16 {
    unsigned short bits;
};

// The number of threads in every block. The Rust side has the same constant.
constexpr int THREADS = 256;
constexpr int WARP_SIZE = 32;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INF __int_as_float(0x7f800000)

// Divides by a number from which the host has derived `multiplier` and `shift`, because a GPU has
// no instruction for integer division. The dividend must be below 2^31, or the sum could overflow.
INLINE int quotient(unsigned dividend, unsigned multiplier, int shift) {
    return (__umulhi(dividend, multiplier) + dividend) >> shift;
}

#ifdef __CUDA_ARCH__
INLINE float to_float(f16 value) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
    return result;
}

INLINE f16 to_f16(float value) {
    f16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
}
#else
// The tests also build each kernel for the host, whose compiler knows no PTX.
INLINE float to_float(f16 value) {
    return __builtin_bit_cast(_Float16, value);
}

INLINE f16 to_f16(float value) {
    return __builtin_bit_cast(f16, (_Float16)value);
}
#endif

// A bf16 is the upper half of a float.
INLINE float to_float(bf16 value) {
    return __int_as_float((unsigned)value.bits << 16);
}

INLINE float to_float(float value) {
    return value;
}

// Rounds to the nearest bf16, and a tie to the even one.
INLINE bf16 to_bf16(float value) {
#if __CUDA_ARCH__ >= 800
    bf16 result;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
#else
    unsigned bits = __float_as_int(value);
    unsigned upper_half = bits >> 16;
    // Rounding could turn a NaN into infinity, so a NaN is cut off and made quiet instead.
    unsigned quiet_nan = upper_half | 0x40;
    unsigned rounded = (bits + 0x7fff + (upper_half & 1)) >> 16;
    bool is_nan = value != value;
    return {(unsigned short)(is_nan ? quiet_nan : rounded)};
#endif
}

INLINE void assign(float& target, float value) {
    target = value;
}

INLINE void assign(bf16& target, float value) {
    target = to_bf16(value);
}

// Neighbouring elements. Their alignment lets one instruction move up to 16 bytes of them.
template <class T, int LEN> struct alignas(sizeof(T) * LEN < 16 ? sizeof(T) * LEN : 16) Vector {
    T at[LEN];
};

// A GPU faults on a misaligned address. The host, on which the tests run kernels, must be told to.
template <class T> INLINE T* aligned(T* address) {
#ifndef __CUDA_ARCH__
    if ((u64)address % alignof(T) != 0) __builtin_trap();
#endif
    return address;
}

template <int LEN, class T> INLINE Vector<T, LEN> load_vector(const T* first) {
    return *aligned((const Vector<T, LEN>*)first);
}

template <class T, int LEN> INLINE void store_vector(T* first, const Vector<T, LEN>& vector) {
    *aligned((Vector<T, LEN>*)first) = vector;
}

template <class T, int LEN>
INLINE void store_strided(T* first, int stride, const Vector<T, LEN>& vector) {
    UNROLL for (int i = 0; i < LEN; i++) first[i * stride] = vector.at[i];
}

// Converts as Rust's `as i64` does: NaN gives 0, and the result saturates. C++ leaves both undefined.
template <class Float> INLINE i64 to_integer(Float value) {
    if (value != value) return 0;
    if (value >= (Float)0x1p63) return ~0ull >> 1;
    if (value <= (Float)-0x1p63) return 1ull << 63;
    return (i64)value;
}

template <class T> INLINE T sum(T left, T right) {
    return left + right;
}

template <class T> INLINE T product(T left, T right) {
    return left * right;
}

// Integers must wrap around, which C++ defines only for unsigned types.
INLINE i64 sum(i64 left, i64 right) {
    return (u64)left + (u64)right;
}

INLINE i64 product(i64 left, i64 right) {
    return (u64)left * (u64)right;
}

// Unlike fmaxf and fminf, these two give NaN if either operand is NaN.
template <class T> INLINE T larger(T left, T right) {
    return left != left || left >= right ? left : right;
}

template <class T> INLINE T smaller(T left, T right) {
    return left != left || left <= right ? left : right;
}

// An integer power by repeated squaring. It wraps around.
INLINE i64 power(i64 base, i64 exponent) {
    // Such a power is a fraction, which is truncated. For 1 and -1 only the exponent's lowest bit
    // matters, so the loop is right for a negative one too.
    if (exponent < 0 && base != 1 && base != -1) return 0;
    u64 result = 1;
    u64 square = base;
    for (u64 bits = exponent; bits != 0; bits >>= 1) {
        if (bits & 1) result *= square;
        square *= square;
    }
    return result;
}

// 64 random bits from Philox 4x32 with ten rounds, the same as `whaam_ir::philox` gives.
INLINE i64 philox(u64 key, u64 counter) {
    unsigned key_low = key;
    unsigned key_high = key >> 32;
    unsigned word0 = counter;
    unsigned word1 = counter >> 32;
    unsigned word2 = 0;
    unsigned word3 = 0;
    for (int round = 0; round < 10; round++) {
        u64 product0 = (u64)word0 * 0xD2511F53u;
        u64 product2 = (u64)word2 * 0xCD9E8D57u;
        word0 = (product2 >> 32) ^ word1 ^ key_low;
        word1 = product2;
        word2 = (product0 >> 32) ^ word3 ^ key_high;
        word3 = product0;
        key_low += 0x9E3779B9u;
        key_high += 0xBB67AE85u;
    }
    return (u64)word1 << 32 | word0;
}

enum class Reduction { Sum, Max };

template <Reduction REDUCTION> INLINE float combine(float left, float right) {
    return REDUCTION == Reduction::Max ? larger(left, right) : left + right;
}

// Reduces the values of `lanes` neighbouring threads, and gives each of them the result.
//
// `lanes` is a power of two. With more than a warp, all threads of the block must call this. The order
// of the terms is fixed, so a sum has the same bits in every run.
template <Reduction REDUCTION> INLINE float reduce_lanes(float value, int lanes) {
    int lanes_in_warp = lanes < WARP_SIZE ? lanes : WARP_SIZE;
    for (int distance = lanes_in_warp / 2; distance != 0; distance /= 2) {
        float partner = __shfl_xor_sync(0xffffffff, value, distance);
        value = combine<REDUCTION>(value, partner);
    }
    if (lanes <= WARP_SIZE) return value;

    __shared__ float warp_results[THREADS / WARP_SIZE];
    // Slower warps may still be reading the results of an earlier call.
    __syncthreads();
    if (threadIdx.x % WARP_SIZE == 0) warp_results[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
    int first_warp = threadIdx.x / lanes * (lanes / WARP_SIZE);
    float result = warp_results[first_warp];
    for (int warp = 1; warp < lanes / WARP_SIZE; warp++) {
        result = combine<REDUCTION>(result, warp_results[first_warp + warp]);
    }
    return result;
}

// Records a failed check and the value that it refused, unless another has failed already. The
// status counts checks from 1, so that 0 means success.
INLINE void report_failure(u64* status, int check, i64 refused_value) {
    bool is_first = atomicCAS(status, 0ull, (u64)check + 1) == 0;
    if (is_first) status[1] = refused_value;
}
