// Vectors that hold one number of each of several independent inputs, and arithmetic on them.
// MLPOT_REAL is float or double, and MLPOT_REAL_BYTES its size.
//
// A function with a template argument EXACT has two forms. The quick one is right to a few roundings, or is
// not finite. The exact one rounds as NumPy does, for a value on which a comparison or an index depends.
#include <stdint.h>

#ifdef __AVX512F__
#define VECTOR_BYTES 64
#else
#define VECTOR_BYTES 32
#endif
#define INLINE static inline __attribute__((always_inline))

template <class T> struct Format;
template <> struct Format<double> { typedef int64_t Whole; typedef uint64_t Unsigned; enum { mantissa = 52 }; };
template <> struct Format<float> { typedef int32_t Whole; typedef uint32_t Unsigned; enum { mantissa = 23 }; };

typedef MLPOT_REAL R;
typedef Format<R>::Whole Z;
typedef R V __attribute__((vector_size(VECTOR_BYTES)));
// Integers, and flags as -1 or 0.
typedef Z I __attribute__((vector_size(VECTOR_BYTES)));
// These wrap around, as NumPy's integers do.
typedef Format<R>::Unsigned Unsigned;
typedef Unsigned Bits __attribute__((vector_size(VECTOR_BYTES)));
enum { LANES = VECTOR_BYTES / sizeof(R), MANTISSA = Format<R>::mantissa, PRECISE = sizeof(R) == 8 };

// Runs `blocks` times, each on the next part of every array in `io`. Not zero if an index was out of range.
typedef int (*Kernel)(long blocks, const double *numbers, void *const *tables, V *work, V *const *io);

#define INF __builtin_inf()
#define LARGEST_WHOLE (PRECISE ? INT64_MAX : INT32_MAX)
#define NOT_A_NUMBER __builtin_nan("")
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

INLINE V real(R x) { return x - V{}; }
INLINE I whole(Z x) { return x - I{}; }
#if defined __AVX2__ && !defined __AVX512F__ && MLPOT_REAL_BYTES == 8
// AVX2 converts 64-bit integers only one at a time. Here each half of one becomes the mantissa of a double.
INLINE V to_real(I x) {
    const V high = (V)(((Bits)x >> 32) ^ 0x4530000080000000), low = (V)((x & 0xffffffff) | 0x4330000000000000);
    return (high - (0x1p84 + 0x1p63 + 0x1p52)) + low;
}
INLINE I truncated(V x) {
    I y;
    if (__builtin_expect(__builtin_ia32_movmskpd256((V)((V)((I)x & INT64_MAX) < 0x1p51)) == 15, 1))
        return (I)(__builtin_ia32_roundpd256(x, 11) + 0x1.8p52) - (I)real(0x1.8p52);
    EACH_LANE y[lane] = x[lane];
    return y;
}
#elif defined __clang__ || __GNUC__ >= 9
INLINE V to_real(I x) { return __builtin_convertvector(x, V); }
INLINE I truncated(V x) { return __builtin_convertvector(x, I); }
#else
INLINE V to_real(I x) { V y; EACH_LANE y[lane] = x[lane]; return y; }
INLINE I truncated(V x) { I y; EACH_LANE y[lane] = x[lane]; return y; }
#endif
INLINE bool any(I flags) {
#ifdef __AVX512F__
    typedef int Words __attribute__((vector_size(64)));
    return __builtin_ia32_cmpd512_mask((Words)flags, Words{}, 4, -1);
#elif defined __AVX__
    typedef long long Words __attribute__((vector_size(32)));
    return !__builtin_ia32_ptestz256((Words)flags, (Words)flags);
#else
    Z found = 0;
    EACH_LANE found |= flags[lane];
    return found;
#endif
}

