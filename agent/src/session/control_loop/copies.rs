//! Fits the copying of sampled modules' symbols between the control thread's other work.

use perftap_common::clock;

use super::Watch;
use crate::record::window::Window;
use crate::record::writer::Copier;

/// A job that ends sooner never pays for having its libraries held.
const HOLD_LIBRARIES_AFTER_NS: u64 = 50_000_000;

/// No step begins this close to the end of a timed window, which it would delay.
const DEADLINE_MARGIN_NS: u64 = 20_000_000;

/// Has the modules of a file that is complete copied. The first step comes before the answer, so
/// that a script which goes on to move the recording finds small ones there already.
pub(super) fn copy_last(copier: &mut Copier, window: &mut Window) {
    window.queue_module_copies(copier);
    copier.step();
}

impl Watch<'_> {
    /// Takes a step, if one is due.
    pub(super) fn copy_modules(&mut self) {
        let now_ns = clock::monotonic_ns();
        if now_ns >= self.joined_ns + HOLD_LIBRARIES_AFTER_NS {
            let window = self.seat.wanted.last_window;
            self.copier.hold_libraries(self.seat.slot.shown_process().pid, window);
        }
        if let Some(window) = &mut self.window {
            window.queue_module_copies(&mut self.copier);
        }
        if self.copies_due_ns().is_some_and(|due_ns| due_ns <= now_ns) {
            self.copier.step();
        }
    }

    /// `None` also while a window is about to begin or end at a given instant.
    pub(super) fn copies_due_ns(&self) -> Option<u64> {
        let due_ns = self.copier.due_ns().filter(|_| self.held.is_none())?;
        let is_near = |deadline_ns| clock::monotonic_ns() + DEADLINE_MARGIN_NS >= deadline_ns;
        (!self.deadline_ns.is_some_and(is_near)).then_some(due_ns)
    }
}
