//! Keeps the library off the job's allocator.
//!
//! A program with one thread may have a `malloc` that is not thread-safe. Even glibc's reserves 64 MiB
//! of address space for each thread that calls it, which makes `mlockall` fail. Three kinds of caller
//! would reach that allocator:
//!
//! | caller | where it goes instead |
//! |---|---|
//! | Rust code | [`heap`] |
//! | The standard library, which calls `malloc`, `opendir` and the like by name | [`c_heap`] and [`wrapped`], by the linker's `--wrap` in the controller's `build.rs` |
//! | The dynamic linker and libc, when a thread starts, uses TLS or ends | [`loader`] |

mod c_heap;
pub mod heap;
pub mod loader;
mod wrapped;
