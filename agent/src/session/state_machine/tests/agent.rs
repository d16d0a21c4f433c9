//! A simulated agent. It runs the real state machine on the real board, only pretends to measure, and
//! asserts that every action and call makes sense for what it holds.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use perftap_common::condition::Condition;
use perftap_common::control::{
    Activity, Board, InitialContents, Result, ScheduleKind, Slot, WantedState, WindowOrder,
};
use perftap_common::process::{Pid, ProcessId};
use perftap_common::recording::WindowNumber;
use perftap_common::recording::frame::Ending;
use perftap_common::settings::Settings;

use super::world::{MS, SimulatedMedium, World};
use crate::session::membership::Membership;
use crate::session::state_machine::{
    Action, AgentMachine, BoardCall, Call, Config, Coverage, CoveringAgent, Departure, Event, Executor,
    ForwardedCommands, Inputs, ProbePlan, dispatch,
};

pub const POLL_INTERVAL_NS: u64 = 100 * MS;
pub const FLUSH_INTERVAL_NS: u64 = 200 * MS;

/// A condition on this counter is independent of the others, and one on the second cannot be measured.
pub const OTHER_COUNTER: &str = "other";
pub const MISSING_COUNTER: &str = "missing";

/// An event that leads to more calls than this has sent the machine into a loop.
const MAX_CALLS_PER_EVENT: usize = 20;

pub struct SimulatedAgent {
    machine: AgentMachine,
    pub executor: SimulatedExecutor,
    /// Whether the process is stopped, as by SIGSTOP.
    pub is_stopped: bool,
    pub is_out_of_memory: bool,
    /// When the agent's sleep ends, and the count of wake-ups that it sleeps on.
    wake_ns: u64,
    seen_wakes: u32,
    /// The number of iterations in a row after which the agent has not slept.
    sleepless_iterations: u32,
}

impl SimulatedAgent {
    /// Joins the session as the agent of `pid`, whose process is a child of `parent`'s.
    pub fn join(
        world: &Rc<RefCell<World>>,
        settings: &Settings,
        pid: Pid,
        parent: Option<Pid>,
    ) -> Result<Self> {
        let board = Board::new(SimulatedMedium { world: Rc::clone(world), pid });
        let mut slot = Slot::new(ProcessId { pid, started: 0 }, false);
        let index = board
            .join(&InitialContents { wanted: WantedState::new(settings), slots: Vec::new() }, &mut slot)?;
        let membership =
            Membership::of_joined(board, index.expect("it has no other agent"), slot, &settings.segment)?;
        let started_ns = world.borrow_mut().read_clock();
        Ok(Self {
            machine: AgentMachine::new(Config {
                started_ns,
                flush_interval_ns: FLUSH_INTERVAL_NS,
                forwards: true,
            }),
            executor: SimulatedExecutor {
                world: Rc::clone(world),
                membership,
                parent,
                job: Job::default(),
                held: Held::default(),
                log: Log::default(),
                condition_counters: Vec::new(),
                is_leaving: false,
                busy_until_ns: 0,
                calls_left: 0,
            },
            is_stopped: false,
            is_out_of_memory: false,
            wake_ns: 0,
            seen_wakes: 0,
            sleepless_iterations: 0,
        })
    }

    pub fn pid(&self) -> Pid {
        self.executor.pid()
    }

    /// Returns when the agent next runs by itself.
    pub fn next_run_ns(&self) -> Option<u64> {
        let is_woken = self.executor.world.borrow().command_wakes != self.seen_wakes
            || self.executor.job.is_in_triggering_entry;
        let wake_ns = if is_woken { 0 } else { self.wake_ns };
        (!self.is_stopped).then_some(wake_ns.max(self.executor.busy_until_ns))
    }

