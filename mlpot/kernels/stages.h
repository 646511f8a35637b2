// A term that passes messages: each stage runs on all sites before the next begins, and then all run backward.
// It follows sums.h in one translation unit.
//
// A stage hands the next a message for each neighbor, and its own state for each pair and for the site. Going
// backward it is computed again from those, which is quicker than keeping all its arrays, and their gradients
// take their places.

struct Stages {
    void start(long atoms, int threads) {
        sites.assign(atoms, Site{});
        teams.resize(threads);
        for (Team &team : teams) team.used = 0;
    }

    // Puts `rows` into groups. Their `depth` is how many pairs lie between them and the nearest atom whose energy
    // counts, which spares them as many of the last stages.
    template <class Rows> void pick(const Kernels &kernels, const Rows &rows, int depth, int thread, Worker &worker, Feeder &feeder) {
        Team &team = teams[thread];
        if (depth == 0) feeder.start_sites(kernels, rows.longest());
        auto keep = [&](const Group &group) {
            if (team.used == (int)team.groups.size()) team.groups.emplace_back();
            for (int lane = 0; lane < group.filled; lane++) sites[rows.atom(group.centers[lane])] = {thread, team.used, lane};
            Staged &kept = team.groups[team.used++];
            (Group &)kept = group, kept.depth = depth;
        };
        for (long row = 0; row < rows.size(); row++) {
            const int center = rows.center(row), count = rows.inside(row, worker, feeder.near.data(), feeder.field(SQUARES));
            feeder.add_to_group(kernels, rows.atom(center), center, count, keep);
        }
        feeder.finish_groups(keep);
    }

    // The neighbors of those picked so far that have not been picked, where points are atoms.
    std::vector<int> frontier() {
        std::vector<char> wanted(sites.size());
        for (Team &team : teams)
            for (const Staged &group : team)
                for (int lane = 0; lane < group.filled; lane++)
                    for (int slot = 0; slot < group.counts[lane]; slot++) wanted[group.near(lane)[slot]] = true;
        std::vector<int> found;
        for (size_t atom = 0; atom < sites.size(); atom++)
            if (wanted[atom] && sites[atom].thread < 0) found.push_back(atom);
        return found;
    }

    // Of `rows`, it reads only what all threads share.
    template <class Rows> void run(const Kernels &kernels, const Rows &rows, std::vector<Worker> &workers, std::vector<Feeder> &feeders) {
        const int last = kernels.stages - 1;
        // Here, since a failure to allocate must not be thrown inside a thread.
        for (Team &team : teams) allocate(kernels, team);
        auto each_group = [&](int deepest, auto work) {
            on_threads(teams.size(), [&](int thread) {
                for (Staged &group : teams[thread])
                    if (group.depth <= deepest) work(group, thread);
            });
        };
        each_group(last, [&](Staged &group, int) { find_mirrors(kernels, rows, group); });
        for (int pass = 0; pass < kernels.passes(); pass++) {
            const int stage = std::min(pass, 2 * last - pass);
            each_group(last - stage, [&](Staged &group, int thread) {
                run_pass(kernels, PointSites<Rows>(rows, workers[thread]), pass, stage, group, teams[thread], feeders[thread]);
            });
        }
    }

  private:
    struct Site { int thread = -1, group, lane; };
    // The first of a pair's messages as its other atom has them, and that atom's depth. Null if that lacks the pair.
    struct Mirror { R *messages; int depth; };
    struct Staged : Group {
        int depth;
        R *messages;      // (lanes, slots, stages - 1, pair_width)
        V *states;        // (stages - 1, slots * pair_width + site_width)
        Mirror *mirrors;  // (lanes, slots)
    };
    // One for each thread.
    struct Team {
        int used;
        std::vector<Staged> groups;
        std::vector<V> kept, scratch;
        std::vector<Mirror> mirrors;

        Staged *begin() { return groups.data(); }
        Staged *end() { return begin() + used; }
    };
    std::vector<Site> sites;
    std::vector<Team> teams;

    // Room to spare, since moving so large an array at each step would cost more than the step.
    template <class T> static T *room_for(std::vector<T> &array, size_t size) {
        if (array.size() < size) std::vector<T>().swap(array), array.resize(size + size / 16);
        return array.data();
    }

    static void allocate(const Kernels &kernels, Team &team) {
        size_t slots = 0, hops = kernels.stages - 1;
        int longest = 0;
        for (const Staged &group : team) slots += group.slots, longest = std::max(longest, group.slots);
        V *kept = room_for(team.kept, hops * (2 * slots * kernels.pair_width + (size_t)team.used * kernels.site_width));
        Mirror *mirrors = room_for(team.mirrors, slots * LANES);
        room_for(team.scratch, (4L * longest + 1) * kernels.pair_width + kernels.site_width);
        for (Staged &group : team) {
            const size_t size = group.slots * kernels.pair_width;
            group.messages = (R *)kept, group.states = kept + hops * size, group.mirrors = mirrors;
            kept += hops * (2 * size + kernels.site_width), mirrors += group.slots * LANES;
        }
    }

