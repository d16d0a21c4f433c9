//! The control thread's loop. Each iteration gives the state machine its events, does some background
//! work, serves a request from the job, and sleeps until a command or the next timer.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use perftap_common::clock;
use perftap_common::control::{self, Error, Header, Result, ScheduleKind, exited};
use perftap_common::settings::Settings;

use super::executor::AgentExecutor;
use super::launcher::{self, LauncherDetector};
use super::renewal::RenewalTimer;
use super::warm_up::WarmUp;
use crate::kernel::{Linux, seccomp};
use crate::proc::tree::ProcessTree;
use crate::runtime::diagnostics::note;
use crate::runtime::mailbox::{MAILBOX, Request};
use crate::runtime::{memory, panics};
use crate::session::handover::Successor;
use crate::session::main_thread::{self, MainThread};
use crate::session::membership::Membership;
use crate::session::state_machine::{AgentMachine, Config, Departure, Event, Executor, dispatch};

/// A job whose main thread has ended unseen lives on for at most this long, whatever the poll interval.
const MAIN_THREAD_POLL_INTERVAL_NS: u64 = 1_000_000_000;

/// An idle agent goes through its whole loop this often, which also looks for the main thread's end.
const IDLE_CHECK_INTERVAL_NS: u64 = MAIN_THREAD_POLL_INTERVAL_NS;

/// A job that ends sooner than this never pays for having its libraries held open.
const HOLD_LIBRARIES_DELAY_NS: u64 = 50_000_000;

pub struct ControlLoop<'a> {
    settings: &'a Settings,
    machine: AgentMachine,
    executor: AgentExecutor<'a>,
    launcher_detector: LauncherDetector,
    renewal_timer: RenewalTimer,
    warm_up: WarmUp,
    successor: Option<Successor>,
    /// This is `None` for an outside agent.
    main_thread: Option<&'a MainThread>,
    started_ns: u64,
}

impl<'a> ControlLoop<'a> {
    pub fn new(
        settings: &'a Settings,
        membership: Membership,
        tree: ProcessTree,
        successor: Option<Successor>,
        main_thread: Option<&'a MainThread>,
    ) -> Self {
        let executor = AgentExecutor::new(settings, membership, tree);
        let started_ns = clock::monotonic_ns();
        Self {
            settings,
            machine: AgentMachine::new(Config {
                started_ns,
                flush_interval_ns: clock::nanos(settings.flush),
                forwards: settings.forward.is_some(),
            }),
            executor,
            launcher_detector: LauncherDetector::default(),
            renewal_timer: RenewalTimer::default(),
            warm_up: WarmUp::after(started_ns),
            successor,
            main_thread,
            started_ns,
        }
    }

    /// Runs until the agent ends. It calls `on_ready` once the session's current state has been carried out.
    pub fn run(mut self, on_ready: impl FnOnce()) {
        let has_left = panics::catch(|| {
            self.announce_arrival();
            let Some(departure) = self.serve(on_ready) else { return false };
            self.leave(departure);
            true
        });
        if has_left != Some(true)
            && let Some(panic) = panics::first()
        {
            self.executor.report_panic(panic);
        }
    }

    fn announce_arrival(&self) {
        let membership = &self.executor.membership;
        note!(Info, "joined {}", self.settings.segment);
        if self.settings.starts_at_once
            && membership.wanted.last_window.is_none()
            && let Err(error) = membership.board.start(&control::StartRequest::default())
        {
            note!(Error, "{error}");
        }
        if let Err(error) = launcher::announce_if_nested(membership) {
            note!(Warn, "{error}");
        }
    }