INLINE V v_abs(V x) { return (V)((I)x & ~(I)real(-0.0)); }
INLINE I v_abs(I x) { return x < 0 ? -x : x; }
INLINE V v_copysign(V x, V y) { return (V)((I)v_abs(x) | ((I)y & (I)real(-0.0))); }
INLINE V v_sign(V x) { return to_real((x < 0) - (x > 0)); }
INLINE I v_sign(I x) { return (x < 0) - (x > 0); }
// As in NumPy, NaN on either side gives NaN.
template <class T> INLINE T v_max(T x, T y) { return (x > y) | (x != x) ? x : y; }
template <class T> INLINE T v_min(T x, T y) { return (x < y) | (x != x) ? x : y; }

// Hides a value from the compiler, which then neither fuses its product into a sum, nor loads it again.
INLINE V in_register(V x) {
#ifdef __AVX__
    asm("" : "+v"(x));
#endif
    return x;
}

// With a fused product, a * b - a * b would not be zero.
template <bool EXACT> INLINE V v_mul(V x, V y) {
    V product = x * y;
#ifdef __AVX__
    if (EXACT) product = in_register(product);
#else
    if (EXACT) asm("" : "+m"(product));
#endif
    return product;
}

// One reciprocal serves several quotients, but 49 * (1 / 49.0) is not 1.
template <bool EXACT> INLINE V v_div(V x, V y) { return EXACT ? x / y : x * (1 / y); }

// x y + z, rounded once.
INLINE V v_fma(V x, V y, V z) {
#ifdef __FMA__
    if (PRECISE) asm("vfmadd231pd %2, %1, %0" : "+v"(z) : "v"(x), "v"(y));
    else asm("vfmadd231ps %2, %1, %0" : "+v"(z) : "v"(x), "v"(y));
#else
    EACH_LANE z[lane] = PRECISE ? __builtin_fma(x[lane], y[lane], z[lane]) : __builtin_fmaf(x[lane], y[lane], z[lane]);
#endif
    return z;
}

// NumPy's integers have 64 bits, and those beside floats have 32. One that outgrows them is noted in `faults`.
INLINE I fitting(I value, V estimate, I &faults) {
    if (!PRECISE) faults |= (v_abs(estimate) >= (R)2e9) & (v_abs(estimate) < (R)INF);
    return value;
}
INLINE I to_whole(V x, I &faults) { return fitting(truncated(x), x, faults); }
INLINE I whole_add(I x, I y, I &faults) { return fitting((I)((Bits)x + (Bits)y), to_real(x) + to_real(y), faults); }
INLINE I whole_mul(I x, I y, I &faults) { return fitting((I)((Bits)x * (Bits)y), to_real(x) * to_real(y), faults); }

// NumPy refuses a negative exponent.
static inline I whole_pow(I base, I exponent, I &faults) {
    I result = whole(1);
    faults |= exponent < 0;
    while (any(exponent > 0)) {
        result = whole_mul(result, (exponent & 1) != 0 ? base : whole(1), faults);
        exponent >>= 1;
        base = whole_mul(base, exponent > 0 ? base : whole(1), faults);
    }
    return result;
}

// Adding this pushes the fraction out of the mantissa, and leaves the nearest integer in its last bits.
static const R SHIFTER = (R)(3LL << (MANTISSA - 1));
// From here on, every number is whole.
static const R ALL_WHOLE = (R)(1LL << MANTISSA);
#ifdef __AVX__
// The mode is 8 for the nearest, and 9 for down.
template <int MODE> INLINE V rounded(V x) {
    V y;
    if (VECTOR_BYTES == 64 && PRECISE) asm("vrndscalepd %2, %1, %0" : "=v"(y) : "v"(x), "n"(MODE));
    else if (VECTOR_BYTES == 64) asm("vrndscaleps %2, %1, %0" : "=v"(y) : "v"(x), "n"(MODE));
    else if (PRECISE) asm("vroundpd %2, %1, %0" : "=v"(y) : "v"(x), "n"(MODE));
    else asm("vroundps %2, %1, %0" : "=v"(y) : "v"(x), "n"(MODE));
    return y;
}
INLINE V v_round(V x) { return rounded<8>(x); }
INLINE V v_floor(V x) { return rounded<9>(x); }
#else
INLINE V v_round(V x) { return v_abs(x) < ALL_WHOLE ? v_copysign((v_abs(x) + ALL_WHOLE) - ALL_WHOLE, x) : x; }
INLINE V v_floor(V x) { V near = v_round(x); return near > x ? near - 1 : near; }
#endif
INLINE V v_ceil(V x) { return -v_floor(-x); }
INLINE V v_trunc(V x) { return v_copysign(v_floor(v_abs(x)), x); }

