// Atoms and their periodic images, sorted in space, with a list of the pairs within reach.
#include <algorithm>
#include <cmath>
#include <vector>
#ifdef _OPENMP
#include <omp.h>
#endif

// x, y, z, and a fourth entry that makes it one instruction's worth.
typedef double Point __attribute__((vector_size(32)));

// Written with its roundings fixed, so that every caller agrees on a pair that is just at the cutoff.
INLINE double squared_distance(const Point &a, const Point &b) {
    double dx = a[0] - b[0], dy = a[1] - b[1], dz = a[2] - b[2];
#ifdef __FP_FAST_FMA
    return __builtin_fma(dx, dx, __builtin_fma(dy, dy, dz * dz));
#else
    return dx * dx + dy * dy + dz * dz;
#endif
}

enum Status { DONE, NEEDS_KERNELS, NOT_FINITE, BAD_STRUCTURE };

struct Image { int atom, shift[3]; };

// One thread's atoms.
struct Share {
    std::vector<int> centers, neighbors;
    std::vector<long> ends;
    // The images that its atoms touch.
    int low = 0, high = 0, longest = 0;
};

template <class Work> static void on_threads(int threads, Work work) {
    if (threads == 1) return work(0);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (int thread = 0; thread < threads; thread++) work(thread);
}

static void invert(const double *m, double *inverse) {
    auto minor = [&](int i, int j) {
        int a = (i + 1) % 3, b = (i + 2) % 3, c = (j + 1) % 3, d = (j + 2) % 3;
        return m[3 * a + c] * m[3 * b + d] - m[3 * a + d] * m[3 * b + c];
    };
    double determinant = m[0] * minor(0, 0) + m[1] * minor(0, 1) + m[2] * minor(0, 2);
    for (int i = 0; i < 3; i++)
        for (int j = 0; j < 3; j++) inverse[3 * j + i] = minor(i, j) / determinant;
}

struct NeighborList {
    double cutoff, skin;
    // Whether each pair is listed for only one of its atoms.
    bool half;
    int most_neighbors;

    long count = 0;
    int threads = 0, periodic[3];
    double basis[9];
    std::vector<Image> images;
    std::vector<Point> points;
    // The images of atom k are `members` from `starts[k]` on, the atom itself first.
    std::vector<int> starts, members;
    std::vector<Share> shares;
    long builds = 0;

    // Brings `points` up to date, and the list too if a pair could be missing from it.
    Status update(const double *positions, int wanted_threads) {
        if (threads != wanted_threads || !still_covers(positions)) {
            threads = wanted_threads;
            if (Status status = build(positions)) { threads = 0; return status; }
        } else {
            place(positions);
        }
        return DONE;
    }

  private:
    double built_inverse[9];
    std::vector<double> built_positions;
    Point origin;

    template <class Work> void over(long size, Work work) const {
        on_threads(threads, [&](int thread) { work(thread, size * thread / threads, size * (thread + 1) / threads); });
    }

    Point row(int axis) const { return Point{basis[3 * axis], basis[3 * axis + 1], basis[3 * axis + 2], 0}; }

    Point point_of(const double *positions, const Image &image) const {
        const double *x = positions + 3L * image.atom;
        Point shift = (double)image.shift[0] * row(0) + (double)image.shift[1] * row(1) + (double)image.shift[2] * row(2);
        return (Point{x[0], x[1], x[2], 0} - origin) + shift;
    }

    void place(const double *positions) {
        over(images.size(), [&](int, long from, long to) {
            for (long k = from; k < to; k++) points[k] = point_of(positions, images[k]);
        });
    }

