// Lets the host's C++ compiler build the source of a CUDA kernel as a shared library.
//
// nvrtc.cpp includes this before the source, and puts EXPORT(whaam) after it. driver.cpp loads the
// library, and threads.cpp provides the built-in variables and the barriers, and instructions.cpp
// what a warp does together. No standard header is included, because parsing one would take longer
// than most kernels do.

struct Index {
    unsigned x;
    unsigned y;
};
extern Index threadIdx;
extern Index blockIdx;
extern Index gridDim;

void __syncthreads();
int __syncthreads_or(int predicate);
void __syncwarp();
int __any_sync(unsigned mask, int predicate);
unsigned long shuffle_xor(unsigned mask, unsigned long bits, int distance);

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    unsigned long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = shuffle_xor(mask, bits, distance);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one after another, so one copy of shared memory serves all. It has its own section, so
// that it can be filled with NaN before each block.
#define __shared__ static __attribute__((section("shared")))

inline unsigned __umulhi(unsigned left, unsigned right) {
    return (unsigned long long)left * right >> 32;
}

inline float __int_as_float(int bits) {
    return __builtin_bit_cast(float, bits);
}

inline int __float_as_int(float value) {
    return __builtin_bit_cast(int, value);
}

template <class T> T atomicCAS(T* place, T expected, T value) {
    return __sync_val_compare_and_swap(place, expected, value);
}

// The functions of <math.h> that kernels call, each for float and for double.
#define DECLARE_UNARY(name)          \
    extern "C" float name##f(float); \
    extern "C" double name(double);
#define DECLARE_BINARY(name)                \
    extern "C" float name##f(float, float); \
    extern "C" double name(double, double);

DECLARE_UNARY(fabs) DECLARE_UNARY(floor) DECLARE_UNARY(ceil) DECLARE_UNARY(rint)
DECLARE_UNARY(sqrt) DECLARE_UNARY(erf)
DECLARE_UNARY(exp) DECLARE_UNARY(expm1) DECLARE_UNARY(log) DECLARE_UNARY(log1p)
DECLARE_UNARY(sin) DECLARE_UNARY(cos) DECLARE_UNARY(tan)
DECLARE_UNARY(asin) DECLARE_UNARY(acos) DECLARE_UNARY(atan)
DECLARE_UNARY(sinh) DECLARE_UNARY(cosh) DECLARE_UNARY(tanh)
DECLARE_UNARY(asinh) DECLARE_UNARY(acosh) DECLARE_UNARY(atanh)
DECLARE_BINARY(fmod) DECLARE_BINARY(pow) DECLARE_BINARY(fmax)
extern "C" float fmaf(float, float, float);

namespace shim {

template <class... Parameters> constexpr int parameter_count(void (*)(Parameters...)) {
    return sizeof...(Parameters);
}

// Calls `kernel` with one argument from the low bytes of each 64-bit slot.
template <class... Parameters> void call(void (*kernel)(Parameters...), unsigned long* slots) {
    static_assert(((sizeof(Parameters) <= sizeof *slots) && ...));
    // The arguments of a plain call are evaluated in any order, but those of a constructor in braces
    // from left to right, which `slots++` needs.
    struct OrderedCall {
        OrderedCall(void (*kernel)(Parameters...), Parameters... arguments) {
            kernel(arguments...);
        }
    };
    OrderedCall{kernel, *(Parameters*)slots++...};
}

}  // namespace shim

// The linker defines the two bounds only if the section exists.
__shared__ char section_is_never_empty __attribute__((used));
extern char __start_shared[];
extern char __stop_shared[];

// The PTX instructions that tensor_cores.cu wraps in functions of these names.
struct SharedMemory {
    const char* start;
    const char* end;
};
void ldmatrix(unsigned (&r)[4], const void* row, bool is_transposed, SharedMemory shared);
void cp_async(void* target, const void* source, int source_bytes, SharedMemory shared);

void mma_m16n8k16(float& c0, float& c1, float& c2, float& c3, const unsigned (&a)[4], unsigned b0,
                  unsigned b1);
void cp_async_wait_all();
unsigned cvt_bf16x2(float upper, float lower);
float ex2_approx(float exponent);

static inline void ldmatrix_x4(unsigned (&r)[4], const void* row) {
    ldmatrix(r, row, false, {__start_shared, __stop_shared});
}

static inline void ldmatrix_x4_trans(unsigned (&r)[4], const void* row) {
    ldmatrix(r, row, true, {__start_shared, __stop_shared});
}

static inline void cp_async_16(void* target, const void* source, int source_bytes) {
    cp_async(target, source, source_bytes, {__start_shared, __stop_shared});
}

// Defines the three functions that the stand-in for the driver looks up.
#define EXPORT(kernel)                                                          \
    extern "C" int parameter_count() {                                          \
        return shim::parameter_count(kernel);                                   \
    }                                                                           \
    extern "C" void poison_shared_memory() {                                    \
        __builtin_memset(__start_shared, 0xff, __stop_shared - __start_shared); \
    }                                                                           \
    extern "C" void run_thread(unsigned long* slots) {                          \
        shim::call(kernel, slots);                                              \
    }
