// What a program that holds the atoms gives to a saved model, and gets from it. Lengths are in Å and energies in eV.
#pragma once
#include <string>

// A program's own atoms, with the ghosts and periodic images around them.
struct Particles {
    int count;
    const double *positions;  // (count, 3)
    const int *numbers;       // atomic numbers
    const int *contributing;  // not zero for those whose energy counts

    // All within the cutoff of one particle, and maybe more. The list holds until the next call. False on failure.
    // Only a model that reaches beyond its cutoff asks for those of a particle that does not contribute.
    bool (*neighbors)(void *context, int particle, int *count, const int **list);
    void *context;

    // Each is overwritten, or null if it is not wanted. A virial is dE/d(strain), as xx, yy, zz, yz, xz, xy.
    double *energy;
    double *energies;  // (count), and zero for those that do not contribute
    double *forces;    // (count, 3), on ghosts too
    double *virial;    // (6)
    double *virials;   // (count, 6), on ghosts too: each atom of a pair gets half
};

struct Model {
    virtual ~Model() {}
    // Nothing, or else why it failed, with the element, index and position of the particle.
    virtual std::string compute(const Particles &particles) = 0;
};
