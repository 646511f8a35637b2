// The routines through which kim-api runs a saved model.
// They use kim-api's C interface alone, so this library and the program may have different C++ libraries.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <string>

extern "C" {
#include "KIM_ModelHeaders.h"
}

#include "description.h"
#include "particles.h"
#include "samples.h"

extern const char TABLES[];
// model.cpp, built once for each instruction set.
namespace baseline { Model *create(const char *tables); }
namespace avx2 { Model *create(const char *tables); }
namespace avx512 { Model *create(const char *tables); }

namespace {

// LAMMPS's own factor between its metal and real units.
const double KCAL_PER_MOL_IN_EV = 23.060549;
const int SKIPS_NEIGHBORS_OF_GHOSTS = REACH <= CUTOFF;

struct Loaded {
    std::unique_ptr<Model> model;
    double units_in_ev = 1;
};

// Null if this processor runs none of those that were built.
Model *widest_model() {
#ifdef MLPOT_HAS_avx512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        return avx512::create(TABLES);
#endif
#ifdef MLPOT_HAS_avx2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2::create(TABLES);
#endif
#ifdef MLPOT_HAS_baseline
    return baseline::create(TABLES);
#endif
    return nullptr;
}

// MPI's communicators differ between its makers, so the count of ranks comes from the launcher.
bool has_other_ranks() {
    auto ask = reinterpret_cast<int (*)(int *)>(dlsym(RTLD_DEFAULT, "MPI_Initialized"));
    int is_initialized = 0;
    if (ask) ask(&is_initialized);
    for (const char *name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PALS_LOCAL_SIZE", "SLURM_STEP_NUM_TASKS"})
        if (const char *size = std::getenv(name)) return is_initialized && std::atoi(size) > 1;
    return false;
}

// Runs a routine that gives nothing or else its fault, and gives KIM's status. No exception passes into C.
template <class Routine, class Log> int reported(Routine routine, Log log) {
    char message[1000];
    try {
        std::string fault = routine();
        if (fault.empty()) return 0;
        std::snprintf(message, sizeof message, "%s", fault.c_str());
    } catch (const std::exception &error) {
        std::snprintf(message, sizeof message, "out of memory, or another failure of C++: %s", error.what());
    } catch (...) {
        std::snprintf(message, sizeof message, "an unknown failure of C++");
    }
    // LAMMPS shows only that there was an error, and few users look into kim.log.
    std::fprintf(stderr, "%s: error: %s\n", NAME, message);
    log(message);
    // LAMMPS takes an error for one that all ranks have met, and would wait for the others for ever.
    if (has_other_ranks()) {
        std::fflush(nullptr);
        std::_Exit(1);
    }
    return 1;
}

bool neighbors(void *arguments, int particle, int *count, const int **list) {
    auto kim = static_cast<const KIM_ModelComputeArguments *>(arguments);
    return !KIM_ModelComputeArguments_GetNeighborList(kim, 0, particle, count, list);
}

void scale(double *values, size_t count, double factor) {
    for (size_t index = 0; values && index < count; index++) values[index] *= factor;
}

std::string run(const Loaded &loaded, const KIM_ModelComputeArguments *arguments) {
    int failed = 0;
    auto integers = [&](KIM_ComputeArgumentName name) {
        int *values = nullptr;
        failed |= KIM_ModelComputeArguments_GetArgumentPointerInteger(arguments, name, &values);
        return values;
    };
    auto reals = [&](KIM_ComputeArgumentName name) {
        double *values = nullptr;
        failed |= KIM_ModelComputeArguments_GetArgumentPointerDouble(arguments, name, &values);
        return values;
    };
    const int *count = integers(KIM_COMPUTE_ARGUMENT_NAME_numberOfParticles);
    Particles particles = {};
    particles.positions = reals(KIM_COMPUTE_ARGUMENT_NAME_coordinates);
    particles.numbers = integers(KIM_COMPUTE_ARGUMENT_NAME_particleSpeciesCodes);
    particles.contributing = integers(KIM_COMPUTE_ARGUMENT_NAME_particleContributing);
    particles.neighbors = neighbors;
    particles.context = const_cast<KIM_ModelComputeArguments *>(arguments);
    particles.energy = reals(KIM_COMPUTE_ARGUMENT_NAME_partialEnergy);
    particles.energies = reals(KIM_COMPUTE_ARGUMENT_NAME_partialParticleEnergy);
    particles.forces = reals(KIM_COMPUTE_ARGUMENT_NAME_partialForces);
    particles.virial = reals(KIM_COMPUTE_ARGUMENT_NAME_partialVirial);
    particles.virials = reals(KIM_COMPUTE_ARGUMENT_NAME_partialParticleVirial);
    if (failed || !count) return "kim-api did not hand over the particles";
    particles.count = *count;

    std::string fault = loaded.model->compute(particles);
    if (fault.empty() && loaded.units_in_ev != 1) {
        scale(particles.energy, 1, loaded.units_in_ev);
        scale(particles.energies, size_t(*count), loaded.units_in_ev);
        scale(particles.forces, 3 * size_t(*count), loaded.units_in_ev);
        scale(particles.virial, 6, loaded.units_in_ev);
        scale(particles.virials, 6 * size_t(*count), loaded.units_in_ev);
    }
    return fault;
}

int compute(const KIM_ModelCompute *kim, const KIM_ModelComputeArguments *arguments) {
    void *loaded = nullptr;
    KIM_ModelCompute_GetModelBufferPointer(kim, &loaded);
    return reported(
        [&] { return run(*static_cast<Loaded *>(loaded), arguments); },
        [&](const char *text) { KIM_ModelCompute_LogEntry(kim, KIM_LOG_VERBOSITY_error, text, __LINE__, NAME); });
}

int create_arguments(const KIM_ModelCompute *, KIM_ModelComputeArgumentsCreate *kim) {
    int failed = 0;
    for (KIM_ComputeArgumentName name :
         {KIM_COMPUTE_ARGUMENT_NAME_partialEnergy, KIM_COMPUTE_ARGUMENT_NAME_partialParticleEnergy,
          KIM_COMPUTE_ARGUMENT_NAME_partialForces, KIM_COMPUTE_ARGUMENT_NAME_partialVirial,
          KIM_COMPUTE_ARGUMENT_NAME_partialParticleVirial})
        failed |= KIM_ModelComputeArgumentsCreate_SetArgumentSupportStatus(kim, name, KIM_SUPPORT_STATUS_optional);
    return failed;
}

int destroy_arguments(const KIM_ModelCompute *, KIM_ModelComputeArgumentsDestroy *) { return 0; }

int destroy(KIM_ModelDestroy *kim) {
    void *loaded = nullptr;
    KIM_ModelDestroy_GetModelBufferPointer(kim, &loaded);
    delete static_cast<Loaded *>(loaded);
    return 0;
}

template <class Routine> int set_routine(KIM_ModelCreate *kim, KIM_ModelRoutineName name, Routine *routine) {
    auto function = reinterpret_cast<KIM_Function *>(routine);
    return KIM_ModelCreate_SetRoutinePointer(kim, name, KIM_LANGUAGE_NAME_c, true, function);
}

// A model that cannot have the units that are asked for names its own, and the program then stops or converts.
int set_units(KIM_ModelCreate *kim, KIM_LengthUnit length, KIM_EnergyUnit energy, Loaded &loaded) {
    bool is_angstrom = KIM_LengthUnit_Equal(length, KIM_LENGTH_UNIT_A);
    bool is_real = is_angstrom && KIM_EnergyUnit_Equal(energy, KIM_ENERGY_UNIT_kcal_mol);
    if (!is_real && !(is_angstrom && KIM_EnergyUnit_Equal(energy, KIM_ENERGY_UNIT_eV)))
        std::fprintf(stderr, "%s: it works in Angstrom with eV or kcal/mol, which are LAMMPS's units metal and "
                     "real, and not in %s with %s\n", NAME, KIM_LengthUnit_ToString(length),
                     KIM_EnergyUnit_ToString(energy));
    loaded.units_in_ev = is_real ? KCAL_PER_MOL_IN_EV : 1;
    return KIM_ModelCreate_SetUnits(kim, KIM_LENGTH_UNIT_A, is_real ? energy : KIM_ENERGY_UNIT_eV,
                                    KIM_CHARGE_UNIT_unused, KIM_TEMPERATURE_UNIT_unused, KIM_TIME_UNIT_unused);
}

std::string load(KIM_ModelCreate *kim, KIM_LengthUnit length, KIM_EnergyUnit energy) {
    auto loaded = std::make_unique<Loaded>();
    loaded->model.reset(widest_model());
    if (!loaded->model)
        return "it was built for one instruction set, which this processor lacks. The default build runs on any";
    for (const Sample &sample : SAMPLES) {
        Crystal crystal(sample, CUTOFF);
        for (bool wants_all : {true, false})
            if (std::string fault = crystal.mismatch(*loaded->model, wants_all); !fault.empty())
                return "the built library differs from the potential on a made-up crystal: " + fault;
    }

    int failed = set_units(kim, length, energy, *loaded);
    failed |= KIM_ModelCreate_SetModelNumbering(kim, KIM_NUMBERING_zeroBased);
    for (const auto &element : ELEMENTS)
        failed |= KIM_ModelCreate_SetSpeciesCode(kim, KIM_SpeciesName_FromString(element.symbol), element.number);
    KIM_ModelCreate_SetInfluenceDistancePointer(kim, &REACH);
    KIM_ModelCreate_SetNeighborListPointers(kim, 1, &CUTOFF, &SKIPS_NEIGHBORS_OF_GHOSTS);
    failed |= set_routine<KIM_ModelComputeArgumentsCreateFunction>(
        kim, KIM_MODEL_ROUTINE_NAME_ComputeArgumentsCreate, create_arguments);
    failed |= set_routine<KIM_ModelComputeFunction>(kim, KIM_MODEL_ROUTINE_NAME_Compute, compute);
    failed |= set_routine<KIM_ModelComputeArgumentsDestroyFunction>(
        kim, KIM_MODEL_ROUTINE_NAME_ComputeArgumentsDestroy, destroy_arguments);
    failed |= set_routine<KIM_ModelDestroyFunction>(kim, KIM_MODEL_ROUTINE_NAME_Destroy, destroy);
    if (failed) return "kim-api refused its elements, units or routines";
    KIM_ModelCreate_SetModelBufferPointer(kim, loaded.release());
    return "";
}

}  // namespace

extern "C" int create_portable_model(KIM_ModelCreate *kim, KIM_LengthUnit length, KIM_EnergyUnit energy,
                                     KIM_ChargeUnit, KIM_TemperatureUnit, KIM_TimeUnit) {
    return reported(
        [&] { return load(kim, length, energy); },
        [&](const char *text) { KIM_ModelCreate_LogEntry(kim, KIM_LOG_VERBOSITY_error, text, __LINE__, NAME); });
}

// What kim-api looks up in a library, in the second version of its layout. Its CMake package writes the same.
#ifdef MLPOT_WITHOUT_CMAKE
extern "C" {
#include "KIM_CollectionItemType.h"

int kim_shared_library_schema_version = 2;
struct Item {
    KIM_CollectionItemType type;
    const char *name;
    KIM_LanguageName language;
    KIM_ModelCreateFunction *create;
    // A model that stands alone has none of these.
    const void *driver = nullptr, *specification = nullptr;
    struct { int count; const void *files; } parameters = {}, metadata = {};
} kim_shared_library_schema = {KIM_COLLECTION_ITEM_TYPE_portableModel, NAME, KIM_LANGUAGE_NAME_c, create_portable_model};
}
#endif
