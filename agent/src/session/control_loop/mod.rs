//! The control thread's loop: sleep on the board, and bring this agent to the state it asks for.

mod copies;
mod departure;
mod launcher;
mod orders;
mod retention;
pub mod trigger_state;

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use perftap_common::clock;
use perftap_common::control::{
    self, Activity, Begins, EXIT, Error, Header, Member, Result, START, STOP, Wanted, forward,
};
use perftap_common::recording::directory;
use perftap_common::recording::frame::Ending;
use perftap_common::settings::Settings;

use super::handover::Successor;
use super::main_thread::{self, MainThread};
use super::membership::Seat;
use crate::kernel::{Kernel, attr, current_tid, seccomp};
use crate::proc::tree::Tree;
use crate::record::window::Window;
use crate::record::writer::Copier;
use crate::runtime::diagnostics::note;
use crate::runtime::mailbox::{MAILBOX, Request};
use crate::runtime::{isolation, memory, panics};
use crate::sources::regions::server::{self, Desk};
use launcher::LauncherSearch;
use orders::{GET_SET_NS, Held};
use retention::Fired;
use trigger_state::Vigil;

/// A job that ends sooner never waits for the kernel to set up our placeholder event.
const WARM_UP_AFTER_NS: u64 = 50_000_000;

/// How soon we look again while an agent above us measures our process, and may be about to
/// end. A launcher outlives its ranks.
const SITTING_OUT_POLL_NS: u64 = 5_000_000;

/// AMD's agent spins, so it takes a command within microseconds unless it is busy with the last.
const FORWARD_PATIENCE: Duration = Duration::from_secs(1);

/// A job whose main thread has ended unseen lives on for at most this long, however seldom we poll.
const MAIN_THREAD_POLL_NS: u64 = 1_000_000_000;

const OUT_OF_MEMORY: &str = "the agent could get no more memory in the job, and ended the window at its last flush; \
                             raise `ulimit -v`, or launch the job with --outside";

pub struct Watch<'a> {
    settings: &'a Settings,
    harmless_filters: Option<String>,
    seat: Seat,
    tree: Tree,
    successor: Option<Successor>,
    /// `None` for an outside agent.
    main_thread: Option<&'a MainThread>,
    window: Option<Window>,
    /// One that has ended in this turn. Closing its events takes time, so that follows the answer.
    spent: Option<Window>,
    held: Option<Held>,
    vigil: Vigil,
    copier: Copier,
    fired: Vec<Fired>,
    launcher_search: LauncherSearch,
    last_snapshot_id: u64,
    /// The agent above us that measures our process for now.
    under: Option<Member>,
    /// The last order that we have opened a window for, or failed to.
    attempted: Option<u64>,
    /// The order that was open when we last looked for something to forward.
    forwarded: Option<u64>,
    joined_ns: u64,
    /// When the open order's time is up.
    deadline_ns: Option<u64>,
    next_flush_ns: u64,
    regions: server::Shared,
    /// `Some` once it has been tried.
    desk: Option<Option<Desk>>,
    /// `Some` once it has been tried.
    placeholder: Option<Option<OwnedFd>>,
}

impl<'a> Watch<'a> {
    pub fn new(
        settings: &'a Settings,
        seat: Seat,
        tree: Tree,
        successor: Option<Successor>,
        main_thread: Option<&'a MainThread>,
    ) -> Self {
        Self {
            settings,
            // With no launcher to try it, a filter that the program was started under is trusted.
            harmless_filters: settings.harmless_filters.clone().or_else(seccomp::filters),
            tree,
            successor,
            main_thread,
            seat,
            window: None,
            spent: None,
            held: None,
            vigil: Vigil::default(),
            copier: Copier::default(),
            fired: Vec::new(),
            launcher_search: LauncherSearch::default(),
            last_snapshot_id: 0,
            under: None,
            attempted: None,
            forwarded: None,
            joined_ns: clock::monotonic_ns(),
            deadline_ns: None,
            next_flush_ns: 0,
            regions: server::Shared::default(),
            desk: None,
            placeholder: None,
        }
    }