    bool still_covers(const double *positions) const {
        // The change of cell, which shortens no pair by a larger share than its norm.
        double change[9], norm = 0;
        for (int i = 0; i < 3; i++)
            for (int j = 0; j < 3; j++) {
                double entry = 0;
                for (int k = 0; k < 3; k++) entry += built_inverse[3 * i + k] * basis[3 * k + j];
                change[3 * i + j] = entry;
                norm += (entry - (i == j)) * (entry - (i == j));
            }
        double room = (1 - std::sqrt(norm)) * (cutoff + skin) - cutoff;
        // No pair has closed in by more than the two longest moves together.
        std::vector<double> longest(2 * threads);
        over(count, [&](int thread, long from, long to) {
            double first = 0, second = 0;
            for (long atom = from; atom < to; atom++) {
                const double *old = &built_positions[3 * atom];
                double square = 0;
                for (int j = 0; j < 3; j++) {
                    double move = positions[3 * atom + j] - (old[0] * change[j] + old[1] * change[3 + j] + old[2] * change[6 + j]);
                    square += move * move;
                }
                if (square <= second) continue;
                if (square != square) square = INF;
                second = std::min(first, square);
                first = std::max(first, square);
            }
            longest[2 * thread] = first, longest[2 * thread + 1] = second;
        });
        std::sort(longest.rbegin(), longest.rend());
        return std::sqrt(longest[0]) + std::sqrt(longest[1]) <= room;
    }

    // Each atom folded into the cell, followed by those of its images that are within reach of the cell.
    Status find_images(const double *positions, std::vector<Image> &found) {
        double margins[3], per_atom = 1;
        for (int axis = 0; axis < 3; axis++) {
            const double *normal = built_inverse + axis;
            margins[axis] = periodic[axis] * (cutoff + skin) * (1 + 1e-9) * std::hypot(normal[0], normal[3], normal[6]);
            per_atom *= 1 + 2 * margins[axis];
        }
        if (!(per_atom < 4.0 * most_neighbors && per_atom * count < 2e9)) return BAD_STRUCTURE;
        // In a cell this small, each atom has a good share of all the images as neighbors.
        if (std::min({margins[0], margins[1], margins[2]}) > 1 && per_atom * count > 10.0 * most_neighbors) return BAD_STRUCTURE;
        found.reserve(1.1 * per_atom * count);
        starts.resize(count + 1);
        for (long atom = 0; atom < count; atom++) {
            int wrap[3], low[3], high[3];
            for (int axis = 0; axis < 3; axis++) {
                double fraction = 0;
                for (int k = 0; k < 3; k++) fraction += (positions[3 * atom + k] - origin[k]) * built_inverse[3 * k + axis];
                if (!(std::fabs(fraction) < 1e9)) return BAD_STRUCTURE;
                wrap[axis] = periodic[axis] ? -(int)std::floor(fraction) : 0;
                low[axis] = periodic[axis] ? (int)std::ceil(-margins[axis] - fraction) : 0;
                high[axis] = periodic[axis] ? (int)std::floor(1 + margins[axis] - fraction) : 0;
            }
            starts[atom] = found.size();
            found.push_back({(int)atom, {wrap[0], wrap[1], wrap[2]}});
            for (int a = low[0]; a <= high[0]; a++)
                for (int b = low[1]; b <= high[1]; b++)
                    for (int c = low[2]; c <= high[2]; c++)
                        if (a != wrap[0] || b != wrap[1] || c != wrap[2]) found.push_back({(int)atom, {a, b, c}});
        }
        starts[count] = found.size();
        return DONE;
    }

    // Rows along x, half the reach wide. Distant rows share storage, so that empty space takes none.
    struct Grid {
        Point corner, scale;
        long size[3];
        std::vector<int> firsts;

        long along(Point point, int axis) const { return (long)((point[axis] - corner[axis]) * scale[axis]); }
        long row(long y, long z) const { return ((z + size[2]) % size[2] * size[1] + (y + size[1]) % size[1]) * size[0]; }
    };

    Grid grid_for(const std::vector<Point> &all) const {
        Point low = all[0], high = all[0];
        for (Point point : all) low = point < low ? point : low, high = point > high ? point : high;
        Grid grid;
        grid.corner = low, grid.scale = 2 / (cutoff + skin) - Point{};
        Point spans = (high - low) * grid.scale + 1;
        for (int axis : {1, 2}) grid.size[axis] = std::max(5.0, std::min(spans[axis], std::sqrt(2.0 * all.size())));
        // Fine along x, since that trims each row's run to the chord of the sphere.
        grid.size[0] = std::max(1.0, std::min(3 * spans[0], 4.0 * all.size() / (grid.size[1] * grid.size[2])));
        grid.scale[0] = grid.size[0] / (high[0] - low[0] + 1e-3) * (1 - 1e-9);
        grid.firsts.assign(grid.size[0] * grid.size[1] * grid.size[2] + 1, 0);
        return grid;
    }

