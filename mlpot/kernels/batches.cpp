// Running the parts of a training step on all sites of a batch. It follows lanes.h in one translation unit.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <numeric>
#include <thread>
#include <vector>

// What an array has a row for. A message is written in its pair's row, and read from the mirror's. The last row
// stands for the atoms and pairs that a group lacks, and is only read.
enum Rows { BY_ATOM, BY_PAIR, BY_MIRROR };
struct Array { R *data; long width; Rows rows; };

struct Part {
    Kernel kernel;
    std::vector<void *> tables;
    // In a group's kept vectors, each input and output begins at a start plus a growth for each slot.
    std::vector<long> spans;
    std::vector<const double *> numbers;  // by the slots of a group, or null
};

// Every so many groups, whose gradients are summed apart, so that no sum depends on which thread came first.
struct Share { std::vector<V> work, sums; };

static const int VOIGT[3][3] = {{0, 5, 4}, {5, 1, 3}, {4, 3, 2}};
// With fewer, starting another thread takes longer than its share of the work.
enum { GROUPS_PER_SHARE = 3 };

struct Step {
    std::vector<Part> parts;
    std::vector<Share> shares;
    size_t half;  // the parts before the loss
    long pair_width, kept_start, kept_growth, work = 0;
    // The place among `weights` of each entry of `tables`, and of each of the sums plus one.
    std::vector<int> places, summed;
    std::vector<R> weights, tables;

    // An atom's pairs are those from its start to the next atom's. Each run of LANES in `order` is a group.
    long atoms, pairs, groups, used;
    const int64_t *structures;
    std::vector<int> starts, neighbors, mirrors, order;
    std::vector<long> kept_starts;
    std::vector<V> kept;
    std::vector<R> vectors, number, numbers, energies, gradients, messages[2];
    std::atomic<int> faults;

    int count(int atom) const { return starts[atom + 1] - starts[atom]; }
    int slots(long group) const { return std::max(1, count(order[group * LANES])); }

    static void read(V *to, const Array &from, I rows) {
        long k = 0;
        for (rows *= (Z)from.width; k + 4 <= from.width; k += 4) take_four(to + k, 1, from.data + k, rows);
        for (; k < from.width; k++) to[k] = take(from.data + k, rows);
    }

    static void write(const V *from, const Array &to, I rows, long padding) {
        long k = 0;
        for (; k + LANES <= to.width; k += LANES) {
            V own[LANES];
            transposed(own, 1, from + k, 1, LANES);
            EACH_LANE if (rows[lane] != padding) memcpy(to.data + rows[lane] * to.width + k, own + lane, sizeof(V));
        }
        for (; k < to.width; k++) EACH_LANE if (rows[lane] != padding) to.data[rows[lane] * to.width + k] = from[k][lane];
    }

    void run_group(size_t index, long group, Share &share) {
        const Part &part = parts[index];
        const Array site[] = {{vectors.data(), 3, BY_PAIR}, {number.data(), 1, BY_ATOM}, {numbers.data(), 1, BY_PAIR}};
        const Array results[] = {{energies.data(), 1, BY_ATOM}, {gradients.data(), 3, BY_PAIR}};
        const Array received = {messages[index % 2].data(), pair_width, BY_MIRROR}, sent = {messages[1 - index % 2].data(), pair_width, BY_PAIR};
        I own, first, last;
        EACH_LANE {
            const long atom = own[lane] = group * LANES + lane < atoms ? order[group * LANES + lane] : atoms;
            first[lane] = starts[atom], last[lane] = starts[std::min(atom + 1, atoms)];
        }
        V *io[] = {&kept[kept_starts[group]], share.sums.data()};
        const long size = slots(group), *span = part.spans.data();
        auto move = [&](const Array *arrays, int count, bool is_input) {
            for (const Array *array = arrays; array < arrays + count; array++, span += 2)
                for (Z slot = 0; slot < (array->rows == BY_ATOM ? 1 : size); slot++) {
                    I rows = array->rows == BY_ATOM ? own : first + slot < last ? first + slot : whole(pairs);
                    if (array->rows == BY_MIRROR) EACH_LANE rows[lane] = mirrors[rows[lane]];
                    V *place = io[0] + span[0] + span[1] * size + slot * array->width;
                    is_input ? read(place, *array, rows) : write(place, *array, rows, array->rows == BY_ATOM ? atoms : pairs);
                }
        };
        index == 0 ? move(site, 3, true) : index == half ? move(results, 2, true) : move(&received, 1, true);
        faults |= part.kernel(1, part.numbers[size], part.tables.data(), share.work.data(), io);
        index + 1 == half ? move(results, 2, false) : move(&sent, index + 1 < parts.size(), false);
    }