// Exact, as C's is: the rounded quotient may be one too large, so that 1 / 0.1 is 10 where 0.1 fits 9 times.
INLINE V v_fmod(V x, V y) {
    const V a = v_abs(x), b = v_abs(y), times = v_floor(a / b);
    V rest = times == 0 ? a : v_fma(-times, b, a);
    if (__builtin_expect(any(times >= ALL_WHOLE), 0))
        EACH_LANE rest[lane] = __builtin_fmod(a[lane], b[lane]);
    return v_copysign(rest < 0 ? rest + b : rest, x);
}
INLINE V v_remainder(V x, V y) {
    const V rest = v_fmod(x, y);
    return rest == 0 ? v_copysign(rest, y) : (rest < 0) != (y < 0) ? rest + y : rest;
}
INLINE V v_floor_divide(V x, V y) {
    const V rest = v_fmod(x, y), times = (x - rest) / y;
    const V lower = (rest != 0) & ((rest < 0) != (y < 0)) ? times - 1 : times, whole = v_floor(lower);
    return y == 0 ? x / y : lower == 0 ? v_copysign(lower, x / y) : lower - whole > (R)0.5 ? whole + 1 : whole;
}

INLINE V v_trunc_divide(V x, V y) { return v_round((x - v_fmod(x, y)) / y); }

// As in NumPy, a divisor of zero gives zero. The processor would trap on that, and on the least number over -1.
INLINE I v_fmod(I x, I y) { return x % ((y == 0) | (y == -1) ? whole(1) : y); }
INLINE I v_remainder(I x, I y) { I rest = v_fmod(x, y); return (rest != 0) & ((rest ^ y) < 0) ? rest + y : rest; }
INLINE I v_floor_divide(I x, I y) {
    const I rest = v_fmod(x, y), special = (y == 0) | (y == -1);
    return special ? x * y : x / (special ? whole(1) : y) + ((rest != 0) & ((rest ^ y) < 0));
}

INLINE I v_trunc_divide(I x, I y) { return v_floor_divide(x - v_fmod(x, y), y); }

INLINE V v_sqrt(V x) {
    V root;
#ifdef __AVX__
    if (PRECISE) asm("vsqrtpd %1, %0" : "=v"(root) : "v"(x));
    else asm("vsqrtps %1, %0" : "=v"(root) : "v"(x));
#else
    EACH_LANE root[lane] = __builtin_sqrt(x[lane]);
#endif
    return root;
}

template <int N, bool EXACT> INLINE V v_power(V x) {
    if constexpr (N < 0) return EXACT ? 1 / v_power<-N, EXACT>(x) : v_power<-N, EXACT>(1 / x);
    else if constexpr (N == 0) return real(1);
    else if constexpr (N == 1) return x;
    else if constexpr (N % 2) return v_mul<EXACT>(x, v_power<N - 1, EXACT>(x));
    else return v_power<N / 2, EXACT>(v_mul<EXACT>(x, x));
}

// The rarer functions go lane by lane through the C library, as do the exact forms of the others.
#define BY_LANE(prefix, name) \
    static inline V prefix##name(V x) { EACH_LANE x[lane] = __builtin_##name(x[lane]); return x; }