    fn kernel(&self) -> &'static dyn Kernel {
        seccomp::kernel(self.harmless_filters.as_deref())
    }

    /// Calls `ready` once the session's present state has been carried out.
    pub fn run(mut self, ready: impl FnOnce()) {
        if panics::catch(|| self.serve(ready)) != Some(true)
            && let Some(panic) = panics::first()
        {
            // A window says why it has ended as it is dropped. The slot stays, for `status` to show.
            self.window = None;
            self.seat.slot.set_panic(panic);
            let _ = self.seat.answer();
        }
    }

    /// Returns false, without retiring, if another of the agent's threads has panicked.
    fn serve(&mut self, ready: impl FnOnce()) -> bool {
        note!(Info, "joined {}", self.settings.segment);
        if self.settings.starts_at_once
            && self.seat.wanted.last_window.is_none()
            && let Err(error) = self.seat.board.start(&control::Request::default())
        {
            note!(Error, "{error}");
        }
        if let Err(error) = self.tell_launchers() {
            note!(Warn, "{error}");
        }
        let mut ready = Some(ready);
        let mut last_error = String::new();
        let farewell = loop {
            let turn = self.turn();
            self.spent = None;
            if panics::first().is_some() {
                return false;
            }
            if let Some(ready) = ready.take() {
                ready();
            }
            self.copy_modules();
            match MAILBOX.next() {
                _ if self.seat.wanted.exit => break None,
                Some(Request::PrepareForExec) => {
                    self.prepare_for_exec();
                    continue;
                }
                Some(Request::Resume) => MAILBOX.done(Request::Resume),
                Some(Request::NoteSurvivor) => self.note_survivor(),
                Some(request) => break Some(request),
                None if self.main_thread.is_some_and(MainThread::has_ended) => {
                    break Some(if main_thread::has_job_threads() {
                        Request::Leave
                    } else {
                        Request::EndWithJob
                    });
                }
                None => {}
            }
            match turn {
                Ok(header) => self.seat.board.wait_for_command(&header, self.time_to_sleep()),
                Err(error) => {
                    if std::mem::replace(&mut last_error, error.to_string()) != last_error {
                        note!(Warn, "{error}");
                    }
                    MAILBOX.sleep(self.settings.poll.min(self.settings.flush));
                }
            }
        };
        self.retire(farewell);
        true
    }

    /// Returns the header that we acted on, so that sleeping on its bell misses nothing.
    fn turn(&mut self) -> Result<Header> {
        // Whatever ails the board, the window is still written, and ends on time.
        let is_tripped = self.regions.lock().is_tripped;
        let timers = self.keep_time(is_tripped);
        let outcome = match self.seat.board.is_unlinked() {
            true => Err(Error::Gone),
            false => self.follow_board(),
        };
        if is_tripped {
            self.regions.lock().is_tripped = false;
        }
        match outcome {
            Err(Error::Gone | Error::Damaged | Error::Version(_)) => {
                self.seat.restore().and_then(|()| self.follow_board())
            }
            outcome => timers.and(outcome),
        }
    }

    fn follow_board(&mut self) -> Result<Header> {
        let header = self.seat.board.header()?;
        if header.wants_region_servers && self.desk.is_none() {
            self.open_desk();
        }
        self.give_up_rank_if_launcher(&header)?;
        // A word that we must refuse does not keep us from obeying the board.
        let promoted = self.seat.board.import_bare_command(&header);
        if header.sequence != self.seat.slot.acknowledged || self.has_lost_cover()? {
            self.seat.wanted = self.seat.board.wanted()?;
            self.converge()?;
        } else {
            self.remove_old_windows(false)?;
        }
        promoted.map(|()| header)
    }

    fn has_lost_cover(&self) -> Result<bool> {
        let Some(Member { index, slot: above, .. }) = &self.under else { return Ok(false) };
        let member = self.seat.board.member_if(*index, |slot| slot.process == above.process)?;
        Ok(!member.is_some_and(|member| member.is_serving()))
    }

    fn open_desk(&mut self) {
        let desk = Desk::open(&self.seat.slot, self.settings.launch, &self.regions);
        let desk =
            self.desk.insert(desk.inspect_err(|error| note!(Error, "regions cannot reach us: {error}")).ok());
        let open = self.window.iter().map(|window| &window.measurement);
        if let (Some(held), Some(desk)) = (&self.held, &desk) {
            held.measurement.exclude_thread(desk.thread());
        }
        let measurements = open.chain(self.vigil.measurement());
        measurements.zip(desk).for_each(|(measurement, desk)| measurement.exclude_thread(desk.thread()));
    }

    fn converge(&mut self) -> Result<()> {
        let wanted = self.seat.wanted.clone();
        match self.window.take_if(|window| !wanted.has_order(window.order.id)) {
            Some(window) if wanted.why_abandoned(window.order.id).is_some() => window.discard(),
            Some(window) => self.stop(window),
            None => {}
        }
        self.held.take_if(|held| !wanted.has_order(held.order_id));
        self.wind_down_vigil();
        self.remove_old_windows(false)?;
        (self.under, self.deadline_ns) = (None, self.deadline_ns.filter(|_| self.window.is_some()));
        // Its rings and breakpoints are needed again.
        self.spent.take_if(|_| wanted.order.is_some() || wanted.schedule.is_some());
        if let Some(order) = wanted.order.as_ref().filter(|_| self.window.is_none())
            && !self.carry_out(order)?
        {
            // The answer waits for the instant too.
            return Ok(());
        }
        self.take_up_vigil()?;
        self.lay_tripwire();
        self.forward(&wanted)?;
        if self.retention_due_ns().is_some() {
            return Ok(());
        }
        self.seat.slot.is_sitting_out =
            self.under.is_some() && (wanted.order.is_some() || wanted.is_recording());
        // Another agent may be measuring for us.
        self.seat.slot.activity = match (&wanted.order, &self.seat.slot.failure) {
            (Some(order), None) if order.begins_ns().is_none() => Activity::Armed,
            (Some(_), None) => Activity::Measuring,
            _ if self.window.is_some() => Activity::Measuring,
            _ if wanted.schedule.is_some() => Activity::Waiting,
            _ => Activity::Idle,
        };
        self.seat.slot.acknowledged = wanted.sequence;
        // After `exit`, leaving is the answer.
        let answered = if wanted.exit { Ok(()) } else { self.seat.answer() };
        self.window.iter().for_each(|window| window.measurement.finish_start());
        answered
    }

    /// Sends the change of state on to AMD's agent, whoever or whatever has caused it.
    fn forward(&mut self, wanted: &Wanted) -> Result<()> {
        let open = wanted.begun().map(|order| order.id);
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
            self.seat.slot.set_forward_error(
                outcome.inspect_err(|why| note!(Warn, "{why}")).err().map(|why| why.to_string()),
            );
        }
        Ok(())
    }

    fn stop(&mut self, mut window: Window) {
        self.end(&mut window, Ending::Stopped, None);
        self.spent = Some(window);
    }

    fn end(&mut self, window: &mut Window, ending: Ending, caveat: Option<&str>) {
        note!(Info, "window {}: {ending:?}", window.order.window);
        if let Err(error) = window.end(ending, caveat) {
            let why = directory::explain(&self.seat.output, &error);
            note!(Error, "{why}");
            self.seat.slot.set_failure(window.order.window, why);
        }
        copies::copy_last(&mut self.copier, window);
    }

    fn keep_time(&mut self, is_tripped: bool) -> Result<()> {
        let now_ns = clock::monotonic_ns();
        if memory::HAS_RUN_OUT.swap(false, Relaxed)
            && let Some(mut window) = self.window.take()
        {
            // The drain thread may be waiting for memory, so the window is dropped only after the answer.
            window.abort(OUT_OF_MEMORY.into());
            self.seat.slot.set_failure(window.order.window, OUT_OF_MEMORY.into());
            self.seat.answer()?;
        }
        if self.deadline_ns.is_some_and(|deadline| now_ns >= deadline) {
            self.window.take().into_iter().for_each(|window| self.stop(window));
            if let Some(order) = &self.seat.wanted.order {
                self.seat.board.stop(Some(order.id))?;
            }
            self.deadline_ns = None;
        }
        let is_flush_time = now_ns >= self.next_flush_ns;
        if is_flush_time {
            self.next_flush_ns = now_ns + clock::nanos(self.settings.flush);
            if let Some(Err(error)) = self.window.as_mut().map(Window::flush) {
                note!(Debug, "cannot flush, and will try again: {error}");
            }
        }
        if self.placeholder.is_none() && now_ns >= self.joined_ns + WARM_UP_AFTER_NS {
            self.placeholder = Some(self.kernel().open_event(&attr::placeholder(), current_tid(), None).ok());
            // A filter may kill for a call that it does not expect.
            if seccomp::filters().is_none() {
                isolation::take_short_turns();
            }
        }
        self.keep_armed()?;
        self.keep_vigil(now_ns, is_flush_time, is_tripped)
    }

    fn time_to_sleep(&self) -> Duration {
        let now_ns = clock::monotonic_ns();
        let timers = [
            self.deadline_ns,
            (self.window.is_some() || self.vigil.measurement().is_some()).then_some(self.next_flush_ns),
            (self.seat.slot.is_sitting_out && self.seat.slot.rank.is_none())
                .then_some(now_ns + SITTING_OUT_POLL_NS),
            self.seat.wanted.order.as_ref().filter(|_| self.held.is_some()).and_then(|order| {
                match order.begins {
                    Begins::At(at_ns) => Some(at_ns.saturating_sub(GET_SET_NS)),
                    Begins::Held { until_ns } => until_ns,
                    Begins::Now(_) => None,
                }
            }),
            self.vigil_due_ns(),
            self.copies_due_ns(),
            self.retention_due_ns(),
            self.main_thread.map(|_| now_ns + MAIN_THREAD_POLL_NS),
        ];
        let waits = timers.into_iter().flatten().map(|at| Duration::from_nanos(at.saturating_sub(now_ns)));
        waits.fold(self.settings.poll, Duration::min)
    }
}
