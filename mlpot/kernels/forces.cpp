// A term's kernels over our own neighbor list, with their gradients summed into forces and virial.
// It follows lanes.h, points.h, feeding.h and neighbor_list.h in one translation unit.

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
    // Minus the force in x, y and z, and the energy, of each image that its share touches.
    std::vector<Point> sums;
    std::vector<double> squares;
    Point virial[3];
    double energy;
};

// For a `Feeder`. Centers and neighbors are both images.
struct ImageSites {
    const Point *points;
    const Image *images;
    const double *numbers;
    Point *sums;

    int atom(int center) const { return images[center].atom; }
    Point vector(int center, int other) const { return points[other] - points[center]; }
    double number(int center) const { return numbers[atom(center)]; }
    double neighbor_number(int other) const { return number(other); }

    template <class Gradient> __attribute__((always_inline)) void take(int center, const int *near, int count, double energy, Gradient gradient) const {
        Point own = {0, 0, 0, energy};
        in_fours(near, 0, count, [&](int slot, int other) {
            const Point term = gradient(slot);
            sums[other] += term, own -= term;
        });
        sums[center] += own;
    }
};

struct ForceLoop : Loop {
    NeighborList list;
    // For each atom; null where the kernels do not read them.
    const double *numbers = nullptr, *charges = nullptr, *offsets = nullptr;
    std::vector<Worker> workers;

    // The neighbors of one center that are inside the cutoff, and their squared distances.
    __attribute__((always_inline)) int inside(const Share &share, long k, Worker &worker, int *near, R *squares) const {
        const long start = k ? share.ends[k - 1] : 0, count = share.ends[k] - start;
        const int *listed = &share.neighbors[start];
        measure(list.points.data(), listed, count, list.points[share.centers[k]], worker.squares.data());
        return keep_below(list.cutoff * list.cutoff, listed, worker.squares.data(), count, near, squares);
    }

    void run_pairs(const Share &share, Worker &worker, Feeder &feeder) const {
        feeder.start_pairs(kernels, share.longest);
        R *squares = feeder.field(SQUARES), *energies = feeder.field(ENERGIES), *derivatives = feeder.field(DERIVATIVES);
        const Point *points = list.points.data();
        Point *sums = worker.sums.data() - share.low;
        int *near = feeder.near.data(), ends[Feeder::ENOUGH];
        for (long first = 0, total = share.centers.size(); first < total;) {
            int used = 0, atoms = 0;
            while (used < Feeder::ENOUGH && atoms < Feeder::ENOUGH && first + atoms < total) {
                int found = inside(share, first + atoms, worker, near + used, squares + used);
                for (int field : {NUMBERS, CHARGES})
                    if (const double *facts = field == NUMBERS ? numbers : charges)
                        for (int k = used; k < used + found; k++) {
                            feeder.field(field)[k] = facts[list.images[share.centers[first + atoms]].atom];
                            feeder.field(field + 1)[k] = facts[list.images[near[k]].atom];
                        }
                ends[atoms++] = used += found;
            }
            feeder.run_pairs(kernels, used);
            for (int atom = 0, k = 0; atom < atoms; atom++) {
                const int center = share.centers[first + atom];
                // The fourth entry of a difference is then what the pair's energy is multiplied by.
                const Point here = points[center] - Point{0, 0, 0, 0.25};
                Point own = {};
                in_fours(near, k, ends[atom], [&](int pair, int other) {
                    const double derivative = derivatives[pair];
                    Point term = (points[other] - here) * Point{derivative, derivative, derivative, energies[pair]};
                    sums[other] += term + term, own += term;
                });
                k = ends[atom];
                sums[center] += own * Point{-2, -2, -2, 2};
            }
            first += atoms;
        }
    }

    void run_sites(const Share &share, Worker &worker, Feeder &feeder) const {
        const ImageSites sites = {list.points.data(), list.images.data(), numbers, worker.sums.data() - share.low};
        feeder.start_sites(share.longest);
        for (long k = 0, total = share.centers.size(); k < total; k++)
            feeder.add_site(kernels, sites, share.centers[k], inside(share, k, worker, feeder.near.data(), feeder.field(SQUARES)));
        feeder.finish_sites(kernels, sites);
    }