BY_LANE(v_, erf) BY_LANE(v_, erfc) BY_LANE(v_, tan) BY_LANE(v_, tanh) BY_LANE(v_, sinh) BY_LANE(v_, cosh)
BY_LANE(v_, asin) BY_LANE(v_, acos) BY_LANE(v_, atan) BY_LANE(v_, asinh) BY_LANE(v_, acosh) BY_LANE(v_, atanh)
BY_LANE(v_, log1p) BY_LANE(v_, expm1) BY_LANE(v_, log2) BY_LANE(v_, log10) BY_LANE(v_, exp2)
BY_LANE(c_, log) BY_LANE(c_, sin) BY_LANE(c_, cos)
static inline V c_pow(V x, V y) { EACH_LANE x[lane] = __builtin_pow(x[lane], y[lane]); return x; }
static inline V v_atan2(V y, V x) { EACH_LANE y[lane] = __builtin_atan2(y[lane], x[lane]); return y; }

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// The sum of x^k / (FIRST + STEP k)! up to LAST!.
template <int FIRST, int STEP, int LAST> INLINE V taylor(V x) {
    constexpr R coefficient = 1 / factorial(FIRST);
    if constexpr (FIRST >= LAST) return real(coefficient);
    else return coefficient + x * taylor<FIRST + STEP, STEP, LAST>(x);
}

// ln 2 in two parts, the first with so few digits that its multiples are exact.
static const R LN2_HIGH = 0.693359375, LN2_LOW = -2.1219444005469058277e-4;

template <bool EXACT> INLINE V v_exp(V x) {
    const R limit = PRECISE ? 708 : 86;
    if constexpr (EXACT) {
        // The quick form gives zero for what is smaller than a normal number.
        const I tiny = x < -limit;
        if (__builtin_expect(any(tiny), 0))
            return v_exp<false>(tiny ? x + 40 : x) * (tiny ? real(4.248354255291589e-18) : real(1));
    }
    V shifted = x * (R)1.4426950408889634074 + SHIFTER, n = shifted - SHIFTER;
    V near_one = taylor<0, 1, PRECISE ? 12 : 7>((x - n * LN2_HIGH) - n * LN2_LOW);
    V scaled = (V)((I)near_one + ((I)shifted << (Z)MANTISSA));
    return x < -limit ? real(0) : x <= (R)(PRECISE ? 709.782712893384 : 88.722) ? scaled : x * (R)INF;
}

template <int FIRST, int LAST> INLINE V odd_reciprocals(V x) {
    if constexpr (FIRST >= LAST) return real((R)1 / FIRST);
    else return (R)1 / FIRST + x * odd_reciprocals<FIRST + 2, LAST>(x);
}

template <bool EXACT> INLINE V v_log(V x) {
    if (EXACT) return c_log(x);
    I exponent = ((I)x - (I)real(0.70710678118654752440)) >> (Z)MANTISSA;
    V rest = (V)((I)x - (exponent << (Z)MANTISSA)), n = to_real(exponent), s = (rest - 1) / (rest + 1);
    V value = n * LN2_HIGH + (2 * s * odd_reciprocals<1, PRECISE ? 21 : 9>(s * s) + n * LN2_LOW);
    const R smallest = PRECISE ? __DBL_MIN__ : __FLT_MIN__;
    return x >= smallest ? (x < (R)INF ? value : x) : x == 0 ? real(-INF) : real(NOT_A_NUMBER);
}

// Beyond this, taking away the multiples of pi leaves too few digits.
static const R LARGEST_ANGLE = PRECISE ? 1e8 : 1e5;

// sin(x + pi * turn)
template <bool EXACT> INLINE V shifted_sine(V x, R turn) {
    V shifted = (x * (R)0.31830988618379067154 + turn) + SHIFTER, n = (shifted - SHIFTER) - turn;
    V r = (x - n * (R)3.140625) - n * (R)9.6765358979323846264e-4;
    V value = r * taylor<1, 2, PRECISE ? 21 : 13>(-r * r);
    // Only at its peaks and roots could a comparison tell the series from the function.
    if (EXACT) value = v_abs(value) > 1 - (R)(PRECISE ? 4e-16 : 2e-7) ? v_copysign(real(1), value) : value;
    value = (V)((I)value ^ ((I)shifted << (Z)(8 * sizeof(R) - 1)));
    const I large = v_abs(x) > LARGEST_ANGLE;
    if (EXACT && __builtin_expect(any(large | ((v_abs(r) < (R)1e-12) & (x != 0))), 0))
        return turn ? c_cos(x) : c_sin(x);
    return large ? real(NOT_A_NUMBER) : value;
}
template <bool EXACT> INLINE V v_sin(V x) { return shifted_sine<EXACT>(x, 0); }
template <bool EXACT> INLINE V v_cos(V x) { return shifted_sine<EXACT>(x, 0.5); }

