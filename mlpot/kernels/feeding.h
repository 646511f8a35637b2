// Putting pairs or sites into the lanes of a term's kernels, wherever their neighbors come from.
// It knows no potential. It follows lanes.h and points.h in one translation unit.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

enum Status { OUT_OF_MEMORY = -1, DONE, NEEDS_KERNELS, NOT_FINITE, BAD_STRUCTURE };

// The squared distance of two atoms at one point.
static const R COINCIDENT = 1e-12;

template <class Work> static void on_threads(int threads, Work work) {
    if (threads == 1) return work(0);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (int thread = 0; thread < threads; thread++) work(thread);
}

// Where padding stands. It is beyond any cutoff.
static const Point FAR = {1000, 0, 0, 0};

// `slots` are the neighbors of a kernel that takes padding for those which an atom lacks. It is zero for any other.
struct Loaded { Kernel run = nullptr; const double *numbers; void *const *tables; long work; int slots; };

struct Kernels {
    // By the count of neighbors, and within that by pass. A pair kernel is the one for a count of zero.
    std::vector<Loaded> by_count;
    // A term that passes messages has several stages, and hands on so many numbers for each pair and each site.
    int stages = 1, pair_width = 0, site_width = 0;
    // Takes the second number that a site's kernel gives; null where it gives none.
    double *auxiliary = nullptr;

    // Forward through all stages but the last, then backward through all.
    int passes() const { return 2 * stages - 1; }
    bool has(size_t count) const { return count * passes() < by_count.size() && by_count[count * passes()].run; }
};

// What a pair kernel reads, then what it writes: the energy, and its derivative by r².
enum Field { SQUARES, NUMBERS, OTHER_NUMBERS, CHARGES, OTHER_CHARGES, ENERGIES, DERIVATIVES, FIELDS };

// Atoms that one kernel serves, one for each lane.
struct Group {
    int slots = 0, filled = 0, centers[LANES], counts[LANES];
    const Loaded *passes;
    std::vector<int> neighbors;  // (lanes, slots)

    void add(int center, const int *near, int count) {
        neighbors.resize(LANES * slots + 1);
        std::copy_n(near, count, &neighbors[filled * slots]);
        centers[filled] = center, counts[filled++] = count;
    }
    const int *near(int lane) const { return &neighbors[lane * slots]; }
};

// One for each thread. Aligned, so that no two threads write to one line of the cache.
struct alignas(64) Feeder {
    // Pairs are run once there are this many.
    enum { ENOUGH = 256 };

    // The caller's own names for the neighbors or pairs that it has picked.
    std::vector<int> near;
    // For each count of neighbors that has no kernel, an atom that needs one; else -1.
    std::vector<int> missing;
    bool fault, coincide;

    R *field(int which) { return (R *)fields[which]; }

    // Lanes are pairs. `longest` is the most that one atom has.
    void start_pairs(const Kernels &kernels, int longest) {
        const int room = (ENOUGH + longest + SPARE) / LANES + 2;
        values.resize(FIELDS * room), near.resize(room * LANES), work.resize(kernels.by_count[0].work);
        for (int which = 0; which < FIELDS; which++) fields[which] = &values[which * room];
        fault = coincide = false;
    }

    void run_pairs(const Kernels &kernels, int used) {
        const Loaded &kernel = kernels.by_count[0];
        const int blocks = (used + LANES - 1) / LANES;
        // Spare lanes repeat a real pair, so that they are as harmless as it is.
        for (int which = 0; which < ENERGIES; which++) std::fill(field(which) + used, field(which) + blocks * LANES, *field(which));
        I flags = {};
        for (int block = 0; block < blocks; block++) flags |= fields[SQUARES][block] < COINCIDENT;
        coincide |= any(flags);
        fault |= kernel.run(blocks, kernel.numbers, kernel.tables, work.data(), fields);
    }

    // Lanes are atoms. The kernel maps (count, 3) vectors and the numbers to the energy and its gradient.
    void start_sites(const Kernels &kernels, int longest) {
        for (const Loaded &kernel : kernels.by_count) longest = std::max(longest, kernel.slots);
        for (int slots = waiting.size(); slots <= longest; slots++) waiting.emplace_back().slots = slots;
        near.resize(longest + SPARE), values.resize(8 * longest + 12), terms.resize(4 * longest), missing.assign(longest + 1, -1);
        for (Group &group : waiting) group.filled = 0;
        fields[SQUARES] = &values[7 * longest + 3];
        fault = coincide = false;
    }

    // Whether there is a kernel for an atom whose `count` squared distances are in field(SQUARES).
    __attribute__((always_inline)) bool admits(const Kernels &kernels, int atom, int count) {
        const R *squares = field(SQUARES);
        I flags = {};
        int slot = 0;
        for (; slot + LANES <= count; slot += LANES) flags |= *(const V *)(squares + slot) < COINCIDENT;
        for (; slot < count; slot++) coincide |= squares[slot] < COINCIDENT;
        coincide |= any(flags);
        if (!kernels.has(count)) missing[count] = atom;
        return kernels.has(count);
    }

    // One atom, whose neighbors are in `near`. Its group is given to `use`, now or at a later call.
    template <class Use> __attribute__((always_inline)) void add_to_group(const Kernels &kernels, int atom, int center, int count, Use use) {
        if (!admits(kernels, atom, count)) return;
        const Loaded *passes = &kernels.by_count[count * kernels.passes()];
        Group &group = waiting[std::max(count, passes->slots)];
        group.passes = passes, group.add(center, near.data(), count);
        if (group.filled == LANES) use(group), group.filled = 0;
    }