    // `results` takes the energy, six strain gradients, (atoms, 3) forces and (atoms,) energies.
    Status step(const double *positions, int threads, double *results) {
        if (Status status = list.update(positions, threads)) return status;
        if (pairs && !kernels.has(0)) return NEEDS_KERNELS;
        workers.resize(threads), feeders.resize(threads);
        on_threads(threads, [&](int thread) {
            const Share &share = list.shares[thread];
            Worker &worker = workers[thread];
            worker.sums.resize(share.high - share.low);
            std::memset(worker.sums.data(), 0, worker.sums.size() * sizeof(Point));
            worker.squares.resize(share.longest + SPARE);
            pairs ? run_pairs(share, worker, feeders[thread]) : run_sites(share, worker, feeders[thread]);
            Point virial[3] = {};
            const Point *sum = worker.sums.data();
            for (const Point *point = list.points.data() + share.low, *end = point + worker.sums.size(); point < end; point++, sum++)
                virial[0] += (*point)[0] * *sum, virial[1] += (*point)[1] * *sum, virial[2] += (*point)[2] * *sum;
            std::copy(virial, virial + 3, worker.virial);
        });
        double *forces = results + 7, *energies = forces + 3 * list.count;
        on_threads(threads, [&](int thread) {
            // Extra wide, since a million large offsets would otherwise round away the small changes.
            long double energy = 0;
            for (long atom = list.count * thread / threads; atom < list.count * (thread + 1) / threads; atom++) {
                Point sum = {0, 0, 0, offsets ? offsets[atom] : 0};
                const int *first = &list.members[list.starts[atom]], *end = list.members.data() + list.starts[atom + 1];
                for (int other = 0; other < threads; other++) {
                    const Point *sums = workers[other].sums.data();
                    const unsigned low = list.shares[other].low, size = workers[other].sums.size();
                    for (const int *member = first; member < end; member++)
                        if (*member - low < size) sum += sums[*member - low];
                }
                for (int axis = 0; axis < 3; axis++) forces[3 * atom + axis] = -sum[axis];
                energy += energies[atom] = sum[3];
            }
            workers[thread].energy = energy;
        });
        Point virial[3] = {};
        results[0] = 0;
        for (const Worker &worker : workers) {
            results[0] += worker.energy;
            for (int axis = 0; axis < 3; axis++) virial[axis] += worker.virial[axis];
        }
        const int rows[] = {0, 1, 2, 1, 0, 0}, columns[] = {0, 1, 2, 2, 2, 1};
        double all = results[0];
        for (int k = 0; k < 6; k++) all += results[1 + k] = (virial[rows[k]][columns[k]] + virial[columns[k]][rows[k]]) / 2;
        // A gradient that is not finite reaches the virial.
        return outcome(all);
    }
};

extern "C" {

ForceLoop *create(double cutoff, double skin, int pairs, int most_neighbors) {
    ForceLoop *loop = new ForceLoop;
    NeighborList &list = loop->list;
    list.cutoff = cutoff, list.skin = skin, list.half = loop->pairs = pairs, list.most_neighbors = most_neighbors;
    return loop;
}

void set_atoms(ForceLoop *loop, long count, const double *numbers, const double *charges, const double *offsets, double *auxiliary) {
    if (count != loop->list.count) loop->list.threads = 0;
    loop->list.count = count;
    loop->numbers = numbers, loop->charges = charges, loop->offsets = offsets, loop->kernels.auxiliary = auxiliary;
}

// `basis` has the periodic vectors, and any others that complete them.
void set_cell(ForceLoop *loop, const double *basis, const bool *periodic) {
    NeighborList &list = loop->list;
    if (list.threads && !std::equal(periodic, periodic + 3, list.periodic)) list.threads = 0;
    std::copy(basis, basis + 9, list.basis), std::copy(periodic, periodic + 3, list.periodic);
}

int step(ForceLoop *loop, const double *positions, int threads, double *results) {
    try {
        return loop->step(positions, threads, results);
    } catch (const std::bad_alloc &) {
        loop->list.threads = 0;
        return OUT_OF_MEMORY;
    }
}

// One atom's neighbors at the last step, found without the list. Gives their count, and fills in `room` at most.
int surroundings(const ForceLoop *loop, long atom, int room, double *vectors, long *atoms) {
    const NeighborList &list = loop->list;
    int found = 0;
    // A half list has only forward images. A backward neighbor is one that has a forward image of this atom.
    const int first = list.starts[atom], end = list.half ? list.starts[atom + 1] : first + 1;
    for (int member = first; member < end; member++)
        for (int k = 0, center = list.members[member]; k < (int)list.points.size() && found < room; k++) {
            const bool near = squared_distance(list.points[k], list.points[center]) < list.cutoff * list.cutoff;
            if (!near || k == center || (member != first && !list.is_original(k))) continue;
            for (int axis = 0; axis < 3; axis++) vectors[3 * found + axis] = list.points[k][axis] - list.points[center][axis];
            atoms[found++] = list.images[k].atom;
        }
    return found;
}

long builds(const ForceLoop *loop) { return loop->list.builds; }
}
