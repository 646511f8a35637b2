// The sum of a saved model's terms and its elements' energies. Each precision's saved.cpp follows it.

// Nothing, if the particle is negative.
struct Failure { int particle = -1; std::string reason; };

struct Term {
    virtual ~Term() {}
    virtual Failure add_to(const Particles &particles) = 0;
};

struct Sum : Model {
    struct Element { const char *symbol; double energy; };
    // By atomic number. The energy is NaN for one that the model does not know.
    std::vector<Element> elements;
    std::vector<std::unique_ptr<Term>> terms;

    std::string compute(const Particles &particles) override try {
        Failure failure = start(particles);
        for (size_t k = 0; k < terms.size() && failure.particle < 0; k++) failure = terms[k]->add_to(particles);
        if (failure.particle < 0) return "";
        const unsigned number = particles.numbers[failure.particle];
        const double *x = particles.positions + 3L * failure.particle;
        char place[160];
        std::snprintf(place, sizeof place, "the %s atom at (%.6g, %.6g, %.6g) Angstrom, of local index %d, ",
                      number < elements.size() ? elements[number].symbol : "X", x[0], x[1], x[2], failure.particle);
        return place + failure.reason;
    } catch (const std::bad_alloc &) {
        return "there is not enough memory";
    }

  private:
    Failure start(const Particles &particles) const {
        const long count = particles.count;
        // Extra wide, since a million large energies would otherwise round away the small changes.
        long double energy = 0;
        for (int particle = 0; particle < count; particle++) {
            const unsigned number = particles.numbers[particle];
            const double *x = particles.positions + 3L * particle;
            if (number >= elements.size() || std::isnan(elements[number].energy)) return {particle, "is of an element that the model does not know"};
            // Its pairs would pass for ones beyond the cutoff.
            if (!std::isfinite(x[0] + x[1] + x[2])) return {particle, "has a position that is not finite"};
            const double own = particles.contributing[particle] ? elements[number].energy : 0;
            if (particles.energy) energy += own;
            if (particles.energies) particles.energies[particle] = own;
        }
        if (particles.energy) *particles.energy = energy;
        if (particles.forces) std::fill_n(particles.forces, 3 * count, 0.0);
        if (particles.virial) std::fill_n(particles.virial, 6, 0.0);
        if (particles.virials) std::fill_n(particles.virials, 6 * count, 0.0);
        return {};
    }
};