// A network's time goes to the length of this chain, so in float32 it has a short one of its own.
INLINE V v_sigmoid(V x) {
    if (PRECISE) return 1 / (1 + v_exp<false>(-x));
    V t = x * (R)-1.4426950408889634074;
    t = t < -126 ? real(-126) : t, t = t > 128 ? real(128) : t;
    const V shifted = t + (SHIFTER + 127), f = t - (shifted - (SHIFTER + 127)), square = f * f;
    // 2^f, to 1e-7.
    const V power = (1 + f * (R)0.693146978) + square * (((R)0.240222421 + f * (R)0.0555073374) + square * ((R)0.00967151264 + f * (R)0.00132647291));
    return 1 / (1 + power * (V)((I)shifted << (Z)MANTISSA));
}

template <bool EXACT> INLINE V v_pow(V x, V y) {
    if (EXACT) return c_pow(x, y);
    V size = (y == 0) | (v_abs(x) == 1) ? real(1) : v_exp<false>(y * v_log<false>(v_abs(x)));
    V of_negative = v_round(y) != y ? real(NOT_A_NUMBER) : v_round(y / 2) != y / 2 ? -size : size;
    return x < 0 ? of_negative : size;
}

// An index as Python means it, made safe to use. One that is out of range is noted in `faults`.
INLINE I checked(I index, Z size, I &faults) {
    index = index < 0 ? index + size : index;
    I outside = (index < 0) | (index >= size);
    faults |= outside;
    return outside ? I{} : index;
}

INLINE V take(const R *table, I index) { V found; EACH_LANE found[lane] = table[index[lane]]; return found; }
INLINE I take(const Z *table, I index) { I found; EACH_LANE found[lane] = table[index[lane]]; return found; }

// Four entries in a row from each index on, as a cubic's coefficients are, to out[0], out[step] and so on.
INLINE void take_four(V *out, long step, const R *table, I index) {
#if defined __AVX512F__ && defined __has_builtin && MLPOT_REAL_BYTES == 8
#if __has_builtin(__builtin_shufflevector)
#define HAS_TRANSPOSE
    typedef R Four __attribute__((vector_size(32), aligned(8)));
    auto two = [&](int lane) {
        return __builtin_shufflevector(*(Four *)(table + index[lane]), *(Four *)(table + index[lane + 1]), 0, 1, 2, 3, 4, 5, 6, 7);
    };
    const V a = two(0), b = two(2), c = two(4), d = two(6);
    const V early[] = {__builtin_shufflevector(a, b, 0, 4, 8, 12, 1, 5, 9, 13), __builtin_shufflevector(a, b, 2, 6, 10, 14, 3, 7, 11, 15)};
    const V late[] = {__builtin_shufflevector(c, d, 0, 4, 8, 12, 1, 5, 9, 13), __builtin_shufflevector(c, d, 2, 6, 10, 14, 3, 7, 11, 15)};
    for (int half = 0; half < 2; half++) {
        out[2 * half * step] = __builtin_shufflevector(early[half], late[half], 0, 1, 2, 3, 8, 9, 10, 11);
        out[(2 * half + 1) * step] = __builtin_shufflevector(early[half], late[half], 4, 5, 6, 7, 12, 13, 14, 15);
    }
#endif
#elif defined __AVX__ && VECTOR_BYTES == 32
#define HAS_TRANSPOSE
    // As many entries as fill half a vector, for a lane of each half. That leaves no shuffle to cross the halves.
    auto two = [&](int lane, int first) {
        typedef R Half __attribute__((vector_size(16), aligned(sizeof(R))));
        const Half *low = (const Half *)(table + index[lane] + first), *high = (const Half *)(table + index[lane + LANES / 2] + first);
        V both;
        asm("vmovups %1, %x0; vinsertf128 $1, %2, %0, %0" : "=&x"(both) : "m"(*low), "m"(*high));
        return both;
    };
    V a = two(0, 0), b = two(PRECISE ? 1 : 2, 0), c = PRECISE ? two(0, 2) : two(1, 0), d = PRECISE ? two(1, 2) : two(3, 0);
    auto zip = [](V x, V y, V &early, V &late) {
        if (PRECISE) asm("vunpcklpd %3, %2, %0; vunpckhpd %3, %2, %1" : "=&x"(early), "=x"(late) : "x"(x), "x"(y));
        else asm("vunpcklps %3, %2, %0; vunpckhps %3, %2, %1" : "=&x"(early), "=x"(late) : "x"(x), "x"(y));
    };
    zip(a, b, a, b), zip(c, d, c, d);
    if (!PRECISE) zip(a, c, a, c), zip(b, d, b, d);
    out[0] = a, out[step] = PRECISE ? b : c, out[2 * step] = PRECISE ? c : b, out[3 * step] = d;
#endif
#ifndef HAS_TRANSPOSE
    for (int k = 0; k < 4; k++) out[k * step] = take(table + k, index);
#endif
#undef HAS_TRANSPOSE
}

