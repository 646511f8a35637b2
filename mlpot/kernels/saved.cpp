// A sum of terms over another program's particles and neighbor list, with no Python.
// It follows stages.h in one translation unit, within a namespace for each precision.

// The particles in an order of our own, with those that contribute first.
struct Ordered {
    const Particles *given;
    int owned;
    std::vector<Point> points;
    std::vector<double> numbers;
    // From our order to the caller's and back. Both are empty if the orders are one, as they are in LAMMPS.
    std::vector<int> theirs, ours;

    int particle(int point) const { return theirs.empty() ? point : theirs[point]; }

    void read(const Particles &particles, bool with_numbers) {
        const int count = particles.count, *contributing = particles.contributing;
        given = &particles, owned = count - std::count(contributing, contributing + count, 0);
        theirs.clear(), ours.clear();
        if (std::count(contributing, contributing + owned, 0)) {
            for (int point = 0; point < count; point++) theirs.push_back(point);
            std::stable_partition(theirs.begin(), theirs.end(), [&](int particle) { return contributing[particle]; });
            ours.resize(count);
            for (int point = 0; point < count; point++) ours[theirs[point]] = point;
        }
        points.resize(count), numbers.resize(with_numbers ? count : 0);
        for (int point = 0; point < count; point++) {
            const double *x = particles.positions + 3L * particle(point);
            points[point] = Point{x[0], x[1], x[2], 0};
        }
        for (size_t point = 0; point < numbers.size(); point++) numbers[point] = particles.numbers[particle(point)];
    }
};

// Thrown where a row of the caller's list is longer than there is room for, or cannot be had.
struct LongRow { int count; };
struct NoRow { int point; };

// For the functions of sums.h: the points from `first` on, or else those `chosen`.
struct ParticleRows {
    const Ordered &all;
    const Point *points;
    const double *numbers, *charges;
    Virial *virials;
    double limit;
    bool half;
    int owned, room, *listed, first, count;
    const int *chosen;

    long size() const { return count; }
    int longest() const { return room; }
    int center(long row) const { return chosen ? chosen[row] : first + row; }
    static int atom(int point) { return point; }
    // Whoever owns a ghost has the other half of the pair.
    double weight(int other) const { return other < owned ? 1 : 0.5; }

    __attribute__((always_inline)) int inside(long row, Worker &worker, int *near, R *squares) const {
        const int point = center(row), *list;
        int length;
        if (!all.given->neighbors(all.given->context, all.particle(point), &length, &list)) throw NoRow{point};
        if (length > room) throw LongRow{length};
        if (!all.ours.empty()) {
            for (int k = 0; k < length; k++) listed[k] = all.ours[list[k]];
            list = listed;
        }
        length = copy_above(half ? point : -1, list, length, listed);
        std::fill_n(listed + length, SPARE, point);
        return worker.inside(points, point, listed, length, limit, near, squares);
    }
};

struct SavedTerm : Loop, Term {
    // At `index` in the data stands a count of offsets, and then those: of the kernel's numbers and its tables.
    struct Entry { Kernel run; long work, index; int slots; };

    SavedTerm(double cutoff, bool is_pair, bool needs_numbers, std::vector<int> sizes, const char *data, const std::vector<Entry> &entries)
        : cutoff(cutoff), needs_numbers(needs_numbers), tables(entries.size()) {
        pairs = is_pair, feeders.resize(1), workers.resize(1);
        kernels.stages = sizes[0], kernels.pair_width = sizes[1], kernels.site_width = sizes[2];
        for (size_t k = 0; k < entries.size(); k++) {
            const int64_t *index = (const int64_t *)(data + entries[k].index);
            for (long table = 1; table <= index[0]; table++) tables[k].push_back((void *)(data + index[table]));
            kernels.by_count.push_back({entries[k].run, (const double *)tables[k][0], tables[k].data() + 1, entries[k].work, entries[k].slots});
        }
    }

