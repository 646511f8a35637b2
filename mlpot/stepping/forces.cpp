// Feeding neighbors to a term's kernels, and summing their gradients into forces and virial.
// It knows no potential. It follows lanes.h and neighbor_list.h in one translation unit.

// The squared distance of two atoms at one point.
static const R COINCIDENT = 1e-12;

struct Loaded { Kernel run = nullptr; const double *numbers; void *const *tables; long work; };

// Atoms with one count of neighbors, waiting until there is one for each lane.
struct Waiting {
    int filled = 0, centers[LANES];
    std::vector<int> neighbors;  // (lanes, count)
    std::vector<V> vectors, numbers;
    V number;
};

struct Worker {
    // Minus the force in x, y and z, and the energy, of each image that its share touches.
    std::vector<Point> sums;
    std::vector<V> work, values;
    std::vector<int> near;
    std::vector<Waiting> waiting;
    // For each count of neighbors that has no kernel, an atom that needs one; else -1.
    std::vector<int> missing;
    Point virial[3];
    double energy;
    bool fault, coincide;
};

struct Stepper {
    NeighborList list;
    // By the count of neighbors. A pair kernel is the one for a count of zero.
    std::vector<Loaded> kernels;
    // For each atom; null where the kernels do not read them.
    const double *numbers = nullptr, *charges = nullptr, *offsets = nullptr;
    std::vector<Worker> workers;

    // The neighbors of one center that are inside the cutoff, and their squared distances.
    int inside(const Share &share, long k, int *near, R *squares) const {
        const Point *points = list.points.data(), here = points[share.centers[k]];
        const int *neighbors = share.neighbors.data();
        const double limit = list.cutoff * list.cutoff;
        long found = 0;
        for (long slot = k ? share.ends[k - 1] : 0, end = share.ends[k]; slot < end; slot++) {
            int other = neighbors[slot];
            double square = squared_distance(points[other], here);
            near[found] = other, squares[found] = square;
            found += square < limit;
        }
        return found;
    }

    // Lanes are pairs. The kernel maps r², two numbers and two charges to the energy and its slope by r².
    void run_pairs(const Share &share, Worker &worker) const {
        const int enough = 256, room = (enough + share.longest) / LANES + 2;
        const Loaded &kernel = kernels[0];
        worker.values.resize(7 * room), worker.near.resize(room * LANES), worker.work.resize(kernel.work);
        V *io[7];
        for (int field = 0; field < 7; field++) io[field] = &worker.values[field * room];
        R *squares = (R *)io[0], *energies = (R *)io[5], *slopes = (R *)io[6];
        const Point *points = list.points.data();
        Point *sums = worker.sums.data() - share.low;
        int *near = worker.near.data(), ends[enough];
        for (long first = 0, total = share.centers.size(); first < total;) {
            int used = 0, atoms = 0;
            while (used < enough && atoms < enough && first + atoms < total) {
                int found = inside(share, first + atoms, near + used, squares + used);
                for (int field = 1; field < 5; field += 2)
                    if (const double *facts = field == 1 ? numbers : charges)
                        for (int k = used; k < used + found; k++) {
                            ((R *)io[field])[k] = facts[list.images[share.centers[first + atoms]].atom];
                            ((R *)io[field + 1])[k] = facts[list.images[near[k]].atom];
                        }
                ends[atoms++] = used += found;
            }
            const int blocks = (used + LANES - 1) / LANES;
            // Spare lanes repeat a real pair, so that they are as harmless as it is.
            for (int field = 0; field < 5; field++)
                for (int k = used; k < blocks * LANES; k++) ((R *)io[field])[k] = ((R *)io[field])[0];
            I coincide = {};
            for (int block = 0; block < blocks; block++) coincide |= io[0][block] < COINCIDENT;
            worker.coincide |= any(coincide);
            worker.fault |= kernel.run(blocks, kernel.numbers, kernel.tables, worker.work.data(), io);
            for (int atom = 0, k = 0; atom < atoms; atom++) {
                const int center = share.centers[first + atom];
                // The fourth entry of a difference is then what the pair's energy is multiplied by.
                const Point here = points[center] - Point{0, 0, 0, 0.25};
                Point own = {};
                for (const int end = ends[atom]; k < end; k++) {
                    Point factor = (double)slopes[k] - Point{};
                    factor[3] = energies[k];
                    Point term = (points[near[k]] - here) * (factor + factor);
                    sums[near[k]] += term, own += term;
                }
                sums[center] += own * Point{-1, -1, -1, 1};
            }
            first += atoms;
        }
    }