    // Padding lets atoms fill the empty lanes of those with more neighbors.
    template <class Use> void finish_groups(Use use) {
        Group *left = nullptr;
        for (Group &group : waiting) {
            if (!group.filled) continue;
            for (; left && left->filled; left->filled--) {
                const int lane = left->filled - 1;
                group.add(left->centers[lane], left->near(lane), left->counts[lane]);
                if (group.filled == LANES) use(group), group.filled = 0;
            }
            if (group.passes->slots) left = &group;
            else use(group), group.filled = 0;
        }
        if (left && left->filled) use(*left), left->filled = 0;
    }

    // `sites` gives the neighbors' vectors and numbers, and takes the results.
    template <class Sites> __attribute__((always_inline)) void add_site(const Kernels &kernels, const Sites &sites, int center, int count) {
        add_to_group(kernels, sites.atom(center), center, count, [&](const Group &group) { run_group(kernels, sites, group); });
    }

    template <class Sites> void finish_sites(const Kernels &kernels, const Sites &sites) {
        finish_groups([&](const Group &group) { run_group(kernels, sites, group); });
    }

    // What every site kernel reads, and what one that gives a gradient writes.
    struct Arrays { V *vectors, *number, *numbers, *energy, *gradient, *auxiliary; };

    template <class Sites> Arrays fill(const Sites sites, const Group &group) {
        const int slots = group.slots;
        V *vectors = values.data(), *number = vectors + 3 * slots, *numbers = number + 1, *energy = numbers + slots;
        for (int first = 0; first < LANES; first += 4) {
            int centers[4], counts[4], slot = 0;
            const int *rows[4];
            // Spare lanes repeat a real atom, so that they are as harmless as it is.
            for (int k = 0; k < 4; k++) {
                const int lane = first + k < group.filled ? first + k : 0;
                centers[k] = group.centers[lane], counts[k] = group.counts[lane], rows[k] = group.near(lane);
            }
            const auto a = sites.from(centers[0]), b = sites.from(centers[1]), c = sites.from(centers[2]), d = sites.from(centers[3]);
            for (const int fewest = *std::min_element(counts, counts + 4); slot < fewest; slot++)
                to_rows(a(rows[0][slot]), b(rows[1][slot]), c(rows[2][slot]), d(rows[3][slot]), (R *)(vectors + 3 * slot) + first);
            auto padded = [&](const auto &vector, int k) { return slot < counts[k] ? vector(rows[k][slot]) : FAR; };
            for (; slot < slots; slot++) to_rows(padded(a, 0), padded(b, 1), padded(c, 2), padded(d, 3), (R *)(vectors + 3 * slot) + first);
            for (int k = 0; k < 4 && sites.numbers; k++) {
                const R own = (*number)[first + k] = sites.number(centers[k]);
                for (slot = 0; slot < slots; slot++) numbers[slot][first + k] = slot < counts[k] ? sites.neighbor_number(rows[k][slot]) : own;
            }
        }
        return {vectors, number, numbers, energy, energy + 1, energy + 1 + 3 * slots};
    }

    void run(const Loaded &kernel, V *const *io) {
        if ((long)work.size() < kernel.work) work.resize(kernel.work);
        fault |= kernel.run(1, kernel.numbers, kernel.tables, work.data(), io);
    }

    template <class Sites> void deliver(const Sites sites, const Group &group, Arrays arrays, double *auxiliary) {
        const int slots = group.slots;
        for (int first = 0; first < group.filled; first += 4) {
            Point *rows = terms.data();
            for (int slot = 0; slot < slots; slot++) from_rows((const R *)(arrays.gradient + 3 * slot) + first, rows + slot, slots);
            for (int lane = first; lane < std::min(first + 4, group.filled); lane++, rows += slots) {
                sites.take(group.centers[lane], group.near(lane), group.counts[lane], (*arrays.energy)[lane], [=](int slot) { return rows[slot]; });
                if (auxiliary) auxiliary[sites.atom(group.centers[lane])] = (*arrays.auxiliary)[lane];
            }
        }
    }

  private:
    std::vector<V> work, values;
    std::vector<Point> terms;
    std::vector<Group> waiting;
    V *fields[FIELDS];

    template <class Sites> void run_group(const Kernels &kernels, const Sites &sites, const Group &group) {
        const Arrays arrays = fill(sites, group);
        V *io[] = {arrays.vectors, arrays.number, arrays.numbers, arrays.energy, arrays.gradient, arrays.auxiliary};
        run(*group.passes, io);
        deliver(sites, group, arrays, kernels.auxiliary);
    }
};

// One term at work. Each source of neighbors derives its own.
struct Loop {
    bool pairs;
    Kernels kernels;
    std::vector<Feeder> feeders;

    virtual ~Loop() {}

    // After all feeders have run. `sum` must be reached by any result that is not finite.
    Status outcome(double sum) const {
        bool fault = !std::isfinite(sum);
        for (const Feeder &feeder : feeders) {
            if (feeder.coincide) return BAD_STRUCTURE;
            for (int atom : feeder.missing)
                if (atom >= 0) return NEEDS_KERNELS;
            fault |= feeder.fault;
        }
        return fault ? NOT_FINITE : DONE;
    }
};