    /// Returns why the agent is to leave, or `None` if another of its threads has panicked.
    fn serve(&mut self, on_ready: impl FnOnce()) -> Option<Departure> {
        let mut on_ready = Some(on_ready);
        let mut last_error = String::new();
        loop {
            let outcome = self.send_events();
            self.executor.measurements.close_ended_window();
            if panics::first().is_some() {
                return None;
            }
            if let Some(on_ready) = on_ready.take() {
                on_ready();
            }
            self.renewal_timer.tick(&mut self.executor);
            self.copy_modules();
            if self.executor.membership.wanted.exit {
                return Some(Departure::ExitCommand);
            }
            match MAILBOX.next() {
                Some(Request::EndWithJob) => return Some(Departure::JobEnded),
                Some(Request::Leave) => return Some(Departure::Dismissed),
                Some(Request::EndForRestart) => return Some(Departure::Restart),
                Some(Request::PrepareForExec) => {
                    self.prepare_for_exec();
                    continue;
                }
                Some(Request::Resume) => MAILBOX.done(Request::Resume),
                Some(Request::NoteSurvivor) => self.publish_survivor(),
                None if self.main_thread.is_some_and(MainThread::has_ended) => {
                    let job_goes_on = main_thread::has_job_threads();
                    return Some(if job_goes_on { Departure::Dismissed } else { Departure::JobEnded });
                }
                None => {}
            }
            match outcome {
                Ok(header) if self.is_idle(&header) => self.poll_command_word(&header),
                Ok(header) => {
                    self.executor.membership.board.wait_for_command(&header, self.time_to_sleep());
                }
                Err(error) => {
                    let message = error.to_string();
                    if message != last_error {
                        note!(Warn, "{message}");
                        last_error = message;
                    }
                    MAILBOX.sleep(self.settings.poll.min(self.settings.flush));
                }
            }
        }
    }

    fn dispatch(&mut self, event: Event) -> Result<()> {
        dispatch(&mut self.machine, &mut self.executor, event)
    }

    /// Sends the events of one iteration. Returns the header that was acted on, so that a sleep on it
    /// misses no later command.
    fn send_events(&mut self) -> Result<Header> {
        let is_region_reached = self.executor.registries.regions.lock().has_entry_trigger_fired();
        // The timers run first, so that a window is written and ends on time even if the board has failed.
        let timers = self.run_timers(is_region_reached);
        let is_unlinked = self.executor.membership.board.is_unlinked();
        let outcome = if is_unlinked { Err(Error::Gone) } else { self.follow_board() };
        if is_region_reached {
            // The window is open by now, so it measures the whole of the call that has fired it.
            self.executor.registries.regions.lock().release_triggering_thread();
        }
        match outcome {
            Err(Error::Gone | Error::Damaged | Error::Version(_)) => {
                self.executor.membership.restore_board()?;
                self.follow_board()
            }
            outcome => timers.and(outcome),
        }
    }

    fn run_timers(&mut self, is_region_reached: bool) -> Result<()> {
        if memory::HAS_RUN_OUT.swap(false, Relaxed) {
            let outcome = self.dispatch(Event::OutOfMemory);
            // The drain thread may be waiting for memory, so the window is closed only after the answer.
            self.executor.measurements.close_ended_window();
            outcome?;
        }
        self.dispatch(Event::WindowTick)?;
        if self.warm_up.is_due() {
            self.warm_up = WarmUp::perform(self.executor.kernel());
        }
        for kind in ScheduleKind::ALL {
            self.dispatch(Event::ScheduleTick { kind, is_region_reached })?;
        }
        Ok(())
    }

    fn follow_board(&mut self) -> Result<Header> {
        let header = self.executor.membership.board.header()?;
        if header.wants_region_servers {
            self.executor.start_region_server();
        }
        self.launcher_detector.drop_rank_if_launcher(
            &mut self.executor.membership,
            &self.executor.tree,
            &header,
        )?;
        // The agent obeys the board even if it has to refuse the command word.
        let imported = self.executor.membership.board.import_bare_command(&header);
        self.dispatch(Event::HeaderRead { sequence: header.sequence })?;
        imported.map(|()| header)
    }

    /// Does a few milliseconds of copying the symbols of sampled modules, if any is due.
    fn copy_modules(&mut self) {
        let now_ns = clock::monotonic_ns();
        let AgentExecutor { membership, measurements, .. } = &mut self.executor;
        if now_ns >= self.started_ns + HOLD_LIBRARIES_DELAY_NS {
            measurements
                .copier
                .hold_libraries(membership.slot.shown_process().pid, membership.wanted.last_window);
        }
        measurements.queue_module_copies();
        if self.next_copy_ns(now_ns).is_some_and(|due_ns| due_ns <= now_ns) {
            self.executor.measurements.copier.step();
        }
    }

    fn next_copy_ns(&self, now_ns: u64) -> Option<u64> {
        self.executor.measurements.copier.due_ns().filter(|_| self.machine.allows_background_work(now_ns))
    }