    // Lanes are atoms. The kernel maps (count, 3) vectors and the numbers to the energy and its gradient.
    void run_sites(const Share &share, Worker &worker) const {
        worker.waiting.resize(std::max<size_t>(worker.waiting.size(), share.longest + 1));
        worker.near.resize(share.longest + 1), worker.values.resize(4 * share.longest + 2);
        worker.missing.assign(share.longest + 1, -1);
        const Point *points = list.points.data();
        for (long k = 0, total = share.centers.size(); k < total; k++) {
            R *squares = (R *)worker.values.data();
            const int count = inside(share, k, worker.near.data(), squares), center = share.centers[k];
            for (int slot = 0; slot < count; slot++) worker.coincide |= squares[slot] < COINCIDENT;
            if (count >= (int)kernels.size() || !kernels[count].run) {
                worker.missing[count] = list.images[center].atom;
                continue;
            }
            Waiting &group = worker.waiting[count];
            if (group.vectors.empty())
                group.vectors.resize(3 * count + 1), group.numbers.resize(count + 1), group.neighbors.resize(LANES * count + 1);
            const int lane = group.filled++, *near = worker.near.data();
            group.centers[lane] = center;
            R *vectors = (R *)group.vectors.data() + lane;
            int *kept = &group.neighbors[lane * count];
            for (int slot = 0; slot < count; slot++, vectors += 3 * LANES) {
                Point vector = points[kept[slot] = near[slot]] - points[center];
                vectors[0] = vector[0], vectors[LANES] = vector[1], vectors[2 * LANES] = vector[2];
            }
            if (numbers) {
                group.number[lane] = numbers[list.images[center].atom];
                for (int slot = 0; slot < count; slot++) group.numbers[slot][lane] = numbers[list.images[near[slot]].atom];
            }
            if (group.filled == LANES) run_group(count, share, worker);
        }
        for (int count = 0; count <= share.longest; count++)
            if (worker.waiting[count].filled) run_group(count, share, worker);
    }

    void run_group(int count, const Share &share, Worker &worker) const {
        Waiting &group = worker.waiting[count];
        const Loaded &kernel = kernels[count];
        // Spare lanes repeat a real atom, so that they are as harmless as it is.
        for (int lane = group.filled; lane < LANES; lane++) {
            for (V &entry : group.vectors) entry[lane] = entry[0];
            for (V &entry : group.numbers) entry[lane] = entry[0];
            group.number[lane] = group.number[0];
        }
        if ((long)worker.work.size() < kernel.work) worker.work.resize(kernel.work);
        V *energy = worker.values.data(), *io[] = {group.vectors.data(), &group.number, group.numbers.data(), energy, energy + 1};
        worker.fault |= kernel.run(1, kernel.numbers, kernel.tables, worker.work.data(), io);
        Point *sums = worker.sums.data() - share.low;
        for (int lane = 0; lane < group.filled; lane++) {
            const R *gradient = (const R *)(energy + 1) + lane;
            const int *near = &group.neighbors[lane * count];
            Point own = {0, 0, 0, (*energy)[lane]};
            for (int slot = 0; slot < count; slot++, gradient += 3 * LANES) {
                Point term = {gradient[0], gradient[LANES], gradient[2 * LANES], 0};
                sums[near[slot]] += term, own -= term;
            }
            sums[group.centers[lane]] += own;
        }
        group.filled = 0;
    }

