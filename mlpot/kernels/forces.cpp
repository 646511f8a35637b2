// A term's kernels over our own neighbor list, with their gradients summed into forces and virial.
// It follows sums.h, stages.h and neighbor_list.h in one translation unit.

// For the functions of sums.h: one thread's atoms. Its points are images.
struct ImageRows {
    const Point *points;
    const Image *images;
    const double *numbers, *charges;
    const Share &share;
    double limit;

    long size() const { return share.centers.size(); }
    int longest() const { return share.longest; }
    int center(long row) const { return share.centers[row]; }
    int atom(int image) const { return images[image].atom; }
    static constexpr double weight(int) { return 1; }
    static constexpr Virial *virials = nullptr;

    __attribute__((always_inline)) int inside(long row, Worker &worker, int *near, R *squares) const {
        const long start = row ? share.ends[row - 1] : 0;
        return worker.inside(points, center(row), &share.neighbors[start], share.ends[row] - start, limit, near, squares);
    }
};

struct ForceLoop : Loop {
    NeighborList list;
    // For each atom; null where the kernels do not read them.
    const double *numbers = nullptr, *charges = nullptr, *offsets = nullptr;
    std::vector<Worker> workers;
    Stages stages;

    ImageRows rows(int thread) const {
        return {list.points.data(), list.images.data(), numbers, charges, list.shares[thread], list.cutoff * list.cutoff};
    }

    // `results` takes the energy, six strain gradients, (atoms, 3) forces and (atoms,) energies.
    Status step(const double *positions, int threads, double *results) {
        if (Status status = list.update(positions, threads)) return status;
        if (pairs && !kernels.has(0)) return NEEDS_KERNELS;
        workers.resize(threads), feeders.resize(threads);
        if (kernels.stages > 1) stages.start(list.count, threads);
        on_threads(threads, [&](int thread) {
            const ImageRows own = rows(thread);
            workers[thread].start(own.share.low, own.share.high, own.longest());
            if (pairs) run_pairs(kernels, own, workers[thread], feeders[thread]);
            else if (kernels.stages == 1) run_sites(kernels, own, workers[thread], feeders[thread]);
            else stages.pick(kernels, own, 0, thread, workers[thread], feeders[thread]);
        });
        if (kernels.stages > 1 && outcome(0) == DONE) stages.run(kernels, rows(0), workers, feeders);
        on_threads(threads, [&](int thread) {
            const Share &share = list.shares[thread];
            Worker &worker = workers[thread];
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
