// Putting pairs or sites into the lanes of a term's kernels, wherever their neighbors come from.
// It knows no potential. It follows lanes.h and points.h in one translation unit.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

enum Status { OUT_OF_MEMORY = -1, DONE, NEEDS_KERNELS, NOT_FINITE, BAD_STRUCTURE, UNKNOWN_ELEMENT };

// The squared distance of two atoms at one point.
static const R COINCIDENT = 1e-12;

template <class Work> static void on_threads(int threads, Work work) {
    if (threads == 1) return work(0);
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (int thread = 0; thread < threads; thread++) work(thread);
}

struct Loaded { Kernel run = nullptr; const double *numbers; void *const *tables; long work; };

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

// Atoms with one count of neighbors, one for each lane.
struct Group {
    int count = 0, filled = 0, centers[LANES];
    std::vector<int> neighbors;  // (lanes, count)

    void add(int center, const int *near) {
        neighbors.resize(LANES * count + 1);
        std::copy_n(near, count, &neighbors[filled * count]);
        centers[filled++] = center;
    }
    const int *near(int lane) const { return &neighbors[lane * count]; }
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
    void start_sites(int longest) {
        for (int count = waiting.size(); count <= longest; count++) waiting.emplace_back().count = count;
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

    // One atom, whose neighbors are in `near`. `sites` gives their vectors and numbers, and takes the results, now
    // or at a later call.
    template <class Sites> __attribute__((always_inline)) void add_site(const Kernels &kernels, const Sites &sites, int center, int count) {
        if (!admits(kernels, sites.atom(center), count)) return;
        Group &group = waiting[count];
        group.add(center, near.data());
        if (group.filled == LANES) run_group(kernels, sites, group);
    }

    template <class Sites> void finish_sites(const Kernels &kernels, const Sites &sites) {
        for (Group &group : waiting)
            if (group.filled) run_group(kernels, sites, group);
    }

    // What every site kernel reads, and what one that gives a gradient writes.
    struct Arrays { V *vectors, *number, *numbers, *energy, *gradient, *auxiliary; };

    template <class Sites> Arrays fill(const Sites sites, const Group &group) {
        const int count = group.count;
        V *vectors = values.data(), *number = vectors + 3 * count, *numbers = number + 1, *energy = numbers + count;
        for (int first = 0; first < LANES; first += 4) {
            int centers[4];
            const int *rows[4];
            // Spare lanes repeat a real atom, so that they are as harmless as it is.
            for (int k = 0; k < 4; k++) {
                const int lane = first + k < group.filled ? first + k : 0;
                centers[k] = group.centers[lane], rows[k] = group.near(lane);
            }
            const auto a = sites.from(centers[0]), b = sites.from(centers[1]), c = sites.from(centers[2]), d = sites.from(centers[3]);
            for (int slot = 0; slot < count; slot++)
                to_rows(a(rows[0][slot]), b(rows[1][slot]), c(rows[2][slot]), d(rows[3][slot]), (R *)(vectors + 3 * slot) + first);
            for (int k = 0; k < 4 && sites.numbers; k++) {
                (*number)[first + k] = sites.number(centers[k]);
                for (int slot = 0; slot < count; slot++) numbers[slot][first + k] = sites.neighbor_number(rows[k][slot]);
            }
        }
        return {vectors, number, numbers, energy, energy + 1, energy + 1 + 3 * count};
    }

    void run(const Loaded &kernel, V *const *io) {
        if ((long)work.size() < kernel.work) work.resize(kernel.work);
        fault |= kernel.run(1, kernel.numbers, kernel.tables, work.data(), io);
    }

    template <class Sites> void deliver(const Sites sites, const Group &group, Arrays arrays, double *auxiliary) {
        const int count = group.count;
        for (int first = 0; first < group.filled; first += 4) {
            Point *rows = terms.data();
            for (int slot = 0; slot < count; slot++) from_rows((const R *)(arrays.gradient + 3 * slot) + first, rows + slot, count);
            for (int lane = first; lane < std::min(first + 4, group.filled); lane++, rows += count) {
                sites.take(group.centers[lane], group.near(lane), count, (*arrays.energy)[lane], [=](int slot) { return rows[slot]; });
                if (auxiliary) auxiliary[sites.atom(group.centers[lane])] = (*arrays.auxiliary)[lane];
            }
        }
    }

  private:
    std::vector<V> work, values;
    std::vector<Point> terms;
    std::vector<Group> waiting;
    V *fields[FIELDS];

    template <class Sites> void run_group(const Kernels &kernels, const Sites &sites, Group &group) {
        const Arrays arrays = fill(sites, group);
        V *io[] = {arrays.vectors, arrays.number, arrays.numbers, arrays.energy, arrays.gradient, arrays.auxiliary};
        run(kernels.by_count[group.count], io);
        deliver(sites, group, arrays, kernels.auxiliary);
        group.filled = 0;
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
