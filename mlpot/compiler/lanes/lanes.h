// Vectors that hold one number of each of several independent inputs, and arithmetic on them.
// MLPOT_REAL is float or double, and MLPOT_REAL_BYTES its size.
#include <stdint.h>

#ifdef __AVX512F__
#define VECTOR_BYTES 64
#else
#define VECTOR_BYTES 32
#endif
#define INLINE static inline __attribute__((always_inline))

template <class T> struct Format;
template <> struct Format<double> { typedef int64_t Whole; enum { mantissa = 52 }; };
template <> struct Format<float> { typedef int32_t Whole; enum { mantissa = 23 }; };

typedef MLPOT_REAL R;
typedef Format<R>::Whole Z;
typedef R V __attribute__((vector_size(VECTOR_BYTES)));
// Integers, and flags as -1 or 0.
typedef Z I __attribute__((vector_size(VECTOR_BYTES)));
enum { LANES = VECTOR_BYTES / sizeof(R), MANTISSA = Format<R>::mantissa, PRECISE = sizeof(R) == 8 };

// Runs `blocks` times, each on the next part of every array in `io`. Not zero if an index was out of range.
typedef int (*Kernel)(long blocks, const double *numbers, void *const *tables, V *work, V *const *io);

#define INF __builtin_inf()
#define NOT_A_NUMBER __builtin_nan("")
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

INLINE V real(R x) { return x - V{}; }
INLINE I whole(Z x) { return x - I{}; }
INLINE V to_real(I x) { return __builtin_convertvector(x, V); }
INLINE I to_whole(V x) { return __builtin_convertvector(x, I); }
INLINE bool any(I flags) { Z found = 0; EACH_LANE found |= flags[lane]; return found; }

INLINE V v_abs(V x) { return (V)((I)x & ~(I)real(-0.0)); }
INLINE I v_abs(I x) { return x < 0 ? -x : x; }
INLINE V v_copysign(V x, V y) { return (V)((I)v_abs(x) | ((I)y & (I)real(-0.0))); }
INLINE V v_sign(V x) { return to_real((x < 0) - (x > 0)); }
INLINE I v_sign(I x) { return (x < 0) - (x > 0); }
// As in torch, NaN on either side gives NaN.
template <class T> INLINE T v_max(T x, T y) { return (x > y) | (x != x) ? x : y; }
template <class T> INLINE T v_min(T x, T y) { return (x < y) | (x != x) ? x : y; }

// Adding this pushes the fraction out of the mantissa, and leaves the nearest integer in its last bits.
static const R SHIFTER = (R)(3LL << (MANTISSA - 1));
INLINE V v_round(V x) { return v_abs(x) < SHIFTER / 3 ? (x + SHIFTER) - SHIFTER : x; }
INLINE V v_floor(V x) { V near = v_round(x); return near > x ? near - 1 : near; }
INLINE V v_ceil(V x) { return -v_floor(-x); }
INLINE V v_trunc(V x) { return x < 0 ? v_ceil(x) : v_floor(x); }
INLINE V v_remainder(V x, V y) { return x - y * v_floor(x / y); }
INLINE V v_floor_divide(V x, V y) { return v_floor(x / y); }
INLINE I v_floor_divide(I x, I y) { return to_whole(v_floor(to_real(x) / to_real(y))); }
INLINE I v_remainder(I x, I y) { return x - y * v_floor_divide(x, y); }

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

template <int N, class T> INLINE T v_power(T x) {
    if constexpr (N < 0) return v_power<-N>(1 / x);
    else if constexpr (N == 0) return T{} + 1;
    else if constexpr (N == 1) return x;
    else if constexpr (N % 2) return x * v_power<N - 1>(x);
    else return v_power<N / 2>(x * x);
}

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// The sum of x^k / (FIRST + STEP k)! up to LAST!.
template <int FIRST, int STEP, int LAST> INLINE V taylor(V x) {
    constexpr R coefficient = 1 / factorial(FIRST);
    if constexpr (FIRST >= LAST) return real(coefficient);
    else return coefficient + x * taylor<FIRST + STEP, STEP, LAST>(x);
}

// ln 2 in two parts, the first with so few digits that its multiples are exact.
static const R LN2_HIGH = 0.693359375, LN2_LOW = -2.1219444005469058277e-4;

INLINE V v_exp(V x) {
    const R limit = PRECISE ? 708 : 86;
    V shifted = x * (R)1.4426950408889634074 + SHIFTER, n = shifted - SHIFTER;
    V near_one = taylor<0, 1, PRECISE ? 12 : 7>((x - n * LN2_HIGH) - n * LN2_LOW);
    V scaled = (V)((I)near_one + ((I)shifted << (Z)MANTISSA));
    return x < -limit ? real(0) : x <= limit ? scaled : x * (R)INF;
}

