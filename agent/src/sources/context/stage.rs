//! The interface by which a source adds stack frames that native unwinding cannot find, such as those of
//! an interpreter.

use std::sync::Arc;

use crate::code::CodeMap;
use crate::code::interner::Interner;
use crate::perf::record::Task;
use crate::perf::rings::ItemOrigin;
use crate::unwind::UserFrame;

/// A step that runs on every stack, of any source, after it is unwound and before it is interned.
pub trait StackStage: Send {
    /// Adds stack frames to `stack`, or replaces some.
    fn amend(&mut self, stack: &mut UnwoundStack<'_>);

    /// Forgets any location numbers that the stage has kept, because the tables have started anew.
    fn forget_locations(&mut self) {}
}

/// A stack that has just been unwound, with what a stage needs in order to change it.
pub struct UnwoundStack<'a> {
    pub task: Task,
    pub origin: &'a ItemOrigin,
    /// The stack frames as numbers of locations, innermost first.
    pub locations: &'a mut Vec<u32>,
    /// The frames that the unwinder has found. Until a stage changes `locations`, these are its last entries.
    pub user_frames: &'a [UserFrame],
    /// The name that the job's runtime has for the thread, if a stage knows one.
    pub thread_name: &'a mut Option<Arc<str>>,
    /// Whether the stack reaches the thread's root.
    pub is_whole: &'a mut bool,
    /// The code that the job has mapped, for finding the location of an address.
    pub code: &'a mut CodeMap,
    /// The recording's tables, which give a new location its number.
    pub tables: &'a mut Interner,
}
