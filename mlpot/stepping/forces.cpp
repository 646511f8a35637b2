// Feeding neighbors to a term's kernels, and summing their gradients into forces and virial.
// It knows no potential. It follows lanes.h, points.h and neighbor_list.h in one translation unit.

// The squared distance of two atoms at one point.
static const R COINCIDENT = 1e-12;

// Reads four indices ahead, so that the CPU knows early where `work` will write.
template <class Work> INLINE void in_fours(const int *indices, int k, int end, Work work) {
    for (; k + 4 <= end; k += 4) {
        const int a = indices[k], b = indices[k + 1], c = indices[k + 2], d = indices[k + 3];
        work(k, a), work(k + 1, b), work(k + 2, c), work(k + 3, d);
    }
    for (; k < end; k++) work(k, indices[k]);
}

struct Loaded { Kernel run = nullptr; const double *numbers; void *const *tables; long work; };

// Atoms with one count of neighbors, waiting until there is one for each lane.
struct Waiting {
    int filled = 0, centers[LANES];
    std::vector<int> neighbors;  // (lanes, count)
    std::vector<V> vectors, numbers;
    V number;
};

// Aligned, so that no two threads write to one line of the cache.
struct alignas(64) Worker {
    // Minus the force in x, y and z, and the energy, of each image that its share touches.
    std::vector<Point> sums;
    std::vector<V> work, values;
    std::vector<int> near;
    std::vector<double> squares;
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
    // Takes the second number that a site's kernel gives; null where it gives none.
    double *companions = nullptr;
    std::vector<Worker> workers;

    // The neighbors of one center that are inside the cutoff, and their squared distances.
    __attribute__((always_inline)) int inside(const Share &share, long k, Worker &worker, int *near, R *squares) const {
        const long start = k ? share.ends[k - 1] : 0, count = share.ends[k] - start;
        const int *listed = &share.neighbors[start];
        measure(list.points.data(), listed, count, list.points[share.centers[k]], worker.squares.data());
        return keep_below(list.cutoff * list.cutoff, listed, worker.squares.data(), count, near, squares);
    }

    // Lanes are pairs. The kernel maps r², two numbers and two charges to the energy and its slope by r².
    void run_pairs(const Share &share, Worker &worker) const {
        const int enough = 256, room = (enough + share.longest + SPARE) / LANES + 2;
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
                int found = inside(share, first + atoms, worker, near + used, squares + used);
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
                in_fours(near, k, ends[atom], [&](int pair, int other) {
                    const double slope = slopes[pair];
                    Point term = (points[other] - here) * Point{slope, slope, slope, energies[pair]};
                    sums[other] += term + term, own += term;
                });
                k = ends[atom];
                sums[center] += own * Point{-2, -2, -2, 2};
            }
            first += atoms;
        }
    }

    // Lanes are atoms. The kernel maps (count, 3) vectors and the numbers to the energy and its gradient.
    void run_sites(const Share &share, Worker &worker) const {
        worker.waiting.resize(std::max<size_t>(worker.waiting.size(), share.longest + 1));
        worker.near.resize(share.longest + SPARE), worker.values.resize(4 * share.longest + 2);
        worker.missing.assign(share.longest + 1, -1);
        const Point *points = list.points.data();
        for (long k = 0, total = share.centers.size(); k < total; k++) {
            R *squares = (R *)worker.values.data();
            const int count = inside(share, k, worker, worker.near.data(), squares), center = share.centers[k];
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
        V *energy = worker.values.data(), *companion = energy + 1 + 3 * count;
        V *io[] = {group.vectors.data(), &group.number, group.numbers.data(), energy, energy + 1, companion};
        worker.fault |= kernel.run(1, kernel.numbers, kernel.tables, worker.work.data(), io);
        Point *sums = worker.sums.data() - share.low;
        for (int lane = 0; lane < group.filled; lane++) {
            const R *gradient = (const R *)(energy + 1) + lane;
            const int *near = &group.neighbors[lane * count];
            Point own = {0, 0, 0, (*energy)[lane]};
            in_fours(near, 0, count, [&](int slot, int other) {
                const R *entry = gradient + 3 * LANES * slot;
                Point term = {entry[0], entry[LANES], entry[2 * LANES], 0};
                sums[other] += term, own -= term;
            });
            sums[group.centers[lane]] += own;
            if (companions) companions[list.images[group.centers[lane]].atom] = (*companion)[lane];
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
            worker.sums.resize(share.high - share.low);
            std::memset(worker.sums.data(), 0, worker.sums.size() * sizeof(Point));
            worker.squares.resize(share.longest + SPARE);
            worker.fault = worker.coincide = false;
            list.half ? run_pairs(share, worker) : run_sites(share, worker);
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

void set_companions(Stepper *stepper, double *companions) { stepper->companions = companions; }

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

long builds(const Stepper *stepper) { return stepper->list.builds; }
}
