//! Names code that was generated at run time, from the *perf map* that its runtime writes.
//!
//! A perf map is the file `/tmp/perf-PID.map`. Each of its lines is `START SIZE NAME`, with the numbers
//! in hexadecimal. `functions` indexes the lines of one map, and `perf_maps` follows the files.

pub mod functions;
pub mod perf_maps;