// How many entries of a sorted table are below x, or also equal to it. NaN comes after them all.
static inline I v_search(const R *table, Z size, V x, bool right) {
    I low = I{};
    for (; size > 1; size -= size / 2) {
        V middle = take(table, low + (size / 2 - 1));
        low += ~(right ? middle > x : middle >= x) & (size / 2);
    }
    return low - ~(right ? take(table, low) > x : take(table, low) >= x);
}

template <class T> struct Matrix { T *data; long row, column; };

template <int ROWS, int COLUMNS, class B>
INLINE void tile(Matrix<V> c, Matrix<const V> a, Matrix<const B> b, long i, long j, long depth) {
    V sums[ROWS][COLUMNS] = {};
    const V *left = a.data + i * a.row;
    // A table's rows are contiguous.
    if (sizeof(B) == sizeof(R)) b.column = 1;
    const B *right = b.data + j * b.column;
    for (long k = 0; k < depth; k++, left += a.column, right += b.row) {
        V lefts[ROWS];
#pragma GCC unroll 4
        for (int row = 0; row < ROWS; row++) lefts[row] = in_register(left[row * a.row]);
#pragma GCC unroll 8
        for (int column = 0; column < COLUMNS; column++) {
            const V factor = in_register(right[column * b.column] - V{});
#pragma GCC unroll 4
            for (int row = 0; row < ROWS; row++) sums[row][column] += lefts[row] * factor;
        }
    }
#pragma GCC unroll 4
    for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 8
        for (int column = 0; column < COLUMNS; column++)
            c.data[(i + row) * c.row + (j + column) * c.column] = sums[row][column];
}

// c = a b, in tiles whose sums stay in registers. The entries of b are vectors or single numbers.
template <class B>
static __attribute__((noinline)) void product(
    Matrix<V> c, Matrix<const V> a, Matrix<const B> b, long rows, long columns, long depth) {
    const long wide = columns - columns % 4;
    long i = 0, j;
    for (; VECTOR_BYTES == 64 && i + 4 <= rows; i += 4)
        for (j = 0; j < wide; j += 4) tile<4, 4>(c, a, b, i, j, depth);
    for (; i + 2 <= rows; i += 2)
        for (j = 0; j < wide; j += 4) tile<2, 4>(c, a, b, i, j, depth);
    if (i < rows) {
        for (j = 0; j + 8 <= wide; j += 8) tile<1, 8>(c, a, b, i, j, depth);
        if (j < wide) tile<1, 4>(c, a, b, i, j, depth);
    }
    for (i = 0; wide < columns && i + 4 <= rows; i += 4) {
        if (columns & 2) tile<4, 2>(c, a, b, i, wide, depth);
        if (columns & 1) tile<4, 1>(c, a, b, i, columns - 1, depth);
    }
    for (; wide < columns && i < rows; i++)
        for (j = wide; j < columns; j++) tile<1, 1>(c, a, b, i, j, depth);
}