    // Nobody waits for a thread that has no core yet: its share goes to whoever is free.
    void run(size_t first, size_t end) {
        struct Progress { std::atomic<long> taken{0}, done{0}; };
        const long shared = used, total = shared * (end - first);
        auto work = [this, first, shared, total, progress = std::make_shared<Progress>()](bool waits) {
            for (long task; (task = progress->taken++) < total; progress->done++) {
                while (progress->done < task - task % shared) std::this_thread::yield();
                const long index = first + task / shared, share = task % shared, count = (groups - share + shared - 1) / shared;
                // Back and forth, since the groups that came last are still in the cache.
                for (long k = 0; k < count; k++) run_group(index, share + shared * (index % 2 ? count - 1 - k : k), shares[share]);
            }
            while (waits && progress->done < total) std::this_thread::yield();
        };
        try {
            for (long thread = 1; thread < shared; thread++) std::thread(work, false).detach();
        } catch (const std::exception &) {
        }
        work(true);
    }

    // From a `NeighborTable`, whose rows have their filled slots first.
    void find_pairs(long width, const double *positions, const double *cells, const int64_t *elements, const int64_t *indices,
                    const int64_t *mirror_slots, const float *shifts, const char *filled) {
        starts.assign(atoms + 1, 0), order.resize(atoms);
        for (long atom = 0; atom < atoms; atom++)
            starts[atom + 1] = starts[atom] + (std::find(filled + atom * width, filled + (atom + 1) * width, 0) - (filled + atom * width));
        pairs = starts[atoms], groups = (atoms + LANES - 1) / LANES;
        // Padding stands beyond any cutoff.
        vectors.assign(3 * pairs + 3, 1000), gradients.assign(3 * pairs + 3, 0), energies.assign(atoms + 1, 0);
        number.assign(atoms + 1, *elements), numbers.assign(pairs + 1, *elements), neighbors.resize(pairs), mirrors.assign(pairs + 1, pairs);
        for (auto &each : messages) each.resize((pairs + 1) * pair_width), std::fill(each.end() - pair_width, each.end(), 0);
        for (long atom = 0, plane = atoms * width; atom < atoms; atom++) {
            const double *cell = cells + 9 * structures[atom];
            number[atom] = elements[atom];
            for (long pair = starts[atom], slot = atom * width; pair < starts[atom + 1]; pair++, slot++) {
                const long other = neighbors[pair] = indices[slot];
                mirrors[pair] = starts[other] + mirror_slots[slot], numbers[pair] = elements[other];
                const double a = shifts[slot], b = shifts[plane + slot], c = shifts[2 * plane + slot];
#pragma GCC unroll 3
                for (int k = 0; k < 3; k++)
                    vectors[3 * pair + k] = positions[3 * other + k] - positions[3 * atom + k] + (a * cell[k] + b * cell[3 + k] + c * cell[6 + k]);
            }
        }
        std::iota(order.begin(), order.end(), 0);
        std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return count(a) > count(b); });
    }
};

enum { DONE, BAD_INDEX = -1, OUT_OF_MEMORY = -2 };

extern "C" Step *create(long threads, long half, long pair_width, long kept_start, long kept_growth, long weights, long entries,
                        const int64_t *places, long sums, const int64_t *summed) {
    Step *step = new Step;
    step->half = half, step->pair_width = pair_width, step->kept_start = kept_start, step->kept_growth = kept_growth;
    step->places.assign(places, places + entries), step->summed.assign(summed, summed + sums);
    step->weights.resize(weights + 1), step->tables.resize(entries), step->shares.resize(threads);
    for (Share &share : step->shares) share.sums.resize(sums / LANES);
    return step;
}

extern "C" void destroy(Step *step) { delete step; }

// A table has an address, or else a start among the `entries`.
extern "C" void add_part(Step *step, Kernel kernel, long count, void *const *addresses, const int64_t *starts, long numbers, const int64_t *spans) {
    step->parts.push_back({kernel, {addresses, addresses + count}, {spans, spans + numbers}, {}});
    for (long k = 0; k < count; k++)
        if (!addresses[k]) step->parts.back().tables[k] = &step->tables[starts[k]];
}

extern "C" void set_numbers(Step *step, long part, long slots, const double *numbers, long work) {
    auto &all = step->parts[part].numbers;
    all.resize(std::max<size_t>(all.size(), slots + 1));
    all[slots] = numbers, step->work = std::max(step->work, work);
}

