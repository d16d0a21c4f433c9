//! The functions of libc that the library interposes on. Each behaves as libc's does, and has its contract.

mod exec;
mod mlockall;
mod namespaces;
pub mod next;
mod privileges;
mod process;