    // A pair that rounding has put inside the cutoff for just one of its atoms has faded to nothing anyway.
    template <class Rows> void find_mirrors(const Kernels &kernels, const Rows &rows, Staged &group) const {
        const long width = (kernels.stages - 1) * kernels.pair_width;
        for (int k = 0; k < group.filled * group.slots; k++) {
            group.mirrors[k] = {nullptr, kernels.stages};
            if (k % group.slots >= group.counts[k / group.slots]) continue;
            const int center = group.centers[k / group.slots], other = group.neighbors[k], atom = rows.atom(center);
            const Site site = sites[rows.atom(other)];
            if (site.thread < 0) continue;
            const Staged &theirs = teams[site.thread].groups[site.group];
            const int *near = theirs.near(site.lane);
            // Where this atom's image must be, as the other atom itself sees it.
            const Point place = rows.points[theirs.centers[site.lane]] + (rows.points[center] - rows.points[other]);
            for (int slot = 0; slot < theirs.counts[site.lane]; slot++)
                if (rows.atom(near[slot]) == atom && squared_distance(rows.points[near[slot]], place) < 1e-8) {
                    group.mirrors[k] = {theirs.messages + (site.lane * theirs.slots + slot) * width, theirs.depth};
                    break;
                }
        }
    }

    // Between (slots, width) vectors and each pair's own row, which `row` gives by its place in the group, or null.
    template <bool TO_LANES, class Row> static void transpose(const Staged &group, int width, V *vectors, R *spare, Row row) {
        if (TO_LANES) std::fill_n(spare, width, R(0));
        for (int slot = 0; slot < group.slots; slot++, vectors += width)
            for (int first = 0; first < LANES; first += 4) {
                R *rows[4], *columns = (R *)vectors + first;
                for (int k = 0; k < 4; k++) {
                    const int place = (first + k) * group.slots + slot;
                    const bool is_used = first + k < group.filled;
                    if (!(rows[k] = is_used ? row(place) : nullptr)) rows[k] = spare;
                    // Another atom's rows are far away in memory.
                    if (const R *later = is_used && slot + 2 < group.slots ? row(place + 2) : nullptr)
                        for (int at = 0; at < width; at += 64 / sizeof(R)) __builtin_prefetch(later + at);
                }
                int at = 0;
                for (; at + 4 <= width; at += 4) {
                    R *square[] = {columns + at * LANES, columns + (at + 1) * LANES, columns + (at + 2) * LANES, columns + (at + 3) * LANES};
                    R *parts[] = {rows[0] + at, rows[1] + at, rows[2] + at, rows[3] + at};
                    TO_LANES ? transpose_four(parts, square) : transpose_four(square, parts);
                }
                for (; at < width; at++)
                    for (int k = 0; k < 4; k++) TO_LANES ? columns[at * LANES + k] = rows[k][at] : rows[k][at] = columns[at * LANES + k];
            }
    }

    static inline __attribute__((always_inline)) void transpose_four(R *const *from, R *const *to) {
#if defined HAS_AVX2 && MLPOT_REAL_BYTES == 4
        __m128 a = _mm_loadu_ps(from[0]), b = _mm_loadu_ps(from[1]), c = _mm_loadu_ps(from[2]), d = _mm_loadu_ps(from[3]);
        _MM_TRANSPOSE4_PS(a, b, c, d);
        _mm_storeu_ps(to[0], a), _mm_storeu_ps(to[1], b), _mm_storeu_ps(to[2], c), _mm_storeu_ps(to[3], d);
#else
        for (int k = 0; k < 16; k++) to[k % 4][k / 4] = from[k / 4][k % 4];
#endif
    }

    template <class Sites> static void run_pass(const Kernels &kernels, const Sites &sites, int pass, int stage, Staged &group, Team &team, Feeder &feeder) {
        const int last = kernels.stages - 1, width = kernels.pair_width, size = group.slots * width, state = size + kernels.site_width;
        const bool backward = pass >= last;
        const Feeder::Arrays arrays = feeder.fill(sites, group);
        V *received = team.scratch.data(), *sent = received + size, *gradients = sent + size, *own = group.states + stage * state;
        R *spare = (R *)(gradients + size + state);
        V *io[16] = {arrays.vectors, arrays.number, arrays.numbers}, **next = io + 3;
        auto hand = [&](V *messages, V *states) { *next++ = messages, *next++ = states, *next++ = states + size; };
        auto theirs = [&](int k) { return group.mirrors[k].messages ? group.mirrors[k].messages + (stage - 1) * width : nullptr; };
        auto ours = [&](int k) { return group.messages + ((long)k * last + stage) * width; };
        if (stage > 0) transpose<true>(group, width, received, spare, theirs), hand(received, own - state);
        if (stage < last) hand(sent, own);
        if (stage < last && backward) {
            // What no later stage has read has no gradient.
            transpose<true>(group, width, sent, spare, [&](int k) { return group.mirrors[k].depth < last - stage ? ours(k) : nullptr; });
            if (group.depth == last - stage) std::fill_n(own, state, V{});
        }
        if (backward) {
            *next++ = arrays.energy, *next++ = arrays.gradient;
            if (stage > 0) hand(gradients, gradients + size);
            *next++ = arrays.auxiliary;
        }
        feeder.run(group.passes[pass], io);
        if (!backward) return transpose<false>(group, width, sent, spare, ours);
        feeder.deliver(sites, group, arrays, stage == last ? kernels.auxiliary : nullptr);
        if (stage > 0) transpose<false>(group, width, gradients, spare, theirs), std::copy_n(gradients + size, state, own - state);
    }
};