// `tensors` has the address and the size of each one of weights.
extern "C" void set_weights(Step *step, long count, const int64_t *tensors) {
    R *weights = step->weights.data(), *tables = step->tables.data(), *next = weights;
    for (long k = 0; k < count; k++) next = std::copy_n((const R *)tensors[2 * k], tensors[2 * k + 1], next);
    for (int place : step->places) *tables++ = weights[place];
}

// Adds to its last three arrays. A result above zero is a count of slots for which it first needs `set_numbers`.
extern "C" long forward(Step *step, long atoms, long width, const double *positions, const double *cells, const int64_t *elements,
                        const int64_t *structures, const int64_t *indices, const int64_t *mirrors, const float *shifts, const char *filled,
                        double *energies, double *forces, double *strain_gradients) try {
    Step &s = *step;
    s.atoms = atoms, s.structures = structures, s.faults = 0;
    s.find_pairs(width, positions, cells, elements, indices, mirrors, shifts, filled);
    s.kept_starts.assign(1, 0);
    for (long group = 0; group < s.groups; group++) {
        const size_t slots = s.slots(group);
        if (slots >= s.parts.back().numbers.size() || !s.parts.back().numbers[slots]) return slots;
        s.kept_starts.push_back(s.kept_starts.back() + s.kept_start + s.kept_growth * slots);
    }
    if (const size_t size = s.kept_starts.back(); s.kept.size() < size) std::vector<V>().swap(s.kept), s.kept.resize(size + size / 8);
    s.used = std::clamp<long>(s.groups / GROUPS_PER_SHARE, 1, s.shares.size());
    for (Share &share : s.shares) share.work.resize(s.work);
    s.run(0, s.half);
    for (long atom = 0; atom < atoms; atom++) {
        double force[3] = {}, virial[9] = {};
        for (long pair = s.starts[atom]; pair < s.starts[atom + 1]; pair++) {
            const R *own = &s.gradients[3 * pair], *theirs = &s.gradients[3 * s.mirrors[pair]];
#pragma GCC unroll 3
            for (int k = 0; k < 3; k++) force[k] += (double)own[k] - theirs[k];
#pragma GCC unroll 9
            for (int k = 0; k < 9; k++) virial[k] += s.vectors[3 * pair + k / 3] * own[k % 3];
        }
        energies[atom] += s.energies[atom];
        for (int k = 0; k < 3; k++) forces[3 * atom + k] += force[k];
        for (int k = 0; k < 9; k++) strain_gradients[6 * structures[atom] + VOIGT[k / 3][k % 3]] += virial[k] / (k % 4 ? 2 : 1);
    }
    return s.faults ? BAD_INDEX : DONE;
} catch (const std::bad_alloc &) {
    return OUT_OF_MEMORY;
}

// From a loss's gradients by the results of `forward`, to those by the weights, which follow one spare entry.
extern "C" long backward(Step *step, const double *by_energies, const double *by_forces, const double *by_strain, R *by_weights) try {
    Step &s = *step;
    for (long atom = 0; atom < s.atoms; atom++) {
        double strain[9];
        for (int k = 0; k < 9; k++) strain[k] = by_strain[6 * s.structures[atom] + VOIGT[k / 3][k % 3]] / (k % 4 ? 2 : 1);
        s.energies[atom] = by_energies[atom];
        for (long pair = s.starts[atom]; pair < s.starts[atom + 1]; pair++) {
            const R *v = &s.vectors[3 * pair];
#pragma GCC unroll 3
            for (int k = 0; k < 3; k++)
                s.gradients[3 * pair + k] = by_forces[3 * atom + k] - by_forces[3 * s.neighbors[pair] + k]
                    + (strain[3 * k] * v[0] + strain[3 * k + 1] * v[1] + strain[3 * k + 2] * v[2]);
        }
    }
    s.run(s.half, s.parts.size());
    std::vector<V> &total = s.shares[0].sums;
    for (long share = 1; share < s.used; share++)
        for (size_t k = 0; k < total.size(); k++) total[k] += s.shares[share].sums[k], s.shares[share].sums[k] = V{};
    R *sum = (R *)total.data();
    std::fill_n(by_weights, s.weights.size(), 0);
    for (int place : s.summed) by_weights[place] += *sum, *sum++ = 0;
    return s.faults ? BAD_INDEX : DONE;
} catch (const std::bad_alloc &) {
    return OUT_OF_MEMORY;
}
