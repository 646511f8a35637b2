"""One reader for each family of files.

A reader takes a path and the options, and yields each frame with its first line's number, if it has one.
Frames are as the file has them: in its units, with the labels under its own keys in `info` and `arrays`.
Units that the file states go into `info` too, as `energy_unit`, `length_unit` or `<key>_unit`.
"""
