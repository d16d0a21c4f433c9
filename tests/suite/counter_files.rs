//! Counter files and options are read as people write them.
