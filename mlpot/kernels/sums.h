// A term's kernels over rows of neighbors, with their gradients summed for each point.
// It follows feeding.h in one translation unit.
//
// `Rows` are some centers with their neighbors, all named by their place among `points`. For a pair potential they
// list each pair once, and give the `weight` of a pair by its second point. `numbers` and `charges` are by `atom`,
// and null where the kernels do not read them. `virials` are by point, and null if they are not wanted.

// dE/d(strain), as xx, yy, zz, yz, xz, xy.
struct Virial {
    double entries[6];

    void add(Point vector, Point gradient) {
        for (int k = 0; k < 3; k++) {
            const int a = (k + 1) % 3, b = (k + 2) % 3;
            entries[k] += vector[k] * gradient[k];
            entries[3 + k] += (vector[a] * gradient[b] + vector[b] * gradient[a]) / 2;
        }
    }
};

// Reads four indices ahead, so that the CPU knows early where `work` will write.
template <class Work> INLINE void in_fours(const int *indices, int k, int end, Work work) {
    for (; k + 4 <= end; k += 4) {
        const int a = indices[k], b = indices[k + 1], c = indices[k + 2], d = indices[k + 3];
        work(k, a), work(k + 1, b), work(k + 2, c), work(k + 3, d);
    }
    for (; k < end; k++) work(k, indices[k]);
}

// Aligned, so that no two threads write to one line of the cache.
struct alignas(64) Worker {
    // Minus the force in x, y and z, and the energy, of each point from `low` on that it may touch.
    std::vector<Point> sums;
    int low;
    std::vector<double> squares;
    Point virial[3];
    double energy;

    void start(int first, int end, int longest) {
        sums.resize(end - (low = first)), squares.resize(longest + SPARE);
        std::memset(sums.data(), 0, sums.size() * sizeof(Point));
    }

    Point *by_point() { return sums.data() - low; }

    // Those of the `listed` points whose squared distance from the center is below `limit`.
    __attribute__((always_inline)) int inside(const Point *points, int center, const int *listed, int count, double limit, int *near, R *kept) {
        measure(points, listed, count, points[center], squares.data());
        return keep_below(limit, listed, squares.data(), count, near, kept);
    }
};

template <class Rows> INLINE void share_virial(const Rows &rows, int center, int other, Point gradient) {
    const Point half = (rows.points[other] - rows.points[center]) / 2;
    rows.virials[center].add(half, gradient), rows.virials[other].add(half, gradient);
}

// For a `Feeder`. Centers and neighbors are both points.
template <class Rows> struct PointSites {
    const Rows &rows;
    const Point *points;
    const double *numbers;
    Point *sums;

    PointSites(const Rows &rows, Worker &worker) : rows(rows), points(rows.points), numbers(rows.numbers), sums(worker.by_point()) {}

    int atom(int center) const { return rows.atom(center); }
    auto from(int center) const { return [all = points, here = points[center]](int other) { return all[other] - here; }; }
    double number(int center) const { return numbers[atom(center)]; }
    double neighbor_number(int other) const { return number(other); }

    template <class Gradient> __attribute__((always_inline)) void take(int center, const int *near, int count, double energy, Gradient gradient) const {
        Point own = {0, 0, 0, energy}, *all = sums;
        in_fours(near, 0, count, [&](int slot, int other) {
            const Point term = gradient(slot);
            all[other] += term, own -= term;
        });
        all[center] += own;
        for (int slot = 0; rows.virials && slot < count; slot++) share_virial(rows, center, near[slot], gradient(slot));
    }
};

template <class Rows> static void run_pairs(const Kernels &kernels, const Rows rows, Worker &worker, Feeder &feeder) {
    feeder.start_pairs(kernels, rows.longest());
    R *squares = feeder.field(SQUARES), *energies = feeder.field(ENERGIES), *derivatives = feeder.field(DERIVATIVES);
    const Point *points = rows.points;
    Point *sums = worker.by_point();
    int *near = feeder.near.data(), ends[Feeder::ENOUGH];
    for (long first = 0, total = rows.size(); first < total;) {
        int used = 0, atoms = 0;
        while (used < Feeder::ENOUGH && atoms < Feeder::ENOUGH && first + atoms < total) {
            int found = rows.inside(first + atoms, worker, near + used, squares + used);
            for (int field : {NUMBERS, CHARGES})
                if (const double *facts = field == NUMBERS ? rows.numbers : rows.charges)
                    for (int k = used; k < used + found; k++) {
                        feeder.field(field)[k] = facts[rows.atom(rows.center(first + atoms))];
                        feeder.field(field + 1)[k] = facts[rows.atom(near[k])];
                    }
            ends[atoms++] = used += found;
        }
        feeder.run_pairs(kernels, used);
        // The gradient of r² is twice the vector.
        for (int k = 0; k < used; k += LANES) {
            V weights;
            EACH_LANE weights[lane] = 2 * rows.weight(near[k + lane]);
            *(V *)(derivatives + k) *= weights;
        }
        for (int atom = 0, k = 0; atom < atoms; k = ends[atom++]) {
            const int center = rows.center(first + atom);
            // The fourth entry of a difference is then what the pair's energy is multiplied by.
            const Point here = points[center] - Point{0, 0, 0, 0.5};
            Point own = {};
            in_fours(near, k, ends[atom], [&](int pair, int other) {
                const Point term = (points[other] - here) * three_and_one(derivatives[pair], energies[pair]);
                sums[other] += term, own += term;
            });
            sums[center] += own * Point{-1, -1, -1, 1};
            for (; rows.virials && k < ends[atom]; k++) share_virial(rows, center, near[k], (double)derivatives[k] * (points[near[k]] - here));
        }
        first += atoms;
    }
}

template <class Rows> static void run_sites(const Kernels &kernels, const Rows rows, Worker &worker, Feeder &feeder) {
    const PointSites<Rows> sites(rows, worker);
    feeder.start_sites(kernels, rows.longest());
    for (long row = 0, total = rows.size(); row < total; row++)
        feeder.add_site(kernels, sites, rows.center(row), rows.inside(row, worker, feeder.near.data(), feeder.field(SQUARES)));
    feeder.finish_sites(kernels, sites);
}