template <int FIRST, int LAST> INLINE V odd_reciprocals(V x) {
    if constexpr (FIRST >= LAST) return real((R)1 / FIRST);
    else return (R)1 / FIRST + x * odd_reciprocals<FIRST + 2, LAST>(x);
}

INLINE V v_log(V x) {
    I exponent = ((I)x - (I)real(0.70710678118654752440)) >> (Z)MANTISSA;
    V rest = (V)((I)x - (exponent << (Z)MANTISSA)), n = to_real(exponent), s = (rest - 1) / (rest + 1);
    V value = n * LN2_HIGH + (2 * s * odd_reciprocals<1, PRECISE ? 21 : 9>(s * s) + n * LN2_LOW);
    return x > 0 ? (x < (R)INF ? value : x) : x == 0 ? real(-INF) : real(NOT_A_NUMBER);
}

// sin(x + pi * turn)
INLINE V shifted_sine(V x, R turn) {
    V shifted = (x * (R)0.31830988618379067154 + turn) + SHIFTER, n = (shifted - SHIFTER) - turn;
    V r = (x - n * (R)3.140625) - n * (R)9.6765358979323846264e-4;
    return (V)((I)(r * taylor<1, 2, PRECISE ? 21 : 13>(-r * r)) ^ ((I)shifted << (Z)(8 * sizeof(R) - 1)));
}
INLINE V v_sin(V x) { return shifted_sine(x, 0); }
INLINE V v_cos(V x) { return shifted_sine(x, 0.5); }
INLINE V v_sigmoid(V x) { return 1 / (1 + v_exp(-x)); }

INLINE V v_pow(V x, V y) {
    V size = y == 0 ? real(1) : v_exp(y * v_log(v_abs(x)));
    V of_negative = v_round(y) != y ? real(NOT_A_NUMBER) : v_round(y / 2) != y / 2 ? -size : size;
    return x < 0 ? of_negative : size;
}

// The rarer functions go lane by lane through the C library.
#define BY_LANE(name) static inline V v_##name(V x) { EACH_LANE x[lane] = __builtin_##name(x[lane]); return x; }
BY_LANE(erf) BY_LANE(erfc) BY_LANE(tan) BY_LANE(tanh) BY_LANE(sinh) BY_LANE(cosh) BY_LANE(asin) BY_LANE(acos)
BY_LANE(atan) BY_LANE(asinh) BY_LANE(acosh) BY_LANE(atanh) BY_LANE(log1p) BY_LANE(expm1) BY_LANE(log2)
BY_LANE(log10) BY_LANE(exp2)
static inline V v_atan2(V y, V x) { EACH_LANE y[lane] = __builtin_atan2(y[lane], x[lane]); return y; }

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
#endif
#ifndef HAS_TRANSPOSE
    for (int k = 0; k < 4; k++) out[k * step] = take(table + k, index);
#endif
}

// How many entries of a sorted table are below x, or also equal to it.
static inline I v_search(const R *table, Z size, V x, bool right) {
    I low = I{};
    for (; size > 1; size -= size / 2) {
        V middle = take(table, low + (size / 2 - 1));
        low += (right ? middle <= x : middle < x) & (size / 2);
    }
    return low - (right ? take(table, low) <= x : take(table, low) < x);
}

// The compiler would otherwise load a value again for each of its uses.
INLINE V in_register(V x) {
#ifdef __AVX__
    asm("" : "+v"(x));
#endif
    return x;
}

template <class T> struct Matrix { T *data; long row, column; };

template <int ROWS, int COLUMNS, class B>
INLINE void tile(Matrix<V> c, Matrix<const V> a, Matrix<const B> b, long i, long j, long depth) {
    V sums[ROWS][COLUMNS] = {};
    const V *left = a.data + i * a.row;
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
    constexpr int HEIGHT = VECTOR_BYTES / 16;
    long i = 0, j;
    for (; i + HEIGHT <= rows; i += HEIGHT) {
        for (j = 0; j + 4 <= columns; j += 4) tile<HEIGHT, 4>(c, a, b, i, j, depth);
        for (; j < columns; j++) tile<HEIGHT, 1>(c, a, b, i, j, depth);
    }
    for (; i < rows; i++) {
        for (j = 0; j + 8 <= columns; j += 8) tile<1, 8>(c, a, b, i, j, depth);
        for (; j < columns; j++) tile<1, 1>(c, a, b, i, j, depth);
    }
}