    Status build(const double *positions) {
        builds++;
        invert(basis, built_inverse);
        built_positions.assign(positions, positions + 3 * count);
        origin = Point{positions[0], positions[1], positions[2], 0};
        std::vector<Image> found;
        if (Status status = find_images(positions, found)) return status;
        long total = found.size();
        points.resize(total), images.resize(total), members.resize(total);
        over(total, [&](int, long from, long to) {
            for (long k = from; k < to; k++) points[k] = point_of(positions, found[k]);
        });
        Grid grid = grid_for(points);
        over(total, [&](int, long from, long to) {
            for (long k = from; k < to; k++)
                members[k] = grid.row(grid.along(points[k], 1), grid.along(points[k], 2)) + grid.along(points[k], 0);
        });
        for (int bin : members) grid.firsts[bin]++;
        for (size_t bin = 1; bin < grid.firsts.size(); bin++) grid.firsts[bin] += grid.firsts[bin - 1];
        for (long k = total - 1; k >= 0; k--) images[members[k] = --grid.firsts[members[k]]] = found[k];
        place(positions);

        std::vector<int> centers;
        centers.reserve(count);
        // Of a pair, the one of lower rank lists it. The rule is the same for every translate of the pair.
        std::vector<int> ranks(total);
        for (long k = 0; k < total; k++) {
            int own = members[starts[images[k].atom]];
            if (own == k) centers.push_back(k);
            const int *shift = images[k].shift, *base = images[own].shift;
            ranks[k] = 2 * own + std::lexicographical_compare(base, base + 3, shift, shift + 3);
        }
        shares.resize(threads);
        std::vector<char> crowded(threads);
        over(count, [&](int thread, long from, long to) {
            shares[thread].centers.assign(centers.begin() + from, centers.begin() + to);
            crowded[thread] = !search(grid, ranks, shares[thread]);
        });
        return std::count(crowded.begin(), crowded.end(), 1) ? BAD_STRUCTURE : DONE;
    }

    bool search(const Grid &grid, const std::vector<int> &ranks, Share &share) const {
        const double reach = cutoff + skin, square = reach * reach;
        const Point *all = points.data();
        long used = 0;
        share.ends.clear();
        share.low = points.size(), share.high = share.longest = 0;
        for (int center : share.centers) {
            const Point here = all[center], scaled = (here - grid.corner) * grid.scale;
            const long y = scaled[1], z = scaled[2], before = used, rank = half ? ranks[center] : -1;
            auto gap = [&](int axis, long bin) { return std::max({bin - scaled[axis], scaled[axis] - bin - 1, 0.0}) * reach / 2; };
            for (long k = z - 2; k <= z + 2; k++)
                for (long j = y - 2; j <= y + 2; j++) {
                    double rest = square * (1 + 1e-9) - gap(1, j) * gap(1, j) - gap(2, k) * gap(2, k);
                    if (rest <= 0) continue;
                    double chord = std::sqrt(rest) * grid.scale[0];
                    const int *firsts = &grid.firsts[grid.row(j, k)];
                    int from = firsts[(long)std::max(scaled[0] - chord, 0.0)];
                    int to = firsts[(long)std::min(scaled[0] + chord + 1, (double)grid.size[0])];
                    if (used + to - from >= (long)share.neighbors.size()) share.neighbors.resize(1.2 * used + to - from + 1024);
                    int *list = share.neighbors.data();
                    for (int other = from; other < to; other++) {
                        list[used] = other;
                        used += (squared_distance(all[other], here) < square) & (ranks[other] > rank) & (other != center);
                    }
                    if (from < to) share.low = std::min(share.low, from), share.high = std::max(share.high, to);
                }
            share.longest = std::max(share.longest, (int)(used - before));
            if (share.longest > most_neighbors) return false;
            share.ends.push_back(used);
        }
        share.low = std::min(share.low, share.high);
        return true;
    }
};
