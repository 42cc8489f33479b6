// The device kernels. One of them is compiled at a time, after scalar.h and the definitions that it
// names. Each thread strides over the work, so any grid is correct. Addresses arrive as integers.

#define TS_EACH(Index, i, count) \
  for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < Index(count); i += Index(gridDim.x) * blockDim.x)

template <class Value, int kCount, int kBytes = sizeof(Value) * kCount>
struct alignas(kBytes < 16 ? kBytes : 16) Pack {
  Value values[kCount];
};

#ifdef TS_CAST  // needs From, To and kLanes, the elements that a thread moves at once
extern "C" __global__ void kernel(u64 source, u64 target, u64 packs, u64 saturate, u64 first_overflow) {
  using In = Pack<From::Stored, kLanes>;
  using Out = Pack<To::Stored, kLanes>;
  TS_EACH(u64, i, packs) {
    const In in = reinterpret_cast<const In*>(source)[i];
    Out out;
    for (int lane = 0; lane < kLanes; ++lane) {
      u32 overflow = 0;
      out.values[lane] = encode_as(To{}, From::decode(in.values[lane]), saturate != 0, overflow);
      if (overflow && first_overflow) atomicMin(reinterpret_cast<u64*>(first_overflow), i * kLanes + lane);
    }
    reinterpret_cast<Out*>(target)[i] = out;
  }
}
#endif

#ifdef TS_COPY  // needs kWord, kRank and Index, which is 32 bits wide where it can be, since division is slow
#define TS_AXIS(n) u64 length##n, i64 from##n, i64 to##n
#define TS_STEP(n)                                                   \
  if (n < kRank) {                                                   \
    const Index at = n + 1 < kRank ? rest % Index(length##n) : rest; \
    rest /= Index(length##n);                                        \
    from += i64(at) * from##n;                                       \
    to += i64(at) * to##n;                                           \
  }
// Axes come innermost first, with their strides in bytes.
extern "C" __global__ void kernel(u64 source, u64 target, u64 count, TS_AXIS(0), TS_AXIS(1), TS_AXIS(2), TS_AXIS(3),
                                  TS_AXIS(4), TS_AXIS(5)) {
  using Word = Pack<u8, kWord>;
  TS_EACH(Index, i, count) {
    Index rest = i;
    u64 from = source, to = target;
    TS_STEP(0) TS_STEP(1) TS_STEP(2) TS_STEP(3) TS_STEP(4) TS_STEP(5)
    *reinterpret_cast<Word*>(to) = *reinterpret_cast<const Word*>(from);
  }
}
#endif

#ifdef TS_RUNS  // needs kWord. `table` has each run's end in the target, then each run's shift to the source, in words
extern "C" __global__ void kernel(u64 source, u64 target, u64 count, u64 table, u64 runs) {
  using Word = Pack<u8, kWord>;
  const i64* ends = reinterpret_cast<const i64*>(table);
  TS_EACH(i64, i, count) {
    u64 low = 0, high = runs - 1;
    while (low < high) {
      const u64 middle = (low + high) / 2;
      if (ends[middle] > i) high = middle; else low = middle + 1;
    }
    reinterpret_cast<Word*>(target)[i] = reinterpret_cast<const Word*>(source)[i + ends[runs + low]];
  }
}
#endif
