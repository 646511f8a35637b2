// What Python calls on every loop. It follows feeding.h in one translation unit.

extern "C" {

void destroy(Loop *loop) { delete loop; }

void set_stages(Loop *loop, int stages, int pair_width, int site_width) {
    loop->kernels.stages = stages, loop->kernels.pair_width = pair_width, loop->kernels.site_width = site_width;
}

void set_kernel(Loop *loop, int place, Kernel run, const double *numbers, void *const *tables, long work, int slots) {
    std::vector<Loaded> &all = loop->kernels.by_count;
    if ((int)all.size() <= place) all.resize(place + 1);
    all[place] = {run, numbers, tables, work, slots};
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
