// Running kernels on the sites of a training batch, whose arrays have a row for each atom or each pair.
// It follows lanes.h in one translation unit, and any thread may call it.
#include <string.h>

// An atom's pairs are those from its start to the next atom's.
struct Pairs {
    long atoms;
    const int64_t *starts, *structures;
    int64_t *neighbors, *mirrors;
    R *vectors;
};

// From a `NeighborTable`, whose rows have their filled slots first.
extern "C" void find_pairs(const Pairs &pairs, long slots, const double *positions, const double *cells,
                           const int64_t *indices, const int64_t *mirrors, const float *shifts) {
    for (long atom = 0; atom < pairs.atoms; atom++) {
        const double *cell = cells + 9 * pairs.structures[atom];
        for (long pair = pairs.starts[atom], slot = atom * slots; pair < pairs.starts[atom + 1]; pair++, slot++) {
            const long other = pairs.neighbors[pair] = indices[slot], plane = pairs.atoms * slots;
            pairs.mirrors[pair] = pairs.starts[other] + mirrors[slot];
            const double a = shifts[slot], b = shifts[plane + slot], c = shifts[2 * plane + slot];
#pragma GCC unroll 3
            for (int k = 0; k < 3; k++)
                pairs.vectors[3 * pair + k] = positions[3 * other + k] - positions[3 * atom + k] + (a * cell[k] + b * cell[3 + k] + c * cell[6 + k]);
        }
    }
}

static const int VOIGT[3][3] = {{0, 5, 4}, {5, 1, 3}, {4, 3, 2}};

// From the energy's gradients by the pair vectors.
extern "C" void add_forces(const Pairs &pairs, const R *gradients, double *forces, double *strain_gradients) {
    for (long atom = 0; atom < pairs.atoms; atom++) {
        double force[3] = {}, virial[9] = {};
        for (long pair = pairs.starts[atom]; pair < pairs.starts[atom + 1]; pair++) {
            const R *own = gradients + 3 * pair, *theirs = gradients + 3 * pairs.mirrors[pair];
#pragma GCC unroll 3
            for (int k = 0; k < 3; k++) force[k] += (double)own[k] - theirs[k];
#pragma GCC unroll 9
            for (int k = 0; k < 9; k++) virial[k] += pairs.vectors[3 * pair + k / 3] * own[k % 3];
        }
        for (int k = 0; k < 3; k++) forces[3 * atom + k] += force[k];
        for (int k = 0; k < 9; k++) strain_gradients[6 * pairs.structures[atom] + VOIGT[k / 3][k % 3]] += virial[k] / (k % 4 ? 2 : 1);
    }
}

// The transpose of that: from a loss's gradients by its results, to those by the pairs' gradients.
extern "C" void find_directions(const Pairs &pairs, const double *by_forces, const double *by_strain, R *directions) {
    for (long atom = 0; atom < pairs.atoms; atom++) {
        double strain[9];
        for (int k = 0; k < 9; k++) strain[k] = by_strain[6 * pairs.structures[atom] + VOIGT[k / 3][k % 3]] / (k % 4 ? 2 : 1);
        for (long pair = pairs.starts[atom]; pair < pairs.starts[atom + 1]; pair++) {
            const R *v = pairs.vectors + 3 * pair;
#pragma GCC unroll 3
            for (int k = 0; k < 3; k++)
                directions[3 * pair + k] = by_forces[3 * atom + k] - by_forces[3 * pairs.neighbors[pair] + k]
                    + (strain[3 * k] * v[0] + strain[3 * k + 1] * v[1] + strain[3 * k + 2] * v[2]);
        }
    }
}

// An array's last row stands for the atoms and pairs that a group lacks, and is only read.
enum Rows { BY_ATOM, BY_PAIR, BY_MIRROR };
// In a group's kept vectors, it begins at `start` plus `growth` for each slot.
struct Argument { R *data; long width, rows, start, growth; };

static void read_rows(V *vectors, const Argument &from, I rows) {
    long k = 0;
    for (rows *= (Z)from.width; k + 4 <= from.width; k += 4) take_four(vectors + k, 1, from.data + k, rows);
    for (; k < from.width; k++) vectors[k] = take(from.data + k, rows);
}

static void write_rows(const V *vectors, const Argument &to, I rows, long padding) {
    long k = 0;
    for (; k + LANES <= to.width; k += LANES) {
        V own[LANES];
        transposed(own, 1, vectors + k, 1, LANES);
        EACH_LANE if (rows[lane] != padding) memcpy(to.data + rows[lane] * to.width + k, own + lane, sizeof(V));
    }
    for (; k < to.width; k++) EACH_LANE if (rows[lane] != padding) to.data[rows[lane] * to.width + k] = vectors[k][lane];
}

extern "C" int lanes() { return LANES; }

// Every `step`th group from `first` to `last`. `order` has the atoms of each, and `numbers` the kernel's for its `slots`.
extern "C" int run_groups(const Pairs &pairs, const int64_t *order, const int64_t *slots, V *const *kept, Kernel kernel, const double *const *numbers,
                          void *const *tables, const Argument *arguments, long inputs, long count, V *work, V *sums, long first, long last, long step) {
    const long padding = pairs.starts[pairs.atoms];
    int faults = 0;
    for (long group = first; group != last + step; group += step) {
        I atoms, starts, ends;
        EACH_LANE {
            const long atom = atoms[lane] = group * LANES + lane < pairs.atoms ? order[group * LANES + lane] : pairs.atoms;
            starts[lane] = pairs.starts[atom], ends[lane] = pairs.starts[atom + (atom < pairs.atoms)];
        }
        auto each_row = [&](const Argument &argument, auto move) {
            V *vectors = kept[group] + argument.start + argument.growth * slots[group];
            if (argument.rows == BY_ATOM) return move(vectors, atoms, pairs.atoms);
            for (Z slot = 0; slot < slots[group]; slot++) {
                I rows = starts + slot < ends ? starts + slot : whole(padding);
                if (argument.rows == BY_MIRROR) EACH_LANE rows[lane] = pairs.mirrors[rows[lane]];
                move(vectors + slot * argument.width, rows, padding);
            }
        };
        V *io[] = {kept[group], sums};
        for (long k = 0; k < inputs; k++) each_row(arguments[k], [&](V *to, I rows, long) { read_rows(to, arguments[k], rows); });
        faults |= kernel(1, numbers[group], tables, work, io);
        for (long k = inputs; k < count; k++) each_row(arguments[k], [&](V *from, I rows, long last) { write_rows(from, arguments[k], rows, last); });
    }
    return faults;
}
