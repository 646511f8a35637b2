"""One reader for each family of files. To add one, write its file here and a line in `table.FORMATS`.

A reader is `read(path, options)`. It yields `(atoms, line)` for each frame, one at a time: a new `Atoms`, and
the number of its first line or None. It converts nothing and attaches no calculator:

- The labels go into `atoms.info["energy"]`, `atoms.arrays["forces"]` (atoms, 3), and `atoms.info["stress"]`
  or `["virial"]` (six or nine numbers, with ASE's sign). All are optional, and in the file's units.
- Units that the file states go into `info`, as `energy_unit`, `length_unit` or `<key>_unit`. Without them,
  the user's options apply, or else eV and Å. `options.require_units` refuses to assume that.
- Bad content raises `InputError` or any `ValueError`. The file's name is put before its message, and within
  `errors_at(place_of(path, index, line))` the frame's too.

`common` opens compressed files (`open_text`, `rows_of`), cuts them into frames (`read_blocks`), and reads
numbers and elements (`reals`, `atomic_number`, `numbers_of_types`). `n2p2` is a short example. The output of
an electronic-structure program, whose steps may have failed, is read by a `programs.log.Program` instead.
"""
