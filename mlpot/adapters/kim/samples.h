// Comparing a built model with what the potential gave in Python, on made-up crystals.
// The compiler and the processor may be others than at the export, so this runs wherever the model is loaded.
#pragma once
#include <cmath>
#include <cstdio>
#include <string>
#include <vector>

#include "particles.h"

// Lengths are in Å and energies in eV.
struct Sample {
    int atoms, images;  // images of the cell on either side, along each of its vectors
    double cell[3][3];
    double tolerance, energy_tolerance;  // of a force, or of the virial per atom; and of an atom's energy
    double virial[6];
    const struct Atom { int number; double position[3], energy, force[3]; } *contents;
};

// A sample as a program would hold it: its own atoms, and then their images, which do not contribute.
class Crystal {
  public:
    Crystal(const Sample &sample, double cutoff) : sample(sample), cutoff(cutoff) {
        add_image(0, 0, 0);
        for (int a = -sample.images; a <= sample.images; a++)
            for (int b = -sample.images; b <= sample.images; b++)
                for (int c = -sample.images; c <= sample.images; c++)
                    if (a || b || c) add_image(a, b, c);
    }

    // Nothing, or else how the model differs. Most steps of a run want only forces, so that is tried too.
    std::string mismatch(Model &model, bool wants_all) {
        // What the model leaves unwritten stays NaN, and so differs.
        size_t count = numbers.size();
        std::vector<double> energies(count, NAN), forces(3 * count, NAN), virials(6 * count, NAN), virial(6, NAN);
        double energy = NAN;
        Particles particles = {};
        particles.count = int(count), particles.positions = positions.data(), particles.numbers = numbers.data();
        particles.contributing = contributing.data(), particles.neighbors = neighbors, particles.context = this;
        particles.forces = forces.data();
        if (wants_all) {
            particles.energy = &energy, particles.energies = energies.data();
            particles.virial = virial.data(), particles.virials = virials.data();
        }
        fault = model.compute(particles);
        double total = 0;
        for (int atom = 0; atom < sample.atoms; atom++) {
            const Sample::Atom &expected = sample.contents[atom];
            for (int axis = 0; axis < 3; axis++) {
                double force = sum(forces, 3 * atom + axis, 3 * sample.atoms);
                compare("a force", force, expected.force[axis], sample.tolerance);
            }
            if (wants_all)
                compare("an atom's energy", sum(energies, atom, sample.atoms), expected.energy, sample.energy_tolerance);
            total += expected.energy;
        }
        if (!wants_all) return fault;
        compare("the energy", energy, total, sample.atoms * sample.energy_tolerance);
        for (int part = 0; part < 6; part++) {
            double tolerance = sample.atoms * sample.tolerance;
            compare("the virial", virial[part], sample.virial[part], tolerance);
            compare("the sum of the atoms' virials", sum(virials, part, 6), sample.virial[part], tolerance);
        }
        return fault;
    }

  private:
    const Sample &sample;
    double cutoff;
    std::vector<double> positions;
    std::vector<int> numbers, contributing, list;
    std::string fault;

    void add_image(int a, int b, int c) {
        for (int atom = 0; atom < sample.atoms; atom++) {
            for (int axis = 0; axis < 3; axis++) {
                double shift = a * sample.cell[0][axis] + b * sample.cell[1][axis] + c * sample.cell[2][axis];
                positions.push_back(sample.contents[atom].position[axis] + shift);
            }
            numbers.push_back(sample.contents[atom].number);
            contributing.push_back(!a && !b && !c);
        }
    }

    static bool neighbors(void *context, int particle, int *count, const int **list) {
        Crystal &crystal = *static_cast<Crystal *>(context);
        const double *center = &crystal.positions[3 * particle];
        // A program's list has a skin.
        double radius = 1.1 * crystal.cutoff;
        crystal.list.clear();
        for (int other = 0; other < int(crystal.numbers.size()); other++) {
            const double *at = &crystal.positions[3 * other];
            double x = at[0] - center[0], y = at[1] - center[1], z = at[2] - center[2];
            if (other != particle && x * x + y * y + z * z < radius * radius) crystal.list.push_back(other);
        }
        *count = int(crystal.list.size()), *list = crystal.list.data();
        return true;
    }

    static double sum(const std::vector<double> &values, size_t first, size_t stride) {
        double total = 0;
        for (size_t index = first; index < values.size(); index += stride) total += values[index];
        return total;
    }

    void compare(const char *what, double found, double expected, double tolerance) {
        if (!fault.empty() || std::fabs(found - expected) <= tolerance) return;
        char text[160];
        std::snprintf(text, sizeof text, "%s is %.9g, and should be %.9g", what, found, expected);
        fault = text;
    }
};
