//! Names code that was generated at run time, from the *perf map* or the *jitdump* that its runtime writes.
//!
//! `functions` indexes the lines of one perf map, `map_place` finds its file, and `perf_maps` follows the
//! files. An address that no map has yet waits in `unnamed`. `names` joins these.

pub mod functions;
mod map_place;
mod names;
mod perf_maps;
mod unnamed;

pub use names::{JitCode, SampledAddress};
