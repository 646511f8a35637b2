// A saved set of kernels, which needs no Python. It follows external.cpp, the kernels and their constants in one
// translation unit.
#include <fstream>

struct Model : GivenLoop {
    std::vector<double> data;
    std::vector<std::vector<void *>> tables;
};

static bool is_known(int number) { return number >= 0 && number < ELEMENTS && !std::isnan(ELEMENT_ENERGIES[number]); }

extern "C" {

// From the path of tables.bin. Null if that is missing, or not of the saved size. `destroy` frees it.
Model *open_model(const char *path) {
    std::ifstream file(path, std::ios::binary);
    std::vector<double> data(TABLE_BYTES / sizeof(double));
    if (!file.read((char *)data.data(), TABLE_BYTES) || file.peek() != EOF) return nullptr;
    Model *model = new Model;
    model->limit = CUTOFF * CUTOFF, model->pairs = PAIRS, model->data.swap(data);
    for (const auto &kernel : KERNELS) {
        std::vector<void *> &tables = model->tables.emplace_back();
        for (long offset : kernel.offsets) tables.push_back((char *)model->data.data() + offset);
        model->kernels.by_count.push_back({kernel.run, (const double *)tables[0], tables.data() + 1, kernel.work});
    }
    return model;
}

// As `step`, with the elements' energies added. NEEDS_KERNELS means that an atom has too many neighbors, and
// `atom_without_kernel` names it. NOT_FINITE includes a branch that was not recorded. On any error, all is NaN.
int evaluate(Model *model, long atoms, int threads, const int *counts, const int *numbers, const int *neighbor_numbers,
             const double *vectors, double *energies, double *gradients) {
    long pairs = 0;
    for (long atom = 0; atom < atoms; atom++) pairs += counts[atom];
    int status = DONE;
    if (!std::all_of(numbers, numbers + atoms, is_known) || !std::all_of(neighbor_numbers, neighbor_numbers + pairs, is_known))
        status = UNKNOWN_ELEMENT;
    // Such a pair would pass for one beyond the cutoff.
    else if (!std::all_of(vectors, vectors + 3 * pairs, [](double x) { return std::isfinite(x); })) status = BAD_STRUCTURE;
    else status = model->step({counts, NEEDS_NUMBERS ? numbers : nullptr, neighbor_numbers, vectors, energies, gradients},
                              atoms, std::max(threads, 1));
    for (long atom = 0; atom < atoms; atom++) energies[atom] = status ? NAN : energies[atom] + ELEMENT_ENERGIES[numbers[atom]];
    if (status) std::fill(gradients, gradients + 3 * pairs, NAN);
    return status;
}
}