    // `results` takes the energy, six strain gradients, (atoms, 3) forces and (atoms,) energies.
    Status step(const double *positions, int threads, double *results) {
        if (Status status = list.update(positions, threads)) return status;
        if (list.half && kernels.empty()) return NEEDS_KERNELS;
        workers.resize(threads);
        on_threads(threads, [&](int thread) {
            const Share &share = list.shares[thread];
            Worker &worker = workers[thread];
            worker.sums.assign(share.high - share.low, Point{});
            worker.fault = worker.coincide = false;
            list.half ? run_pairs(share, worker) : run_sites(share, worker);
            Point virial[3] = {};
            for (int k = share.low; k < share.high; k++)
                for (int axis = 0; axis < 3; axis++) virial[axis] += list.points[k][axis] * worker.sums[k - share.low];
            std::copy(virial, virial + 3, worker.virial);
        });
        double *forces = results + 7, *energies = forces + 3 * list.count;
        on_threads(threads, [&](int thread) {
            // Extra wide, since a million large offsets would otherwise round away the small changes.
            long double energy = 0;
            for (long atom = list.count * thread / threads; atom < list.count * (thread + 1) / threads; atom++) {
                Point sum = {0, 0, 0, offsets ? offsets[atom] : 0};
                for (int member = list.starts[atom]; member < list.starts[atom + 1]; member++)
                    for (int other = 0, k = list.members[member]; other < threads; other++)
                        if (k >= list.shares[other].low && k < list.shares[other].high)
                            sum += workers[other].sums[k - list.shares[other].low];
                for (int axis = 0; axis < 3; axis++) forces[3 * atom + axis] = -sum[axis];
                energy += energies[atom] = sum[3];
            }
            workers[thread].energy = energy;
        });
        Point virial[3] = {};
        bool fault = false;
        results[0] = 0;
        for (const Worker &worker : workers) {
            if (worker.coincide) return BAD_STRUCTURE;
            for (int atom : worker.missing)
                if (atom >= 0) return NEEDS_KERNELS;
            results[0] += worker.energy, fault |= worker.fault;
            for (int axis = 0; axis < 3; axis++) virial[axis] += worker.virial[axis];
        }
        const int rows[] = {0, 1, 2, 1, 0, 0}, columns[] = {0, 1, 2, 2, 2, 1};
        double all = results[0];
        for (int k = 0; k < 6; k++) all += results[1 + k] = (virial[rows[k]][columns[k]] + virial[columns[k]][rows[k]]) / 2;
        // A gradient that is not finite reaches the virial.
        return fault || !std::isfinite(all) ? NOT_FINITE : DONE;
    }
};

extern "C" {

Stepper *create(double cutoff, double skin, int pairs, int most_neighbors) {
    Stepper *stepper = new Stepper;
    NeighborList &list = stepper->list;
    list.cutoff = cutoff, list.skin = skin, list.half = pairs, list.most_neighbors = most_neighbors;
    return stepper;
}

void destroy(Stepper *stepper) { delete stepper; }

void set_atoms(Stepper *stepper, long count, const double *numbers, const double *charges, const double *offsets) {
    if (count != stepper->list.count) stepper->list.threads = 0;
    stepper->list.count = count;
    stepper->numbers = numbers, stepper->charges = charges, stepper->offsets = offsets;
}

// `basis` has the periodic vectors, and any others that complete them.
void set_cell(Stepper *stepper, const double *basis, const bool *periodic) {
    NeighborList &list = stepper->list;
    if (list.threads && !std::equal(periodic, periodic + 3, list.periodic)) list.threads = 0;
    std::copy(basis, basis + 9, list.basis), std::copy(periodic, periodic + 3, list.periodic);
}

void set_kernel(Stepper *stepper, int count, Kernel run, const double *numbers, void *const *tables, long work) {
    if ((int)stepper->kernels.size() <= count) stepper->kernels.resize(count + 1);
    stepper->kernels[count] = {run, numbers, tables, work};
}

void drop_kernels(Stepper *stepper) { stepper->kernels.clear(); }

// -1 where memory ran out.
int step(Stepper *stepper, const double *positions, int threads, double *results) {
    try {
        return stepper->step(positions, threads, results);
    } catch (const std::bad_alloc &) {
        stepper->list.threads = 0;
        return -1;
    }
}

// An atom that the last step had no kernel for, and that still has none; or -1.
int atom_without_kernel(const Stepper *stepper) {
    if (stepper->list.half) return stepper->kernels.empty() ? 0 : -1;
    for (const Worker &worker : stepper->workers)
        for (size_t count = 0; count < worker.missing.size(); count++)
            if (worker.missing[count] >= 0 && (count >= stepper->kernels.size() || !stepper->kernels[count].run))
                return worker.missing[count];
    return -1;
}

// One atom's neighbors at the last step, found without the list. Gives their count, and fills in `room` at most.
int surroundings(const Stepper *stepper, long atom, int room, double *vectors, long *atoms) {
    const NeighborList &list = stepper->list;
    int center = list.members[list.starts[atom]], found = 0;
    for (size_t k = 0; k < list.points.size() && found < room; k++) {
        Point d = list.points[k] - list.points[center];
        if ((int)k == center || !(squared_distance(list.points[k], list.points[center]) < list.cutoff * list.cutoff)) continue;
        for (int axis = 0; axis < 3; axis++) vectors[3 * found + axis] = d[axis];
        atoms[found++] = list.images[k].atom;
    }
    return found;
}

long builds(const Stepper *stepper) { return stepper->list.builds; }
}
