// Distances from one point to many, and keeping the near ones: four or eight at a time where the CPU can.
//
// Measuring and keeping are separate passes. Where a kept entry is written depends on all earlier
// distances, and many CPUs hold back every later read until they know that address.
#if defined __AVX2__ && defined __FMA__
#define HAS_AVX2
#include <immintrin.h>
#endif

// x, y, z, and a fourth entry that makes it one instruction's worth.
typedef double Point __attribute__((vector_size(32)));

// Arrays given to these functions must have this many valid entries to spare at their end.
const int SPARE = 8;

// Written with its roundings fixed, so that every caller agrees on a pair that is just at the cutoff.
INLINE double squared_length(double x, double y, double z) {
#if defined __FP_FAST_FMA || defined __FMA__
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

INLINE int first_bits(int count) { return count >= 8 ? 255 : (1 << count) - 1; }

#ifdef HAS_AVX2

// For each mask, the places of its bits: as bytes, and for four bits also as both halves of each double.
static constexpr struct Places {
    unsigned char of_eight[256][8] = {};
    alignas(32) int of_four[16][4] = {}, of_halves[16][8] = {};

    constexpr Places() {
        for (int mask = 0; mask < 256; mask++)
            for (int bit = 0, found = 0; bit < 8; bit++) {
                if (!(mask >> bit & 1)) continue;
                if (mask < 16) of_four[mask][found] = bit, of_halves[mask][2 * found] = 2 * bit, of_halves[mask][2 * found + 1] = 2 * bit + 1;
                of_eight[mask][found++] = bit;
            }
    }
} PLACES;

INLINE __m256i places_of(int mask) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)PLACES.of_eight[mask])); }

INLINE Point three_and_one(double three, double one) { return _mm256_blend_pd(_mm256_set1_pd(three), _mm256_set1_pd(one), 8); }

// The x, y and z of four points, to rows that are LANES apart.
INLINE void to_rows(Point a, Point b, Point c, Point d, R *rows) {
    const __m256d xz_ab = _mm256_unpacklo_pd(a, b), y_ab = _mm256_unpackhi_pd(a, b);
    const __m256d xz_cd = _mm256_unpacklo_pd(c, d), y_cd = _mm256_unpackhi_pd(c, d);
    auto put = [=](int axis, __m256d row) {
        if (PRECISE) _mm256_store_pd((double *)(rows + axis * LANES), row);
        else _mm_store_ps((float *)(rows + axis * LANES), _mm256_cvtpd_ps(row));
    };
    put(0, _mm256_insertf128_pd(xz_ab, _mm256_castpd256_pd128(xz_cd), 1));
    put(1, _mm256_insertf128_pd(y_ab, _mm256_castpd256_pd128(y_cd), 1));
    put(2, _mm256_permute2f128_pd(xz_ab, xz_cd, 0x31));
}

// The reverse, to four points that are `step` apart.
INLINE void from_rows(const R *rows, Point *points, long step) {
    auto row = [=](int axis) {
        return PRECISE ? _mm256_load_pd((const double *)(rows + axis * LANES)) : _mm256_cvtps_pd(_mm_load_ps((const float *)(rows + axis * LANES)));
    };
    const __m256d x = row(0), y = row(1), z = row(2), zero = {};
    const __m256d xy[] = {_mm256_unpacklo_pd(x, y), _mm256_unpackhi_pd(x, y)}, rest[] = {_mm256_unpacklo_pd(z, zero), _mm256_unpackhi_pd(z, zero)};
    points[0] = _mm256_insertf128_pd(xy[0], _mm256_castpd256_pd128(rest[0]), 1);
    points[step] = _mm256_insertf128_pd(xy[1], _mm256_castpd256_pd128(rest[1]), 1);
    points[2 * step] = _mm256_permute2f128_pd(xy[0], rest[0], 0x31);
    points[3 * step] = _mm256_permute2f128_pd(xy[1], rest[1], 0x31);
}

