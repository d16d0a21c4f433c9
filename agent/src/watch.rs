//! The control thread's loop: sleep on the board, and bring this agent to the state it asks for.

use std::os::fd::OwnedFd;
use std::time::Duration;

use perftap_common::clock;
use perftap_common::control::{
    self, Activity, Bell, EXIT, Error, Header, Medium, Member, Order, Result, START, STOP, Wanted, exited,
    forward,
};
use perftap_common::recording::directory;
use perftap_common::recording::frame::Ending;
use perftap_common::settings::Settings;

use crate::collect::tree::Tree;
use crate::diagnostics::note;
use crate::kernel::{Kernel, attr, current_tid, seccomp};
use crate::mailbox::{MAILBOX, Request};
use crate::seat::Seat;
use crate::window::{Opening, Window};
use crate::{coverage, handover};

/// A timed window runs its full length from when it opens, unless opening took longer than this.
const OPENING_ALLOWANCE_NS: u64 = 1_000_000_000;

/// A job that ends sooner never waits for the kernel to set up our placeholder event.
const WARM_UP_AFTER_NS: u64 = 50_000_000;

/// How soon we look again while an agent above us measures our process.
const SITTING_OUT_POLL_NS: u64 = 5_000_000;

/// AMD's agent spins, so it takes a command within microseconds unless it is busy with the last.
const FORWARD_PATIENCE: Duration = Duration::from_secs(1);

pub struct Watch<'a> {
    settings: &'a Settings,
    harmless_filters: Option<String>,
    seat: Seat,
    tree: Tree,
    window: Option<Window>,
    /// The last order that we have opened a window for, or failed to.
    attempted: Option<u64>,
    /// The order that was open when we last looked for something to forward.
    forwarded: Option<u64>,
    joined_ns: u64,
    /// When the open order's time is up.
    deadline_ns: Option<u64>,
    next_flush_ns: u64,
    is_sitting_out: bool,
    /// `Some` once it has been tried.
    placeholder: Option<Option<OwnedFd>>,
}

impl<'a> Watch<'a> {
    pub fn new(settings: &'a Settings, seat: Seat) -> Self {
        Self {
            settings,
            // With no launcher to try it, a filter that the program was started under is trusted.
            harmless_filters: settings.harmless_filters.clone().or_else(seccomp::filters),
            tree: Tree::new(seat.slot.process, settings.launch),
            seat,
            window: None,
            attempted: None,
            forwarded: None,
            joined_ns: clock::monotonic_ns(),
            deadline_ns: None,
            next_flush_ns: 0,
            is_sitting_out: false,
            placeholder: None,
        }
    }