    /// Sends the events of one iteration, in the order in which the control loop does.
    pub fn iterate(&mut self) {
        let is_region_reached = std::mem::take(&mut self.executor.job.is_in_triggering_entry);
        let timers = self.run_timers(is_region_reached);
        self.seen_wakes = self.executor.world.borrow().command_wakes;
        let outcome = self.follow_board();
        self.executor.held.has_ended_window = false;

        let inputs = self.executor.inputs();
        let timer_ns = self.machine.next_wake_ns(inputs).filter(|_| timers.is_ok() && outcome.is_ok());
        self.wake_ns = timer_ns.unwrap_or(u64::MAX).min(inputs.now_ns + POLL_INTERVAL_NS);
        self.sleepless_iterations =
            if self.wake_ns <= inputs.now_ns { self.sleepless_iterations + 1 } else { 0 };
        assert!(self.sleepless_iterations < 10, "the agent spins: {:?}", self.machine);
    }

    pub fn send(&mut self, event: Event) -> Result<()> {
        self.executor.calls_left = MAX_CALLS_PER_EVENT;
        dispatch(&mut self.machine, &mut self.executor, event)
    }

    pub fn leave(mut self, departure: Departure) {
        self.executor.is_leaving = true;
        self.send(Event::Leaving(departure)).expect("leaving takes no lock");
        assert!(self.executor.held.window.is_none(), "an agent has left with its window open");
        self.executor.membership.leave();
    }

    fn run_timers(&mut self, is_region_reached: bool) -> Result<()> {
        if std::mem::take(&mut self.is_out_of_memory) {
            self.send(Event::OutOfMemory)?;
        }
        self.send(Event::WindowTick)?;
        for kind in ScheduleKind::ALL {
            self.send(Event::ScheduleTick { kind, is_region_reached })?;
        }
        Ok(())
    }

    fn follow_board(&mut self) -> Result<()> {
        let header = self.executor.membership.board.header()?;
        let imported = self.executor.membership.board.import_bare_command(&header);
        self.send(Event::HeaderRead { sequence: header.sequence })?;
        imported
    }
}

/// What the agent's process does. Tests change this.
#[derive(Default)]
pub struct Job {
    pub cannot_be_measured: bool,
    /// Whether conditions hold, apart from those on [`OTHER_COUNTER`].
    pub meets_condition: bool,
    pub meets_other_condition: bool,
    pub has_new_threads: bool,
    pub is_launcher: bool,
    is_in_triggering_entry: bool,
}

/// What a real agent would have open.
#[derive(Debug, Default, PartialEq)]
pub struct Held {
    pub armed_order_id: Option<u64>,
    pub window: Option<WindowNumber>,
    pub probe: Option<Probe>,
    /// What the flight recorder has retained. This is `None` until some measurement goes to it.
    pub history: Option<History>,
    /// The number of entries that are left until the region trigger fires.
    pub region_entries_left: Option<u64>,
    has_ended_window: bool,
}

