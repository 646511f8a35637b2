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
    // By the count of neighbors. A pair kernel is the one for a count of zero.
    std::vector<Loaded> by_count;
    // Takes the second number that a site's kernel gives; null where it gives none.
    double *auxiliary = nullptr;

    bool has(size_t count) const { return count < by_count.size() && by_count[count].run; }
};

// What a pair kernel reads, then what it writes: the energy, and its derivative by r².
enum Field { SQUARES, NUMBERS, OTHER_NUMBERS, CHARGES, OTHER_CHARGES, ENERGIES, DERIVATIVES, FIELDS };

// Atoms with one count of neighbors, waiting until there is one for each lane.
struct Waiting {
    int filled = 0, centers[LANES];
    std::vector<int> neighbors;  // (lanes, count)
    std::vector<V> vectors, numbers;
    V number;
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
        waiting.resize(std::max<size_t>(waiting.size(), longest + 1));
        near.resize(longest + SPARE), values.resize(4 * longest + 2), missing.assign(longest + 1, -1);
        fields[SQUARES] = values.data();
        fault = coincide = false;
    }

    // One atom, whose `count` neighbors are in `near` and their squared distances in field(SQUARES).
    // `sites` gives their vectors and numbers, and takes the results, now or at a later call.
    template <class Sites> __attribute__((always_inline)) void add_site(const Kernels &kernels, const Sites sites, int center, int count) {
        const R *squares = field(SQUARES);
        for (int slot = 0; slot < count; slot++) coincide |= squares[slot] < COINCIDENT;
        if (!kernels.has(count)) {
            missing[count] = sites.atom(center);
            return;
        }
        Waiting &group = waiting[count];
        if (group.vectors.empty())
            group.vectors.resize(3 * count + 1), group.numbers.resize(count + 1), group.neighbors.resize(LANES * count + 1);
        const int lane = group.filled++, *picked = near.data();
        group.centers[lane] = center;
        R *vectors = (R *)group.vectors.data() + lane;
        int *kept = &group.neighbors[lane * count];
        for (int slot = 0; slot < count; slot++, vectors += 3 * LANES) {
            const Point vector = sites.vector(center, kept[slot] = picked[slot]);
            vectors[0] = vector[0], vectors[LANES] = vector[1], vectors[2 * LANES] = vector[2];
        }
        if (sites.numbers) {
            group.number[lane] = sites.number(center);
            for (int slot = 0; slot < count; slot++) group.numbers[slot][lane] = sites.neighbor_number(picked[slot]);
        }
        if (group.filled == LANES) run_group(kernels, sites, count);
    }

    template <class Sites> void finish_sites(const Kernels &kernels, const Sites sites) {
        for (size_t count = 0; count < missing.size(); count++)
            if (waiting[count].filled) run_group(kernels, sites, count);
    }

  private:
    std::vector<V> work, values;
    std::vector<Waiting> waiting;
    V *fields[FIELDS];

    template <class Sites> void run_group(const Kernels &kernels, const Sites sites, int count) {
        Waiting &group = waiting[count];
        const Loaded &kernel = kernels.by_count[count];
        // Spare lanes repeat a real atom, so that they are as harmless as it is.
        for (int lane = group.filled; lane < LANES; lane++) {
            for (V &entry : group.vectors) entry[lane] = entry[0];
            for (V &entry : group.numbers) entry[lane] = entry[0];
            group.number[lane] = group.number[0];
        }
        if ((long)work.size() < kernel.work) work.resize(kernel.work);
        V *energy = values.data(), *gradient = energy + 1, *auxiliary = gradient + 3 * count;
        V *io[] = {group.vectors.data(), &group.number, group.numbers.data(), energy, gradient, auxiliary};
        fault |= kernel.run(1, kernel.numbers, kernel.tables, work.data(), io);
        for (int lane = 0; lane < group.filled; lane++) {
            const int center = group.centers[lane];
            const R *entries = (const R *)gradient + lane;
            sites.take(center, &group.neighbors[lane * count], count, (*energy)[lane], [=](int slot) {
                const R *entry = entries + 3 * LANES * slot;
                return Point{entry[0], entry[LANES], entry[2 * LANES], 0};
            });
            if (kernels.auxiliary) kernels.auxiliary[sites.atom(center)] = (*auxiliary)[lane];
        }
        group.filled = 0;
    }
};

// What Python holds. Each source of neighbors derives its own.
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

extern "C" {

void destroy(Loop *loop) { delete loop; }

void set_kernel(Loop *loop, int count, Kernel run, const double *numbers, void *const *tables, long work) {
    std::vector<Loaded> &all = loop->kernels.by_count;
    if ((int)all.size() <= count) all.resize(count + 1);
    all[count] = {run, numbers, tables, work};
}

void drop_kernels(Loop *loop) { loop->kernels.by_count.clear(); }

// An atom that the last step had no kernel for, and that still has none; or -1.
int atom_without_kernel(const Loop *loop) {
    if (loop->pairs) return loop->kernels.has(0) ? -1 : 0;
    for (const Feeder &feeder : loop->feeders)
        for (size_t count = 0; count < feeder.missing.size(); count++)
            if (feeder.missing[count] >= 0 && !loop->kernels.has(count)) return feeder.missing[count];
    return -1;
}
}