    fn kernel(&self) -> &'static dyn Kernel {
        seccomp::kernel(self.harmless_filters.as_deref())
    }

    /// Calls `ready` once the session's present state has been carried out.
    pub fn run(mut self, ready: impl FnOnce()) {
        note!(Info, "joined {}", self.settings.segment);
        if self.settings.starts_at_once
            && self.seat.wanted.last_window.is_none()
            && let Err(error) = self.seat.board.start(&control::Request::default())
        {
            note!(Error, "{error}");
        }
        let mut ready = Some(ready);
        let mut last_error = String::new();
        let farewell = loop {
            let turn = self.turn();
            ready.take().into_iter().for_each(|ready| ready());
            match MAILBOX.next() {
                _ if self.seat.wanted.exit => break None,
                Some(Request::PrepareForExec) => self.prepare_for_exec(),
                Some(request) => break Some(request),
                None => {}
            }
            match turn {
                Ok(header) => {
                    self.seat.board.medium.wait(Bell::Command, header.command_bell, self.time_to_sleep())
                }
                Err(error) => {
                    if std::mem::replace(&mut last_error, error.to_string()) != last_error {
                        note!(Warn, "{error}");
                    }
                    MAILBOX.sleep(self.settings.poll.min(self.settings.flush));
                }
            }
        };
        self.retire(farewell);
    }

    /// Returns the header that we acted on, so that sleeping on its bell misses nothing.
    fn turn(&mut self) -> Result<Header> {
        // Whatever ails the board, the window is still written, and ends on time.
        let timers = self.keep_time();
        let outcome = match self.seat.board.medium.is_unlinked() {
            true => Err(Error::Gone),
            false => self.follow_board(),
        };
        match outcome {
            Err(Error::Gone | Error::Damaged | Error::Version(_)) => {
                self.seat.restore().and_then(|()| self.follow_board())
            }
            outcome => timers.and(outcome),
        }
    }

    fn follow_board(&mut self) -> Result<Header> {
        let header = self.seat.board.header()?;
        // A word that we must refuse does not keep us from obeying the board.
        let promoted = self.seat.board.promote(&header);
        if header.sequence != self.seat.slot.acknowledged || self.is_sitting_out {
            self.seat.wanted = self.seat.board.wanted()?;
            self.converge()?;
        }
        promoted.map(|()| header)
    }

    fn converge(&mut self) -> Result<()> {
        let wanted = self.seat.wanted.clone();
        let mut ended = self.window.take_if(|window| !wanted.is_open(window.order.id));
        if let Some(window) = ended.take_if(|window| wanted.abandonment(window.order.id).is_some()) {
            window.discard();
        }
        ended.iter_mut().for_each(|window| self.end(window, Ending::Stopped, None));
        self.is_sitting_out = false;
        match wanted.order.as_ref() {
            Some(order) if self.attempted != Some(order.id) => {
                // Its rings and breakpoints are needed again.
                drop(ended.take());
                self.open(order)?;
            }
            Some(_) => {}
            None => self.deadline_ns = None,
        }
        self.forward(&wanted)?;
        // Another agent may be measuring for us.
        let is_measuring =
            self.window.is_some() || (wanted.order.is_some() && self.seat.slot.failure.is_none());
        self.seat.slot.activity = if is_measuring { Activity::Measuring } else { Activity::Idle };
        self.seat.slot.acknowledged = wanted.sequence;
        // After `exit`, leaving is the answer.
        if wanted.exit { Ok(()) } else { self.seat.answer() }
    }

    /// Sends the change of state on to AMD's agent, whoever or whatever has caused it.
    fn forward(&mut self, wanted: &Wanted) -> Result<()> {
        let open = wanted.order.as_ref().map(|order| order.id);
        let was_open = std::mem::replace(&mut self.forwarded, open);
        let Some(segment) = self.settings.forward.as_ref().filter(|_| open != was_open || wanted.exit) else {
            return Ok(());
        };
        if self.seat.is_first_among(&self.seat.board.members()?) {
            // A window that was open before this thread came has been forwarded already.
            let start = open.filter(|id| *id >= self.joined_ns).map(|_| START);
            let mut commands =
                [was_open.map(|_| STOP), start, wanted.exit.then_some(EXIT)].into_iter().flatten();
            let outcome = commands.try_for_each(|command| forward::send(segment, command, FORWARD_PATIENCE));
            self.seat.slot.note_forwarding(outcome.inspect_err(|why| note!(Warn, "{why}")));
        }
        Ok(())
    }

    fn open(&mut self, order: &Order) -> Result<()> {
        let me = self.seat.slot.process;
        let mut others = self.seat.board.members()?;
        others.retain(|member| member.is_live() && member.slot.process != me);
        let joined_late = order.id < self.joined_ns;
        self.deadline_ns = order.duration_ns.map(|duration| order.id.saturating_add(duration));
        let were_there = || others.iter().filter(|member| member.slot.joined_ns <= order.id);
        if order.spec.cpus.is_some()
            && (order.id < self.seat.slot.joined_ns || !self.seat.is_first_among(were_there()))
        {
            (self.attempted, self.seat.slot.failure) = (Some(order.id), None);
            return Ok(());
        }
        // We may have inherited the events of an agent above us, and nothing may count twice.
        if order.id < self.seat.slot.joined_ns && coverage::is_covered_by(&others, me, self.settings.launch) {
            self.is_sitting_out = true;
            return Ok(());
        }
        self.attempted = Some(order.id);
        self.seat.slot.failure = None;
        let mut tree = self.tree.clone();
        tree.foreign = were_there().map(|member| member.slot.process).collect();
        let opening = Opening {
            kernel: self.kernel(),
            tree,
            order,
            session: &self.seat.wanted.session.name,
            directory: &self.seat.output,
            slot: &self.seat.slot,
            joined_late,
        };
        match Window::open(opening) {
            Ok(window) => {
                note!(Info, "opened window {}", order.window);
                let delay = if joined_late {
                    0
                } else {
                    window.start_ns.saturating_sub(order.id).min(OPENING_ALLOWANCE_NS)
                };
                self.deadline_ns = self.deadline_ns.map(|deadline| deadline.saturating_add(delay));
                self.next_flush_ns = window.start_ns + clock::nanos(self.settings.flush);
                self.window = Some(window);
            }
            Err(why) => {
                note!(Error, "{why}");
                self.seat.slot.fail(order.window, why.clone());
                // All or nothing, unless the others have been measuring for a while.
                if !joined_late || others.is_empty() {
                    self.seat.board.abandon(order.id, &why)?;
                }
            }
        }
        Ok(())
    }

    fn end(&mut self, window: &mut Window, ending: Ending, caveat: Option<&str>) {
        note!(Info, "window {}: {ending:?}", window.order.window);
        if let Err(error) = window.end(ending, caveat) {
            let why = directory::explain(&self.seat.output, &error);
            note!(Error, "{why}");
            self.seat.slot.fail(window.order.window, why);
        }
    }

    fn keep_time(&mut self) -> Result<()> {
        let now_ns = clock::monotonic_ns();
        if self.deadline_ns.is_some_and(|deadline| now_ns >= deadline) {
            let mut ended = self.window.take();
            ended.iter_mut().for_each(|window| self.end(window, Ending::Stopped, None));
            if let Some(order) = &self.seat.wanted.order {
                self.seat.board.stop(Some(order.id))?;
            }
            self.deadline_ns = None;
        }
        if let Some(window) = self.window.as_mut().filter(|_| now_ns >= self.next_flush_ns) {
            self.next_flush_ns = now_ns + clock::nanos(self.settings.flush);
            if let Err(error) = window.flush() {
                note!(Debug, "cannot flush, and will try again: {error}");
            }
        }
        if self.placeholder.is_none() && now_ns >= self.joined_ns + WARM_UP_AFTER_NS {
            self.placeholder = Some(self.kernel().open_event(&attr::placeholder(), current_tid(), None).ok());
        }
        Ok(())
    }

    fn time_to_sleep(&self) -> Duration {
        let now_ns = clock::monotonic_ns();
        let timers = [
            self.deadline_ns,
            self.window.as_ref().map(|_| self.next_flush_ns),
            self.is_sitting_out.then_some(now_ns + SITTING_OUT_POLL_NS),
        ];
        let waits = timers.into_iter().flatten().map(|at| Duration::from_nanos(at.saturating_sub(now_ns)));
        waits.fold(self.settings.poll, Duration::min)
    }

    /// If the `exec` fails, nothing needs undoing: the window simply goes on in the same file.
    fn prepare_for_exec(&mut self) {
        if let Some(mut window) = self.window.take() {
            self.end(&mut window, Ending::Suspended, None);
            self.window = Some(window);
        }
        self.announce_absence();
        MAILBOX.done(Request::PrepareForExec);
    }

    fn announce_absence(&self) {
        if let Err(error) = self.seat.announce_absence() {
            note!(Warn, "{error}");
        }
    }

    /// `farewell` is what the job asked for, or `None` after the exit command.
    fn retire(mut self, farewell: Option<Request>) {
        let (ending, caveat) = match farewell {
            Some(Request::EndWithJob) => (Ending::JobEnded, None),
            Some(Request::StepAside) => (Ending::Suspended, None),
            Some(_) => (Ending::Stopped, Some("the job ended its agent while the window was open")),
            None => (Ending::Stopped, None),
        };
        let was_measuring =
            self.window.take().map(|mut window| self.end(&mut window, ending, caveat)).is_some();
        match farewell {
            Some(Request::StepAside) => return self.announce_absence(),
            Some(Request::EndWithJob) if was_measuring && !self.seat.slot.outside => self.hand_over(),
            Some(_) => {}
            None => {
                exited::sweep();
                if let Err(error) = exited::mark(&self.settings.segment, self.seat.slot.process) {
                    note!(
                        Warn,
                        "cannot mark the exit, so a child of the job may begin the session anew: {error}"
                    );
                }
            }
        }
        note!(Info, "leaving {}", self.settings.segment);
        self.seat.leave();
    }

    fn hand_over(&mut self) {
        if handover::expects_heir(&self.tree) {
            self.seat.slot.activity = Activity::Leaving;
            let members = || self.seat.board.members().unwrap_or_default();
            if self.seat.answer().is_ok() {
                handover::wait_for_heir(&self.tree, || members().iter().any(Member::is_serving));
            }
        }
    }
}