    Failure add_to(const Particles &particles) override try {
        all.read(particles, needs_numbers);
        if (run(0, all.owned) != DONE) return failure();
        const Point *sums = workers[0].by_point(), origin = particles.count ? all.points[0] : Point{};
        Virial virial = {};
        double energy = 0;
        for (int point = 0; point < particles.count; point++) {
            const long particle = all.particle(point);
            for (int k = 0; particles.forces && k < 3; k++) particles.forces[3 * particle + k] -= sums[point][k];
            for (int k = 0; particles.virials && k < 6; k++) particles.virials[6 * particle + k] += virials[point].entries[k];
            if (particles.virial) virial.add(all.points[point] - origin, sums[point]);
            if (point >= all.owned) continue;
            energy += sums[point][3];
            if (particles.energies) particles.energies[particle] += sums[point][3];
        }
        if (particles.energy) *particles.energy += energy;
        for (int k = 0; particles.virial && k < 6; k++) particles.virial[k] += virial.entries[k];
        return {};
    } catch (NoRow row) {
        return {all.particle(row.point), "has no list of neighbors"};
    }

  private:
    double cutoff;
    bool needs_numbers;
    std::vector<std::vector<void *>> tables;
    Ordered all;
    std::vector<Worker> workers;
    std::vector<Virial> virials;
    std::vector<int> listed;
    Stages stages;
    int room = 0;

    // For the energy of the points from `first` up to `end`.
    Status run(int first, int end) try {
        const int count = all.points.size();
        Worker &worker = workers[0];
        worker.start(0, count, room), listed.resize(room + SPARE), virials.assign(all.given->virials ? count : 0, Virial{});
        ParticleRows rows = {
            all, all.points.data(), needs_numbers ? all.numbers.data() : nullptr, nullptr, all.given->virials ? virials.data() : nullptr,
            cutoff * cutoff, pairs, all.owned, room, listed.data(), first, end - first, nullptr};
        if (pairs) run_pairs(kernels, rows, worker, feeders[0]);
        else if (kernels.stages == 1) run_sites(kernels, rows, worker, feeders[0]);
        else {
            stages.start(count, 1);
            stages.pick(kernels, rows, 0, 0, worker, feeders[0]);
            for (int depth = 1; depth < kernels.stages; depth++) {
                const std::vector<int> next = stages.frontier();
                rows.chosen = next.data(), rows.count = next.size();
                stages.pick(kernels, rows, depth, 0, worker, feeders[0]);
            }
            if (outcome(0) == DONE) stages.run(kernels, rows, workers, feeders);
        }
        Point total = {};
        for (const Point &sum : worker.sums) total += sum;
        return outcome(total[0] + total[1] + total[2] + total[3]);
    } catch (LongRow row) {
        room = row.count + row.count / 2;
        return run(first, end);
    }

    // Kernels do not tell which of their lanes failed, so halve the atoms until one is left.
    Failure failure() {
        int first = 0;
        for (int end = all.owned; end - first > 1;) {
            const int middle = first + (end - first) / 2;
            (run(first, middle) == DONE ? first : end) = middle;
        }
        const Status status = run(first, first + 1);
        const std::vector<int> &missing = feeders[0].missing;
        for (size_t count = 0; status == NEEDS_KERNELS && count < missing.size(); count++)
            if (missing[count] >= 0) {
                const int limit = kernels.by_count.size() / kernels.passes() - 1;
                return {all.particle(missing[count]), "has " + std::to_string(count) + " neighbors, and the limit is " + std::to_string(limit)
                    + ". Unless the structure has collapsed, export the model with a larger --max-neighbors"};
            }
        if (status == BAD_STRUCTURE) return {all.particle(first), kernels.stages > 1 ? "is at or near a point with two atoms" : "is at the same point as another"};
        return {all.particle(first), "gets an energy or a force that is not finite"};
    }
};
