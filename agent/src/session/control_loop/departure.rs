//! What the control loop does when its process ends or calls `exec`, and when the agent retires.

use perftap_common::control::exited;
use perftap_common::recording::frame::Ending;

use super::Watch;
use super::trigger_state::Vigil;
use crate::kernel::{Linux, seccomp};
use crate::runtime::diagnostics::note;
use crate::runtime::mailbox::{MAILBOX, Request};

impl Watch<'_> {
    pub(super) fn note_survivor(&mut self) {
        self.seat.slot.survivor = self.tree.survivor(&Linux);
        if let Err(error) = self.seat.answer() {
            note!(Warn, "{error}");
        }
        MAILBOX.done(Request::NoteSurvivor);
    }

    /// If the `exec` fails, nothing needs undoing: the window simply goes on in the same file.
    pub(super) fn prepare_for_exec(&mut self) {
        if let Some(mut window) = self.window.take() {
            self.end(&mut window, Ending::Suspended, None);
            self.window = Some(window);
        }
        self.copier.finish();
        self.announce_absence();
        MAILBOX.await_exec();
    }

    fn announce_absence(&mut self) {
        if let Err(error) = self.seat.announce_absence() {
            note!(Warn, "{error}");
        }
    }

    /// Returns whether an outside agent has taken our slot, for the processes that outlive ours.
    fn hand_over(&mut self) -> bool {
        let Some(successor) = &self.successor else { return false };
        // A seccomp filter that the job has added may kill it for starting a process.
        if seccomp::filters().is_some_and(|filters| Some(filters) != self.harmless_filters) {
            return false;
        }
        // The successor needs the flight recorder's rings and breakpoints, and the address for regions.
        (self.vigil, self.desk) = (Vigil::default(), None);
        successor.take_over(&mut self.seat, &self.tree)
    }

    /// `farewell` is what the job asked for, or `None` after the exit command.
    pub(super) fn retire(&mut self, farewell: Option<Request>) {
        let (ending, caveat) = match farewell {
            Some(Request::EndWithJob) => (Ending::JobEnded, None),
            Some(Request::StepAside) => (Ending::Suspended, None),
            Some(_) => (Ending::Stopped, Some("the job ended its agent while the window was open")),
            None => (Ending::Stopped, None),
        };
        if let Some(mut window) = self.window.take() {
            self.end(&mut window, ending, caveat);
        }
        self.held = None;
        if let Err(error) = self.remove_old_windows(true) {
            note!(Warn, "{error}");
        }
        // This comes before the copying, since an open window is interrupted until the successor has it.
        let is_handed_over = farewell == Some(Request::EndWithJob) && self.hand_over();
        self.copier.finish();
        match farewell {
            Some(Request::StepAside) => return self.announce_absence(),
            Some(_) if is_handed_over => return,
            Some(_) => {}
            None => {
                exited::sweep();
                // An orphan does not have the root among its ancestors, so it needs a mark of its own.
                for process in self.tree.roots(&Linux).into_iter().filter(|process| process.is_running()) {
                    if let Err(error) = exited::mark(&self.settings.segment, process) {
                        note!(
                            Warn,
                            "cannot mark the exit, so a child of the job may begin the session anew: {error}"
                        );
                    }
                }
            }
        }
        note!(Info, "leaving {}", self.settings.segment);
        self.seat.leave();
    }
}
