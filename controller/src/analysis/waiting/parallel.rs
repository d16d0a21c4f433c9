//! Finds the stacks in which a thread waits for other ranks or threads, whether it spins or sleeps there.

use super::libraries::{self, ParallelLibrary};
use crate::analysis::model::{FrameView, StackTables};

/// Which of these is on the stack of a wait for a future depends on what the compiler has inlined.
const CONDITION_WAITS: [&str; 3] = ["Future::wait", "condition_variable::wait", "pthread_cond_"];

/// The call of a parallel library that a stack is waiting in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParallelWait<'a> {
    pub library: ParallelLibrary,
    pub name: &'a str,
}

/// Follows a stack from its root.
#[derive(Clone, Copy, Default)]
pub struct WaitFinder<'a> {
    pub wait: Option<ParallelWait<'a>>,
    /// Whether `wait` has the name of a call of MPI's C interface, which is better than that of Fortran's wrapper.
    has_standard_name: bool,
    /// Whether the stack is in the part of DistributedDataParallel that waits for the gradients.
    is_in_reducer: bool,
}

impl<'a> WaitFinder<'a> {
    /// Goes one frame inward. Returns whether the wait is now named after that frame.
    pub fn enter(&mut self, frame: &FrameView<'a>) -> bool {
        let current = self.wait.map(|wait| wait.library);
        if let Some(name) = libraries::mpi_call(frame).filter(|_| !self.has_standard_name) {
            (self.wait, self.has_standard_name) =
                (Some(ParallelWait { library: ParallelLibrary::Mpi, name }), true);
            return true;
        }
        if current.is_some_and(|library| library != ParallelLibrary::OpenMp) {
            return false;
        }
        self.is_in_reducer |= frame.name.starts_with("c10d::Reducer::");
        if self.is_in_reducer && CONDITION_WAITS.iter().any(|part| frame.name.contains(part)) {
            self.wait =
                Some(ParallelWait { library: ParallelLibrary::Collectives, name: "DistributedDataParallel" });
            return true;
        }
        let library = libraries::parallel_library(frame);
        if library == current || (library.is_none() && libraries::is_system(frame)) {
            return false;
        }
        let name = match library {
            Some(ParallelLibrary::OpenMp) => "OpenMP",
            _ if frame.is_named() => frame.bare_name(),
            _ => frame.module,
        };
        self.wait = library.map(|library| ParallelWait { library, name });
        library.is_some()
    }
}

/// Returns what the stack of each node of the call tree is waiting in.
pub fn by_node(tables: &StackTables) -> Vec<Option<ParallelWait<'_>>> {
    let mut finders: Vec<WaitFinder<'_>> = Vec::with_capacity(tables.nodes.len());
    for node in &tables.nodes {
        let mut finder = finders.get(node.caller as usize).copied().unwrap_or_default();
        let location = &tables.locations[node.location as usize];
        for frame in tables.views_at(location).rev().filter(|_| !location.is_unwind_mark()) {
            finder.enter(&frame);
        }
        finders.push(finder);
    }
    finders.into_iter().map(|finder| finder.wait).collect()
}
