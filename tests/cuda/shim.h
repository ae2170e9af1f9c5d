// Lets a C++ compiler build a kernel. threads.cpp runs it.

struct Index { unsigned x, y; };
extern Index threadIdx, blockIdx, gridDim;
void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int distance);

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("shared")))

inline unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
template <class T> T atomicCAS(T* place, T expected, T value) { return __sync_val_compare_and_swap(place, expected, value); }

// Parsing <math.h> would take longer than most kernels do.
#define ONE(name) extern "C" float name##f(float); extern "C" double name(double);
#define TWO(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
ONE(fabs) ONE(floor) ONE(ceil) ONE(rint) ONE(sqrt) ONE(exp) ONE(expm1) ONE(log) ONE(log1p) ONE(erf)
ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(atan) ONE(sinh) ONE(cosh) ONE(tanh) ONE(asinh) ONE(acosh) ONE(atanh)
TWO(fmod) TWO(pow) TWO(fmax)
extern "C" float fmaf(float, float, float);

namespace shim {
template <class... Parameters> constexpr int count(void (*)(Parameters...)) { return sizeof...(Parameters); }

template <class... Parameters> void call(void (*kernel)(Parameters...), unsigned long* slots) {
    static_assert(((sizeof(Parameters) <= sizeof *slots) && ...));
    // Braces evaluate from left to right.
    struct Call { Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); } };
    Call{kernel, *(Parameters*)slots++...};
}
}  // namespace shim

__shared__ char section_is_never_empty __attribute__((used));
extern char __start_shared[], __stop_shared[];

// What the driver looks for, after the kernel's source.
#define EXPORT(kernel)                                                                         \
    extern "C" int parameter_count() { return shim::count(kernel); }                           \
    extern "C" void start_block() { __builtin_memset(__start_shared, 0xff, __stop_shared - __start_shared); } \
    extern "C" void run_thread(unsigned long* slots) { shim::call(kernel, slots); }
