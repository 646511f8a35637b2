// Distances from one point to many, and keeping the near ones: eight at a time where the CPU can.
//
// Measuring and keeping are separate passes. Where a kept entry is written depends on all earlier
// distances, and many CPUs hold back every later read until they know that address.
#ifdef __AVX512VL__
#include <immintrin.h>
#endif

// x, y, z, and a fourth entry that makes it one instruction's worth.
typedef double Point __attribute__((vector_size(32)));

// Arrays given to these functions must have this many valid entries to spare at their end.
const int SPARE = 8;

// Written with its roundings fixed, so that every caller agrees on a pair that is just at the cutoff.
INLINE double squared_length(double x, double y, double z) {
#ifdef __FP_FAST_FMA
    return __builtin_fma(x, x, __builtin_fma(y, y, z * z));
#else
    return x * x + y * y + z * z;
#endif
}

INLINE double squared_distance(const Point &a, const Point &b) {
    return squared_length(a[0] - b[0], a[1] - b[1], a[2] - b[2]);
}

// Coordinates apart, for points that are read in order.
struct Columns { const double *x, *y, *z; const int *ranks; };

// Up to eight points from `first` on, and a bit for each that is near.
struct Run { int first, near; };

#ifdef __AVX512VL__

INLINE __mmask8 first_bits(int count) { return count >= 8 ? 255 : (1 << count) - 1; }

INLINE __m512d squared_lengths(__m512d x, __m512d y, __m512d z, const Point &from) {
    x -= from[0], y -= from[1], z -= from[2];
    return _mm512_fmadd_pd(x, x, _mm512_fmadd_pd(y, y, z * z));
}

INLINE void measure(const Point *points, const int *chosen, int count, Point from, double *squares) {
    const __m512i xy = {0, 4, 8, 12, 1, 5, 9, 13}, zw = {2, 6, 10, 14, 3, 7, 11, 15};
    for (int k = 0; k < count; k += 8) {
        auto two = [&](int at) {
            return _mm512_insertf64x4(_mm512_castpd256_pd512(points[chosen[k + at]]), points[chosen[k + at + 1]], 1);
        };
        __m512d a = two(0), b = two(2), c = two(4), d = two(6);
        __m512d low = _mm512_permutex2var_pd(a, xy, b), high = _mm512_permutex2var_pd(c, xy, d);
        __m512d z = _mm512_shuffle_f64x2(_mm512_permutex2var_pd(a, zw, b), _mm512_permutex2var_pd(c, zw, d), 0x44);
        __m512d x = _mm512_shuffle_f64x2(low, high, 0x44), y = _mm512_shuffle_f64x2(low, high, 0xEE);
        _mm512_storeu_pd(squares + k, squared_lengths(x, y, z, from));
    }
}

INLINE int keep_below(double limit, const int *chosen, const double *squares, int count, int *near, R *kept) {
    int found = 0;
    for (int k = 0; k < count; k += 8) {
        __m512d values = _mm512_loadu_pd(squares + k);
        __mmask8 inside = _mm512_mask_cmp_pd_mask(first_bits(count - k), values, _mm512_set1_pd(limit), _CMP_LT_OQ);
        __m256i indices = _mm256_loadu_si256((const __m256i *)(chosen + k));
        _mm256_storeu_si256((__m256i *)(near + found), _mm256_maskz_compress_epi32(inside, indices));
        values = _mm512_maskz_compress_pd(inside, values);
        if (PRECISE) _mm512_storeu_pd(kept + found, values);
        else _mm256_storeu_ps((float *)kept + found, _mm512_cvtpd_ps(values));
        found += __builtin_popcount(inside);
    }
    return found;
}

INLINE Run test_run(Columns all, int first, int count, const Point &from, double limit, int rank) {
    __m512d x = _mm512_loadu_pd(all.x + first), y = _mm512_loadu_pd(all.y + first), z = _mm512_loadu_pd(all.z + first);
    __m256i ranks = _mm256_loadu_si256((const __m256i *)(all.ranks + first));
    __mmask8 later = _mm256_mask_cmpgt_epi32_mask(first_bits(count), ranks, _mm256_set1_epi32(rank));
    return {first, _mm512_mask_cmp_pd_mask(later, squared_lengths(x, y, z, from), _mm512_set1_pd(limit), _CMP_LT_OQ)};
}

INLINE int write_run(Run run, int *list) {
    __m256i indices = _mm256_add_epi32(_mm256_set1_epi32(run.first), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    _mm256_storeu_si256((__m256i *)list, _mm256_maskz_compress_epi32(run.near, indices));
    return __builtin_popcount(run.near);
}

#else

INLINE void measure(const Point *points, const int *chosen, int count, Point from, double *squares) {
    for (int k = 0; k < count; k++) squares[k] = squared_distance(points[chosen[k]], from);
}

INLINE int keep_below(double limit, const int *chosen, const double *squares, int count, int *near, R *kept) {
    int found = 0;
    for (int start = 0; start < count; start += 8) {
        int inside = 0;
        for (int k = 0; k < 8; k++) inside |= ((squares[start + k] < limit) & (start + k < count)) << k;
        for (; inside; inside &= inside - 1, found++) {
            int k = start + __builtin_ctz(inside);
            near[found] = chosen[k], kept[found] = squares[k];
        }
    }
    return found;
}

INLINE Run test_run(Columns all, int first, int count, const Point &from, double limit, int rank) {
    int near = 0;
    for (int k = 0; k < count && k < 8; k++) {
        double square = squared_length(all.x[first + k] - from[0], all.y[first + k] - from[1], all.z[first + k] - from[2]);
        near |= ((square < limit) & (all.ranks[first + k] > rank)) << k;
    }
    return {first, near};
}

INLINE int write_run(Run run, int *list) {
    int found = 0;
    for (int near = run.near; near; near &= near - 1) list[found++] = run.first + __builtin_ctz(near);
    return found;
}

#endif