/// The measurements that a flight recorder has retained, oldest first. Nothing expires here.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub parts: Vec<Part>,
    recorder_id: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Probe,
    Window(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Probe {
    FlightRecorder,
    ConditionOnly,
}

/// What the agent has done so far.
#[derive(Default)]
pub struct Log {
    pub armings: usize,
    pub flushes: usize,
    pub calls: usize,
    pub forwarded: Vec<ForwardedCommands>,
    /// The parts of each snapshot that the agent has saved.
    pub snapshots: Vec<Vec<Part>>,
    opened_order_ids: Vec<u64>,
    last_answered: Option<u32>,
    has_lost_cover: bool,
    has_probe_failed: bool,
    last_saved_id: u64,
    /// The time of the last answer, if the agent had a history then.
    has_history_since_ns: Option<u64>,
}

pub struct SimulatedExecutor {
    world: Rc<RefCell<World>>,
    pub membership: Membership<SimulatedMedium>,
    pub parent: Option<Pid>,
    pub job: Job,
    pub held: Held,
    pub log: Log,
    /// The counters of conditions that the latest probe or window measures.
    condition_counters: Vec<String>,
    is_leaving: bool,
    /// The agent waits until this time for an agreed instant, and reads no command meanwhile.
    busy_until_ns: u64,
    calls_left: usize,
}

impl SimulatedExecutor {
    /// Has the job enter the region that a trigger may be counting.
    pub fn enter_region(&mut self) {
        if let Some(left) = self.held.region_entries_left.take() {
            self.held.region_entries_left = Some(left - 1).filter(|left| *left > 0);
            self.job.is_in_triggering_entry |= left == 1;
        }
    }

    fn pid(&self) -> Pid {
        self.membership.slot.process.pid
    }

    fn record(&mut self, window: WindowNumber, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            self.membership.slot.set_failure(window, error.to_string());
        }
    }

    fn end_file(&mut self, window: WindowNumber, ending: Ending) {
        let outcome = self.world.borrow_mut().end_file(window, self.pid(), ending);
        self.record(window, outcome);
    }

    fn fail(&mut self, order: &WindowOrder, why: &str) -> Event {
        self.membership.slot.set_failure(order.window, why.into());
        Event::WindowFailed { why: why.into() }
    }

    /// Two measurements at once would compete for rings and breakpoints.
    fn assert_nothing_is_measuring(&self) {
        let Held { armed_order_id, window, probe, has_ended_window, .. } = self.held;
        assert_eq!((armed_order_id, window, probe, has_ended_window), (None, None, None, false));
    }

    fn retain(&mut self, part: Part, recorder_id: u64) {
        let history = self.held.history.get_or_insert(History { parts: Vec::new(), recorder_id });
        assert_eq!(history.recorder_id, recorder_id, "a flight recorder has continued another's history");
        history.parts.push(part);
    }

    fn open_probe(&mut self, plan: ProbePlan) -> Event {
        self.assert_nothing_is_measuring();
        if let Some(failed) = plan.conditions.iter().find(|it| it.condition.names() == [MISSING_COUNTER]) {
            return Event::ProbeFailed {
                schedule_id: Some(failed.schedule_id),
                why: "no such counter".into(),
            };
        }
        self.condition_counters = plan.spec.condition_counters;
        if plan.history_ns.is_some() {
            self.held.probe = Some(Probe::FlightRecorder);
            self.retain(Part::Probe, self.membership.wanted.flight_recorder().unwrap().id);
        } else {
            assert_eq!(self.held.history, None, "a flight recorder would retain a probe that has no samples");
            self.held.probe = Some(Probe::ConditionOnly);
        }
        Event::ProbeOpened
    }

    fn test_condition(&self, condition: &Condition) -> Event {
        let latest_part = self.held.history.as_ref().and_then(|history| history.parts.last());
        let is_window_retained =
            self.held.window.is_some_and(|window| latest_part == Some(&Part::Window(window.0)));
        assert!(self.held.probe.is_some() || is_window_retained, "a condition was tested on old counts");
        let names = condition.names();
        assert!(self.condition_counters.contains(&names[0]), "{names:?} is not being measured");
        let holds =
            if names == [OTHER_COUNTER] { self.job.meets_other_condition } else { self.job.meets_condition };
        Event::ConditionTested { holds, interval_ns: FLUSH_INTERVAL_NS }
    }

    fn find_coverage(&self, given_ns: u64) -> Result<Coverage> {
        let parents = self.membership.board.members_where(|slot| Some(slot.process.pid) == self.parent)?;
        Ok(
            match parents
                .iter()
                .find(|parent| parent.is_serving() && given_ns < self.membership.slot.joined_ns)
            {
                Some(parent) => Coverage::Ancestor(CoveringAgent {
                    slot_index: parent.index,
                    process: parent.slot.process,
                }),
                None => Coverage::Own { foreign: Vec::new() },
            },
        )
    }

    fn open_window(&mut self, order: &WindowOrder, at_ns: Option<u64>) -> Event {
        assert_eq!(self.held.armed_order_id.take(), Some(order.id), "another order was armed");
        assert!(!self.log.opened_order_ids.contains(&order.id), "an order was opened twice");
        self.log.opened_order_ids.push(order.id);
        let start_ns = self.world.borrow().now_ns.max(at_ns.unwrap_or(0));
        self.busy_until_ns = start_ns;
        let outcome = self.world.borrow_mut().create_file(order.window, order.id, self.pid(), start_ns);
        if outcome.is_err() {
            return self.fail(order, "the disk is full");
        }
        self.held.window = Some(order.window);
        match self.membership.wanted.recorder_of(order) {
            Some(recorder) => self.retain(Part::Window(order.window.0), recorder.id),
            None => assert_eq!(self.held.history, None, "a window has left a hole in the flight recorder"),
        }
        Event::WindowOpened { start_ns }
    }

    /// An answer is given once, and promises that the agent is in the wanted state.
    fn check_answer(&mut self, activity: Activity, is_covered: bool) {
        let Membership { wanted, slot, .. } = &self.membership;
        let may_repeat = std::mem::take(&mut self.log.has_lost_cover);
        let last = self.log.last_answered.replace(wanted.sequence);
        assert!(
            last < Some(wanted.sequence) || (may_repeat && last == Some(wanted.sequence)),
            "it answered twice"
        );

        let ordered = wanted.begun_order().map(|order| order.window);
        assert!(
            self.held.window.is_none() || self.held.window == ordered,
            "it answered with a stale window open"
        );
        assert!(self.held.probe.is_none() || wanted.has_schedule(), "it answered with a stale probe open");
        let recorder_id = wanted.flight_recorder().map(|recorder| recorder.id);
        let history_id = self.held.history.as_ref().map(|history| history.recorder_id);
        assert!(history_id.is_none() || history_id == recorder_id, "it answered with a stale history");
        if recorder_id.is_some() && wanted.order.is_none() && !is_covered && !self.log.has_probe_failed {
            assert_eq!(self.held.probe, Some(Probe::FlightRecorder), "the flight recorder is not measuring");
        }
        self.log.has_probe_failed = false;
        if let Some(snapshot) = &wanted.snapshot
            && self.log.has_history_since_ns.is_some_and(|since_ns| since_ns < snapshot.id)
            && history_id.is_some()
        {
            assert_eq!(self.log.last_saved_id, snapshot.id, "snapshot {} was lost", snapshot.window);
        }
        self.log.has_history_since_ns = history_id.map(|_| self.world.borrow().now_ns);
        match (activity, ordered) {
            _ if is_covered => assert!(self.held.window.is_none(), "a covered process was measured twice"),
            (Activity::Measuring, Some(window)) => {
                assert!(self.world.borrow().has_file(window, self.pid()), "window {window} was lost");
            }
            (_, Some(window)) => {
                assert!(slot.failure_in(window).is_some(), "window {window} was lost in silence")
            }
            (Activity::Armed, None) => {
                assert_eq!(self.held.armed_order_id, wanted.armed_order().map(|order| order.id))
            }
            (_, None) => assert!(self.held.armed_order_id.is_none(), "it stayed armed"),
        }
    }
}