// out[lane * step] gets that lane of the next LANES `values`. Past `count` of them, the last is repeated.
INLINE void transposed(V *out, long step, const V *values, long stride, long count) {
    I starts;
    if (count >= LANES) {
#pragma GCC unroll 16
        EACH_LANE starts[lane] = lane * stride * LANES;
    } else
        EACH_LANE starts[lane] = (lane < count ? lane : count - 1) * stride * LANES;
#pragma GCC unroll 4
    for (int first = 0; first < LANES; first += 4) take_four(out + first * step, step, (const R *)values + first, starts);
}

template <int ROWS, int WIDE> INLINE void summed_tile(R *c, long stride, const V *left, Matrix<const V> a, const V *panel, long depth) {
    V sums[ROWS][WIDE];
#pragma GCC unroll 16
    for (int k = 0; k < ROWS * WIDE; k++) sums[k / WIDE][k % WIDE] = ((V *)(c + k / WIDE * stride))[k % WIDE];
    for (long k = 0; k < depth; k++, left += a.column)
#pragma GCC unroll 2
        for (int lane = 0; lane < LANES; lane++, panel += WIDE) {
            const V rights[] = {in_register(panel[0]), in_register(panel[WIDE - 1])};
#pragma GCC unroll 8
            for (int row = 0; row < ROWS; row++) {
                const V factor = in_register(real(((const R *)(left + row * a.row))[lane]));
                sums[row][0] += factor * rights[0];
                if (WIDE > 1) sums[row][WIDE - 1] += factor * rights[1];
            }
        }
#pragma GCC unroll 16
    for (int k = 0; k < ROWS * WIDE; k++) ((V *)(c + k / WIDE * stride))[k % WIDE] = sums[k / WIDE][k % WIDE];
}

template <int WIDE> INLINE void add_columns(R *c, long stride, Matrix<const V> a, Matrix<const V> b, long rows, long columns, long depth) {
    enum { DEEPEST = 16, ROWS = 8 / WIDE };
    V panel[DEEPEST * LANES * WIDE];
    for (; depth > 0; depth -= DEEPEST, a.data += DEEPEST * a.column, b.data += DEEPEST * b.row) {
        const long part = depth < DEEPEST ? depth : (long)DEEPEST;
        for (long k = 0; k < part; k++)
            for (int w = 0; w < WIDE; w++)
                transposed(panel + k * LANES * WIDE + w, WIDE, b.data + k * b.row + w * LANES * b.column, b.column, columns - w * LANES);
        long i = 0;
        for (; i + ROWS <= rows; i += ROWS) summed_tile<ROWS, WIDE>(c + i * stride, stride, a.data + i * a.row, a, panel, part);
        for (; i < rows; i++) summed_tile<1, WIDE>(c + i * stride, stride, a.data + i * a.row, a, panel, part);
    }
}

// c += a b, summed over the lanes. The rows of c are whole vectors, whose spare entries get anything.
template <class = void>
static __attribute__((noinline)) void add_product(R *c, long stride, Matrix<const V> a, Matrix<const V> b, long rows, long columns, long depth) {
    for (; columns > LANES; columns -= 2 * LANES, c += 2 * LANES, b.data += 2 * LANES * b.column)
        add_columns<2>(c, stride, a, b, rows, columns, depth);
    if (columns > 0) add_columns<1>(c, stride, a, b, rows, columns, depth);
}

// Each lane's `values` are added to its row of c, which is as above.
template <class = void>
static __attribute__((noinline)) void add_to_row(R *c, long stride, I rows, const V *values, long step, long columns) {
    for (long j = 0; j < columns; j += LANES) {
        V own[LANES];
        transposed(own, 1, values + j * step, step, columns - j);
        EACH_LANE *(V *)(c + rows[lane] * stride + j) += own[lane];
    }
}
