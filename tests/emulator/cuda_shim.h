// The part of CUDA C++ that the kernels use, for a host compiler. See scheduler.cpp.

struct Index { unsigned x; };

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void wait_for_block();
// Waits for the warp, then returns the word that each of its lanes passed.
const long long* exchange_in_warp(long long word, int line);
}

#define __device__
#define __global__
#define __shared__
#define __forceinline__ static inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define fabs __builtin_fabs
#define fabsf __builtin_fabsf
#define rint __builtin_rint

template <class To, class From> static inline To bits_as(From from) {
  To to = 0;
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class T> static inline T read_lane(T value, int lane, int line) {
  return bits_as<T>(exchange_in_warp(bits_as<long long>(value), line)[lane & 31]);
}

static inline unsigned vote(bool test, int line) {
  const long long* votes = exchange_in_warp(test, line);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; lane++) mask |= (unsigned)votes[lane] << lane;
  return mask;
}

#define LANE (threadIdx.x & 31)
#define __longlong_as_double(word) bits_as<double, long long>(word)
#define __double_as_longlong(real) bits_as<long long, double>(real)
#define __funnelshift_r(low, high, by) \
  (unsigned)(((unsigned long long)(high) << 32 | (unsigned)(low)) >> (by))
#define __float_as_int(real) bits_as<int, float>(real)
#define __int_as_float(word) bits_as<float, int>(word)
#define __fdividef(a, b) ((a) / (b))
#define __ffs __builtin_ffs
#define __popc __builtin_popcount
#define __byte_perm(word, zero, selector) (((unsigned)(word) >> 8 * ((selector) & 3)) & 255)
#define __syncthreads() wait_for_block()
#define __ballot_sync(mask, test) vote(test, __LINE__)
#define __shfl_sync(mask, value, lane) read_lane(value, lane, __LINE__)
#define __shfl_xor_sync(mask, value, flip) read_lane(value, LANE ^ (flip), __LINE__)
#define __shfl_up_sync(mask, value, by) read_lane(value, LANE - (LANE < (by) ? 0 : (by)), __LINE__)

template <class T> static inline T atomicAdd(T* sum, T term) {
  T old = *sum;
  *sum = (T)((unsigned long long)old + (unsigned long long)term);
  return old;
}

template <class T> static inline T atomicOr(T* bits, T more) {
  T old = *bits;
  *bits = old | more;
  return old;
}

template <class T> static inline T atomicMax(T* greatest, T value) {
  T old = *greatest;
  if (value > old) *greatest = value;
  return old;
}