impl Executor for SimulatedExecutor {
    fn inputs(&self) -> Inputs<'_> {
        let now_ns = self.world.borrow_mut().read_clock();
        Inputs { now_ns, wanted: &self.membership.wanted, slot: &self.membership.slot }
    }

    fn perform(&mut self, action: Action) {
        let (pid, window) = (self.pid(), self.held.window);
        let open_window = || window.expect("the action needs an open window");
        match action {
            Action::ClearFailure => self.membership.slot.failure = None,
            Action::HoldArmed => assert!(self.held.armed_order_id.is_some()),
            Action::Disarm => assert!(self.held.armed_order_id.take().is_some()),
            Action::FlushWindow => {
                open_window();
                self.log.flushes += 1;
            }
            Action::SuspendWindow => self.end_file(open_window(), Ending::Suspended),
            Action::EndWindow { ending, .. } => {
                self.end_file(open_window(), ending);
                (self.held.window, self.held.has_ended_window) = (None, true);
            }
            Action::AbortWindow => {
                self.end_file(open_window(), Ending::Aborted);
                self.membership.slot.set_failure(open_window(), "out of memory".into());
                (self.held.window, self.held.has_ended_window) = (None, true);
            }
            Action::DiscardWindow => {
                self.world.borrow_mut().discard_file(open_window(), pid);
                self.held.window = None;
            }
            Action::CloseEndedWindow => self.held.has_ended_window = false,
            Action::CheckpointProbe => assert!(self.held.probe.is_some()),
            Action::SaveSnapshot(snapshot) => {
                let history = self.held.history.as_ref().expect("a snapshot needs a history");
                self.log.snapshots.push(history.parts.clone());
                self.log.last_saved_id = snapshot.id;
                let mut world = self.world.borrow_mut();
                let created = world.create_file(snapshot.window, snapshot.id, pid, snapshot.id);
                let outcome = created.and_then(|()| world.end_file(snapshot.window, pid, Ending::Stopped));
                self.membership
                    .set_snapshot_outcome(snapshot.window, outcome.err().map(|error| error.to_string()));
            }
            Action::SuspendProbe => assert_eq!(self.held.probe.take(), Some(Probe::FlightRecorder)),
            Action::CloseProbe => {
                assert!(self.held.probe.take().is_some() | self.held.history.take().is_some());
                self.log.has_history_since_ns = None;
            }
            Action::SetRegionTrigger { entries, .. } => self.held.region_entries_left = Some(entries),
            Action::ClearRegionTrigger => self.held.region_entries_left = None,
            Action::ApplyRetention { retention, has_failed } => {
                if !self.is_leaving {
                    self.world.borrow_mut().mark_judged(retention.window);
                }
                self.membership.board.apply_retention(&retention, &self.membership.output, has_failed);
            }
        }
    }

    fn call(&mut self, call: Call) -> Result<Option<Event>> {
        self.log.calls += 1;
        self.calls_left = self.calls_left.checked_sub(1).expect("the machine makes calls without end");
        let reply = match call {
            Call::Board(call) => {
                let fired = match call {
                    BoardCall::Fire { schedule_id, .. } => {
                        let schedules = ScheduleKind::ALL.map(|kind| self.membership.wanted.schedule(kind));
                        schedules.into_iter().flatten().find(|schedule| schedule.id == schedule_id).cloned()
                    }
                    _ => None,
                };
                let reply = self.membership.call(call)?;
                match (&reply, &fired) {
                    (Some(Event::CoveringAgentChecked { is_serving: false }), _) => {
                        self.log.has_lost_cover = true
                    }
                    (Some(Event::Fired(Some(retention))), Some(schedule)) => {
                        self.world.borrow_mut().assign_to_schedule(retention.window, schedule);
                    }
                    _ => {}
                }
                return Ok(reply);
            }
            Call::FindCoverage { given_ns, .. } => Event::CoverageFound(self.find_coverage(given_ns)?),
            Call::Arm { order, .. } if self.job.cannot_be_measured => self.fail(&order, "the CPUs are taken"),
            Call::Arm { order, .. } => {
                self.assert_nothing_is_measuring();
                self.held.armed_order_id = Some(order.id);
                self.condition_counters = order.spec.condition_counters;
                self.job.has_new_threads = false;
                self.log.armings += 1;
                Event::Armed
            }
            Call::CheckThreads => Event::ThreadsChecked { have_changed: self.job.has_new_threads },
            Call::OpenWindow { order, at_ns, .. } => self.open_window(&order, at_ns),
            Call::OpenProbe(_) if self.job.cannot_be_measured => {
                self.log.has_probe_failed = true;
                Event::ProbeFailed { schedule_id: None, why: "the CPUs are taken".into() }
            }
            Call::OpenProbe(plan) => {
                let reply = self.open_probe(*plan);
                self.log.has_probe_failed = matches!(reply, Event::ProbeFailed { .. });
                reply
            }
            Call::TestCondition(condition) => self.test_condition(&condition),
            Call::CheckLauncher => Event::LauncherChecked { is_launcher: self.job.is_launcher },
            Call::Forward(commands) => {
                self.log.forwarded.push(commands);
                Event::Forwarded
            }
            Call::Answer { activity, is_covered } => {
                self.check_answer(activity, is_covered);
                return self.membership.answer(activity, is_covered).map(|()| None);
            }
        };
        Ok(Some(reply))
    }
}