// Copies the entries above `least`, of a list that has none to spare.
INLINE int copy_above(int least, const int *list, int count, int *kept) {
    int found = 0;
    for (int k = 0; k < count; k += 8) {
        const __m256i valid = _mm256_cmpgt_epi32(_mm256_set1_epi32(count - k), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
        const __m256i entries = _mm256_maskload_epi32(list + k, valid);
        const int mask = _mm256_movemask_ps((__m256)(valid & _mm256_cmpgt_epi32(entries, _mm256_set1_epi32(least))));
        _mm256_storeu_si256((__m256i *)(kept + found), _mm256_permutevar8x32_epi32(entries, places_of(mask)));
        found += __builtin_popcount(mask);
    }
    return found;
}

#else

INLINE Point three_and_one(double three, double one) { return Point{three, three, three, one}; }

INLINE void to_rows(Point a, Point b, Point c, Point d, R *rows) {
    for (int axis = 0; axis < 3; axis++, rows += LANES) rows[0] = a[axis], rows[1] = b[axis], rows[2] = c[axis], rows[3] = d[axis];
}

INLINE void from_rows(const R *rows, Point *points, long step) {
    for (int k = 0; k < 4; k++) points[k * step] = Point{rows[k], rows[LANES + k], rows[2 * LANES + k], 0};
}

INLINE int copy_above(int least, const int *list, int count, int *kept) {
    int found = 0;
    for (int k = 0; k < count; k++) kept[found] = list[k], found += list[k] > least;
    return found;
}

#endif

#if defined __AVX512VL__ && defined HAS_AVX2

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

#elif defined HAS_AVX2

INLINE __m256d squared_lengths(__m256d x, __m256d y, __m256d z, const Point &from) {
    x -= from[0], y -= from[1], z -= from[2];
    return _mm256_fmadd_pd(x, x, _mm256_fmadd_pd(y, y, z * z));
}

INLINE int bits_below(__m256d values, double limit) { return _mm256_movemask_pd(_mm256_cmp_pd(values, _mm256_set1_pd(limit), _CMP_LT_OQ)); }

INLINE void measure(const Point *points, const int *chosen, int count, Point from, double *squares) {
    for (int k = 0; k < count; k += 4) {
        // Loading halves takes the place of most shuffles.
        auto two = [&](int at, int half) {
            const __m128d *first = (const __m128d *)(points + chosen[k + at]), *second = (const __m128d *)(points + chosen[k + at + 2]);
            return _mm256_insertf128_pd(_mm256_castpd128_pd256(first[half]), second[half], 1);
        };
        const __m256d even = two(0, 0), odd = two(1, 0), z = _mm256_unpacklo_pd(two(0, 1), two(1, 1));
        _mm256_storeu_pd(squares + k, squared_lengths(_mm256_unpacklo_pd(even, odd), _mm256_unpackhi_pd(even, odd), z, from));
    }
}

INLINE int keep_below(double limit, const int *chosen, const double *squares, int count, int *near, R *kept) {
    int found = 0;
    for (int k = 0; k < count; k += 4) {
        const __m256d values = _mm256_loadu_pd(squares + k);
        const int inside = bits_below(values, limit) & (count - k >= 4 ? 15 : (1 << (count - k)) - 1);
        const __m128i places = *(const __m128i *)PLACES.of_four[inside];
        _mm_storeu_ps((float *)near + found, _mm_permutevar_ps(_mm_loadu_ps((const float *)chosen + k), places));
        if (PRECISE) _mm256_storeu_ps((float *)(kept + found), _mm256_permutevar8x32_ps((__m256)values, *(const __m256i *)PLACES.of_halves[inside]));
        else _mm_storeu_ps((float *)(kept + found), _mm_permutevar_ps(_mm256_cvtpd_ps(values), places));
        found += __builtin_popcount(inside);
    }
    return found;
}

INLINE Run test_run(Columns all, int first, int count, const Point &from, double limit, int rank) {
    auto four = [&](int k) {
        return bits_below(squared_lengths(_mm256_loadu_pd(all.x + k), _mm256_loadu_pd(all.y + k), _mm256_loadu_pd(all.z + k), from), limit);
    };
    const __m256i later = _mm256_cmpgt_epi32(_mm256_loadu_si256((const __m256i *)(all.ranks + first)), _mm256_set1_epi32(rank));
    return {first, (four(first) | four(first + 4) << 4) & _mm256_movemask_ps((__m256)later) & first_bits(count)};
}

INLINE int write_run(Run run, int *list) {
    _mm256_storeu_si256((__m256i *)list, _mm256_add_epi32(_mm256_set1_epi32(run.first), places_of(run.near)));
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
