// Atoms and their periodic images, sorted in space, with a list of the pairs within reach.

struct Image { int atom, shift[3]; };

// One thread's atoms.
struct alignas(64) Share {
    std::vector<int> centers, neighbors;
    std::vector<long> ends;
    // The images that its atoms touch.
    int low = 0, high = 0, longest = 0;
};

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

    bool is_original(int image) const { return members[starts[images[image].atom]] == image; }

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
    std::vector<double> built_positions, longest;
    Point origin;
    // Used only while building, and kept since fresh memory is slow to come by.
    std::vector<Image> found;
    std::vector<double> columns;
    std::vector<int> ranks, centers;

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

    bool still_covers(const double *positions) {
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
        longest.resize(2 * threads);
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
    Status find_images(const double *positions) {
        double margins[3], per_atom = 1;
        for (int axis = 0; axis < 3; axis++) {
            const double *normal = built_inverse + axis;
            margins[axis] = periodic[axis] * (cutoff + skin) * (1 + 1e-9) * std::hypot(normal[0], normal[3], normal[6]);
            per_atom *= 1 + 2 * margins[axis];
        }
        if (!(per_atom < 4.0 * most_neighbors && per_atom * count < 5e8)) return BAD_STRUCTURE;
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
                    for (int c = low[2]; c <= high[2]; c++) {
                        // Of two opposite shifts, the forward one is enough to list each pair once.
                        const int side = a != wrap[0] ? a - wrap[0] : b != wrap[1] ? b - wrap[1] : c - wrap[2];
                        if (half ? side > 0 : side != 0) found.push_back({(int)atom, {a, b, c}});
                    }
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
        long wrapped(long row, int axis) const {
            return row < size[axis] ? row : row < 2 * size[axis] ? row - size[axis] : row % size[axis];
        }
        long bin(Point point) const {
            return (wrapped(along(point, 2), 2) * size[1] + wrapped(along(point, 1), 1)) * size[0] + along(point, 0);
        }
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
        found.clear();
        if (Status status = find_images(positions)) return status;
        long total = found.size();
        points.resize(total), images.resize(total), members.resize(total);
        over(total, [&](int, long from, long to) {
            for (long k = from; k < to; k++) points[k] = point_of(positions, found[k]);
        });
        Grid grid = grid_for(points);
        over(total, [&](int, long from, long to) {
            for (long k = from; k < to; k++) members[k] = grid.bin(points[k]);
        });
        for (int bin : members) grid.firsts[bin]++;
        for (size_t bin = 1; bin < grid.firsts.size(); bin++) grid.firsts[bin] += grid.firsts[bin - 1];
        for (long k = total - 1; k >= 0; k--) images[members[k] = --grid.firsts[members[k]]] = found[k];
        place(positions);

        const long room = total + SPARE;
        columns.resize(3 * room), ranks.resize(room), centers.clear();
        const Columns all = {&columns[0], &columns[room], &columns[2 * room], ranks.data()};
        over(count, [&](int, long from, long to) {
            for (long atom = from; atom < to; atom++)
                for (int k = starts[atom], own = k; k < starts[atom + 1]; k++) {
                    // In a half list, the one of lower rank lists a pair.
                    ranks[members[k]] = k == own ? members[k] : total;
                    for (int axis = 0; axis < 3; axis++) columns[axis * room + members[k]] = points[members[k]][axis];
                }
        });
        for (long k = 0; k < total; k++)
            if (ranks[k] == k) centers.push_back(k);
        shares.resize(threads);
        std::vector<char> crowded(threads);
        over(count, [&](int thread, long from, long to) {
            shares[thread].centers.assign(centers.begin() + from, centers.begin() + to);
            crowded[thread] = !search(grid, all, shares[thread]);
        });
        return std::count(crowded.begin(), crowded.end(), 1) ? BAD_STRUCTURE : DONE;
    }

    bool search(const Grid &grid, Columns all, Share &share) const {
        const double reach = cutoff + skin;
        // How far along x a row can matter, by whether it is an outermost one in none, one or both of y and z.
        const double chords[] = {1, 0.86603, 0.70711};
        std::vector<Run> runs;
        long used = 0;
        int low = points.size(), high = 0;
        share.ends.resize(share.centers.size()), share.longest = 0;
        for (size_t index = 0; index < share.centers.size(); index++) {
            const int center = share.centers[index], rank = half ? all.ranks[center] : -1;
            const Point here = points[center], scaled = (here - grid.corner) * grid.scale;
            long lefts[3], rights[3], rows[2][5];
            for (int k = 0; k < 3; k++) {
                double chord = chords[k] * reach * grid.scale[0];
                lefts[k] = std::max(scaled[0] - chord, 0.0), rights[k] = std::min(scaled[0] + chord + 1, (double)grid.size[0]);
            }
            for (int axis : {1, 2}) {
                long row = grid.wrapped((long)scaled[axis] + grid.size[axis] - 2, axis);
                for (int k = 0; k < 5; k++, row = row + 1 == grid.size[axis] ? 0 : row + 1)
                    rows[axis - 1][k] = row * grid.size[0] * (axis == 2 ? grid.size[1] : 1);
            }
            int froms[25], tos[25], candidates = 0;
#pragma GCC unroll 25
            for (int k = 0; k < 25; k++) {
                const int *firsts = &grid.firsts[rows[0][k % 5] + rows[1][k / 5]], outer = (k % 5 % 4 == 0) + (k / 5 % 4 == 0);
                froms[k] = firsts[lefts[outer]], tos[k] = firsts[rights[outer]];
                candidates += tos[k] - froms[k];
            }
            if (runs.size() < candidates / 8 + 50u) runs.resize(candidates / 4 + 50);
            Run *run = runs.data();
            for (int k = 0; k < 25; k++) {
                for (int first = froms[k]; first < tos[k]; first += 8) {
                    *run = test_run(all, first, tos[k] - first, here, reach * reach, rank);
                    run++->near &= (unsigned)(center - first) < 8 ? ~(1 << (center - first)) : -1;
                }
                low = std::min(low, froms[k]), high = std::max(high, tos[k]);
            }
            if ((long)share.neighbors.size() < used + candidates + SPARE) share.neighbors.resize(1.1 * used + candidates + 1024);
            int *list = &share.neighbors[used], found = 0;
            for (const Run *each = runs.data(); each < run; each++) found += write_run(*each, list + found);
            if (found > most_neighbors) return false;
            share.longest = std::max(share.longest, found), share.ends[index] = used += found;
        }
        share.neighbors.resize(std::max<long>(share.neighbors.size(), used + SPARE));
        std::fill_n(&share.neighbors[used], SPARE, 0);
        share.low = std::min(low, high), share.high = high;
        return true;
    }
};