    /// Whether nothing is open, pending or due, so that only a command or the job can give the agent work.
    fn is_idle(&self, header: &Header) -> bool {
        let Membership { wanted, slot, .. } = &self.executor.membership;
        slot.acknowledged == header.sequence
            && wanted.order.is_none()
            && ScheduleKind::ALL.into_iter().all(|kind| wanted.schedule(kind).is_none())
            && matches!(self.warm_up, WarmUp::Done { .. })
            && self.next_timer_ns().is_none()
    }

    /// Sleeps until there may be work. A controller wakes the agent, so a poll has only the command word to check.
    /// Every other check is made once in a while, for a board that is damaged or a controller that has died.
    fn poll_command_word(&self, header: &Header) {
        let (board, interval) = (&self.executor.membership.board, self.time_to_sleep());
        let polls = IDLE_CHECK_INTERVAL_NS / clock::nanos(interval).max(1);
        for _ in 0..polls.max(1) {
            let has_timed_out = board.wait_for_command(header, interval);
            if !has_timed_out || MAILBOX.next().is_some() || board.may_have_bare_command(header) {
                return;
            }
        }
    }

    fn next_timer_ns(&self) -> Option<u64> {
        let inputs = self.executor.inputs();
        let timers = [
            self.machine.next_wake_ns(inputs),
            self.next_copy_ns(inputs.now_ns),
            self.renewal_timer.next_wake_ns(),
        ];
        timers.into_iter().flatten().min()
    }

    fn time_to_sleep(&self) -> Duration {
        let until_timer_ns =
            self.next_timer_ns().map_or(u64::MAX, |due_ns| due_ns.saturating_sub(clock::monotonic_ns()));
        let most_ns = if self.main_thread.is_some() { MAIN_THREAD_POLL_INTERVAL_NS } else { u64::MAX };
        self.settings.poll.min(Duration::from_nanos(until_timer_ns.min(most_ns)))
    }

    /// Names in the slot a process that is still running after the root has ended.
    fn publish_survivor(&mut self) {
        self.executor.membership.slot.survivor = self.executor.tree.find_survivor(&Linux);
        warn_of(self.executor.membership.publish_slot());
        MAILBOX.done(Request::NoteSurvivor);
    }

    /// Leaves everything as the process's next agent needs it. If the `exec` fails, nothing has to be undone.
    fn prepare_for_exec(&mut self) {
        warn_of(self.dispatch(Event::ExecAnnounced));
        self.executor.measurements.copier.finish();
        warn_of(self.executor.membership.announce_absence());
        MAILBOX.await_exec();
    }

    fn leave(&mut self, departure: Departure) {
        warn_of(self.dispatch(Event::Leaving(departure)));
        // The hand-over comes before the copying, because an open window has a gap until it is done.
        let is_handed_over = departure == Departure::JobEnded && self.hand_over();
        self.executor.measurements.copier.finish();
        match departure {
            Departure::Restart => return warn_of(self.executor.membership.announce_absence()),
            Departure::JobEnded if is_handed_over => return,
            Departure::JobEnded | Departure::Dismissed => {}
            Departure::ExitCommand => self.leave_exit_marks(),
        }
        note!(Info, "leaving {}", self.settings.segment);
        self.executor.membership.leave();
    }

    /// Returns whether an outside agent has taken this agent's slot, for the processes that outlive this one.
    fn hand_over(&mut self) -> bool {
        let Some(successor) = &self.successor else { return false };
        // A seccomp filter that the job has added may kill it for starting a process.
        if !seccomp::is_absent_or_tried(self.executor.harmless_filters.as_deref()) {
            return false;
        }
        // The successor needs the probe's rings and breakpoints, and the region server's address.
        self.executor.measurements.close_probe();
        self.executor.stop_region_server();
        successor.take_over(&mut self.executor.membership, &self.executor.tree)
    }

    fn leave_exit_marks(&self) {
        exited::remove_stale_marks();
        // An orphan does not have the root among its ancestors, so it needs a mark of its own.
        for process in self.executor.tree.roots(&Linux) {
            if process.is_running()
                && let Err(error) = exited::mark(&self.settings.segment, process)
            {
                note!(
                    Warn,
                    "cannot mark the exit, so a child of the job may begin the session anew: {error}"
                );
            }
        }
    }
}

fn warn_of(outcome: Result<()>) {
    if let Err(error) = outcome {
        note!(Warn, "{error}");
    }
}
