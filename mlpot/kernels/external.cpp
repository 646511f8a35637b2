// A term's kernels over pairs that another program has listed, giving the gradient by each pair's vector.
// It follows lanes.h, points.h and feeding.h in one translation unit.

// The caller's arrays. Each atom's pairs stand together, and a pair is listed for both of its atoms.
// For a `Feeder`, centers are atoms and neighbors are pairs.
struct Given {
    const int *counts, *numbers, *neighbor_numbers;  // the numbers are null where the kernels do not read them
    const double *vectors;
    double *energies, *gradients;
    // Any result that is not finite reaches this.
    Point *sum;

    int atom(int center) const { return center; }
    Point vector(int, long pair) const { return Point{vectors[3 * pair], vectors[3 * pair + 1], vectors[3 * pair + 2], 0}; }
    auto from(int center) const { return [=](long pair) { return vector(center, pair); }; }
    int number(int center) const { return numbers[center]; }
    int neighbor_number(int pair) const { return neighbor_numbers[pair]; }

    void write(long pair, Point gradient) const {
        for (int axis = 0; axis < 3; axis++) gradients[3 * pair + axis] = gradient[axis];
    }

    template <class Gradient> __attribute__((always_inline)) void take(int center, const int *near, int count, double energy, Gradient gradient) const {
        Point own = {0, 0, 0, energies[center] = energy};
        for (int slot = 0; slot < count; slot++) {
            const Point term = gradient(slot);
            write(near[slot], term), own += term;
        }
        *sum += own;
    }

    // Those of `count` pairs from `first` on that are inside the cutoff. The others get no gradient.
    __attribute__((always_inline)) int inside(double limit, int first, int count, int *near, R *squares) const {
        int found = 0;
        for (int pair = first; pair < first + count; pair++) {
            const double *x = vectors + 3L * pair, square = squared_length(x[0], x[1], x[2]);
            if (square < limit) near[found] = pair, squares[found++] = square;
            else write(pair, Point{});
        }
        return found;
    }
};

// One thread's atoms.
struct Span { int atom, end, pair, longest; };

struct GivenLoop : Loop {
    double limit;  // the cutoff, squared

    void run_pairs(const Given given, Span span, Feeder &feeder) const {
        feeder.start_pairs(kernels, span.longest);
        const R *energies = feeder.field(ENERGIES), *derivatives = feeder.field(DERIVATIVES);
        int *near = feeder.near.data(), ends[Feeder::ENOUGH];
        while (span.atom < span.end) {
            int used = 0, atoms = 0;
            for (int atom = span.atom; used < Feeder::ENOUGH && atoms < Feeder::ENOUGH && atom < span.end; atom++) {
                const int found = given.inside(limit, span.pair, given.counts[atom], near + used, feeder.field(SQUARES) + used);
                if (given.numbers)
                    for (int k = used; k < used + found; k++)
                        feeder.field(NUMBERS)[k] = given.number(atom), feeder.field(OTHER_NUMBERS)[k] = given.neighbor_number(near[k]);
                ends[atoms++] = used += found, span.pair += given.counts[atom];
            }
            feeder.run_pairs(kernels, used);
            for (int index = 0, first = 0; index < atoms; first = ends[index++], span.atom++) {
                // Each atom has half of a pair's energy, which cancels the 2 in the gradient of r².
                double energy = 0;
                for (int k = first; k < ends[index]; k++) energy += energies[k];
                given.take(span.atom, near + first, ends[index] - first, energy / 2, [&](int slot) {
                    return (double)derivatives[first + slot] * given.vector(span.atom, near[first + slot]);
                });
            }
        }
    }

    void run_sites(const Given given, Span span, Feeder &feeder) const {
        feeder.start_sites(kernels, span.longest);
        for (; span.atom < span.end; span.pair += given.counts[span.atom++]) {
            const int count = given.inside(limit, span.pair, given.counts[span.atom], feeder.near.data(), feeder.field(SQUARES));
            feeder.add_site(kernels, given, span.atom, count);
        }
        feeder.finish_sites(kernels, given);
    }

    Status step(const Given &given, long atoms, int threads) try {
        if (pairs && !kernels.has(0)) return NEEDS_KERNELS;
        feeders.resize(threads);
        std::vector<Span> spans(threads);
        for (int thread = 0, atom = 0, pair = 0; thread < threads; thread++) {
            Span &span = spans[thread] = {atom, (int)(atoms * (thread + 1) / threads), pair, 0};
            for (; atom < span.end; pair += given.counts[atom++]) span.longest = std::max(span.longest, given.counts[atom]);
        }
        std::vector<double> sums(threads);
        on_threads(threads, [&](int thread) {
            Point sum = {};
            Given own = given;
            own.sum = &sum;
            pairs ? run_pairs(own, spans[thread], feeders[thread]) : run_sites(own, spans[thread], feeders[thread]);
            sums[thread] = sum[0] + sum[1] + sum[2] + sum[3];
        });
        double total = 0;
        for (double sum : sums) total += sum;
        return outcome(total);
    } catch (const std::bad_alloc &) {
        return OUT_OF_MEMORY;
    }
};

extern "C" {

GivenLoop *create(double cutoff, int pairs) {
    GivenLoop *loop = new GivenLoop;
    loop->limit = cutoff * cutoff, loop->pairs = pairs;
    return loop;
}

int step(GivenLoop *loop, long atoms, int threads, const int *counts, const int *numbers, const int *neighbor_numbers,
         const double *vectors, double *energies, double *gradients) {
    return loop->step({counts, numbers, neighbor_numbers, vectors, energies, gradients, nullptr}, atoms, threads);
}
}
