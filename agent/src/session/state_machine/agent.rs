//! The agent's top-level state machine. It routes events, and decides when a command is answered.
//!
//! To *converge* is to carry out the wanted state, always in this order:
//!
//! 1. Close what is no longer wanted, and save a snapshot that is due.
//! 2. Apply `--keep` for windows that have closed on all agents.
//! 3. Arm or open the ordered window.
//! 4. Open the schedules' probe, and set their triggers.
//! 5. Forward the change to AMD's agent.
//! 6. Answer.

use perftap_common::control::Activity;

use super::retention::RetentionQueue;
use super::schedule::ScheduleMachine;
use super::step::{Action, BoardCall, Call, Coverage, CoveringAgent, Event, ForwardedCommands, Inputs, Step};
use super::window::WindowMachine;

/// A covered agent checks at this interval whether the agent that covers it has ended. A rank's agent
/// does not, because a launcher outlives its ranks.
const COVERED_POLL_INTERVAL_NS: u64 = 5_000_000;

/// What is fixed for an agent's whole life.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// When this agent began, on the monotonic clock. After an `exec` that is later than its slot says.
    pub started_ns: u64,
    pub flush_interval_ns: u64,
    /// Whether the session's commands are forwarded to AMD's agent.
    pub forwards: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The agent has answered the last state that it read, or has read none yet.
    Steady,
    /// The agent has read a state and not answered it. Between two iterations of the loop that means
    /// that it waits for a window's instant or for `--keep`, or that the board has failed.
    Converging,
    /// The agent has closed its window, and is about to end.
    Left,
}

#[derive(Debug)]
pub struct AgentMachine {
    config: Config,
    phase: Phase,
    window: WindowMachine,
    schedule: ScheduleMachine,
    retention: RetentionQueue,
    /// The order that was open when the agent last looked for a change to forward.
    forwarded_order_id: Option<u64>,
}

impl AgentMachine {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            phase: Phase::Steady,
            window: WindowMachine::new(config.started_ns, config.flush_interval_ns),
            schedule: ScheduleMachine::new(config.flush_interval_ns),
            retention: RetentionQueue::default(),
            forwarded_order_id: None,
        }
    }

    /// Moves to the next state, and returns what the executor is to do. A step that has no actions
    /// allocates nothing.
    pub fn step(&mut self, event: Event, inputs: Inputs<'_>) -> Step {
        let mut actions = Vec::new();
        let resumes_converging = self.resumes_converging(&event);
        let mut call = self.route(event, inputs, &mut actions);
        if call.is_none() && resumes_converging {
            call = self.converge(inputs, &mut actions);
        }
        if let (Some(Call::Board(BoardCall::Refuse { .. })), Some(order)) = (&call, &inputs.wanted.order) {
            // The number of a refused window may go to another window, which `--keep` must not touch.
            self.retention.forget(order.window);
        }
        Step { actions, call }
    }

    /// Returns when the machine next needs a tick, unless a command comes first.
    pub fn next_wake_ns(&self, inputs: Inputs<'_>) -> Option<u64> {
        let polls_covering_agent = inputs.slot.is_covered && inputs.slot.rank.is_none();
        let times = [
            self.window.next_wake_ns(inputs),
            self.schedule.next_wake_ns(inputs),
            self.retention.next_wake_ns(inputs),
            polls_covering_agent.then_some(inputs.now_ns + COVERED_POLL_INTERVAL_NS),
        ];
        times.into_iter().flatten().min()
    }

    /// Returns whether a few milliseconds of other work would delay neither the start nor the end of a window.
    pub fn allows_background_work(&self, now_ns: u64) -> bool {
        self.window.allows_background_work(now_ns)
    }

    /// Returns whether converging goes on after this event, unless the event itself leads to a call.
    fn resumes_converging(&self, event: &Event) -> bool {
        match event {
            Event::WantedRead
            | Event::CoverageFound(_)
            | Event::Armed
            | Event::ThreadsChecked { .. }
            | Event::WindowOpened { .. }
            | Event::WindowFailed { .. }
            | Event::AgentsCounted { .. }
            | Event::CalledOff
            | Event::ProbeOpened => true,
            Event::OthersRead(_) => self.phase == Phase::Converging,
            _ => false,
        }
    }

    /// Gives an event to the part of the state that it concerns.
    fn route(&mut self, event: Event, inputs: Inputs<'_>, actions: &mut Vec<Action>) -> Option<Call> {
        let Self { window, schedule, retention, .. } = self;
        match event {
            Event::HeaderRead { sequence } => return self.on_header_read(sequence, inputs),
            Event::CoveringAgentChecked { is_serving: true } => return retention.check(inputs, false),
            Event::CoveringAgentChecked { is_serving: false } => {
                return Some(Call::Board(BoardCall::ReadWanted));
            }
            Event::WantedRead => return self.on_wanted_read(inputs, actions),
            Event::CoverageFound(coverage) => {
                return match &inputs.wanted.order {
                    Some(order) => {
                        if let Coverage::Own { .. } = coverage {
                            schedule.suspend_probe(actions);
                        }
                        window.on_coverage_found(coverage, order, inputs)
                    }
                    None => schedule.on_coverage_found(coverage, inputs, actions),
                };
            }
            Event::Forwarded => return self.answer(inputs),
            Event::Leaving(departure) => {
                self.phase = Phase::Left;
                window.on_leaving(departure, actions);
                return retention.check(inputs, true);
            }
            Event::CalledOff => {}

            Event::WindowTick => {
                let call = window.on_tick(inputs, actions);
                if let Some(Action::FlushWindow) = actions.last() {
                    schedule.on_window_flushed(inputs);
                }
                return call;
            }
            Event::OutOfMemory => return window.on_out_of_memory(actions),
            Event::Armed => return window.on_armed(inputs),
            Event::WindowFailed { why } => return window.on_failed(why, inputs),
            Event::AgentsCounted { is_alone } => return window.on_agents_counted(is_alone),
            Event::ThreadsChecked { have_changed } => {
                window.on_threads_checked(have_changed, inputs, actions)
            }
            Event::WindowOpened { start_ns } => {
                window.on_opened(start_ns, inputs);
                schedule.on_window_opened(inputs);
            }
            Event::OrderStopped => window.on_order_stopped(),
            Event::ExecAnnounced => window.on_exec(actions),

            Event::ScheduleTick { kind, is_region_reached } => {
                return schedule.on_tick(kind, is_region_reached, inputs, actions);
            }
            Event::ConditionTested { holds, interval_ns } => {
                return schedule.on_condition_tested(holds, interval_ns, inputs);
            }
            Event::LauncherChecked { is_launcher } => {
                return schedule.on_launcher_checked(is_launcher, inputs);
            }
            Event::ProbeFailed { schedule_id, why } => {
                return schedule.on_probe_failed(schedule_id, why, inputs);
            }
            Event::ProbeOpened => schedule.on_probe_opened(inputs),

            Event::Fired(None) => {}
            Event::Fired(Some(pending)) => retention.push(pending),
            Event::OthersRead(others) => {
                retention.on_others_read(&others, self.phase == Phase::Left, inputs, actions)
            }
        }
        None
    }

    /// Does part 1 of converging, and begins part 2.
    fn on_wanted_read(&mut self, inputs: Inputs<'_>, actions: &mut Vec<Action>) -> Option<Call> {
        self.phase = Phase::Converging;
        self.window.on_wanted_read(inputs, actions);
        self.schedule.on_wanted_read(inputs, actions);
        if inputs.wanted.order.is_some() || inputs.wanted.has_schedule() {
            // The next measurement needs the ended window's rings and breakpoints.
            actions.push(Action::CloseEndedWindow);
        }
        self.retention.check(inputs, false)
    }

    fn on_header_read(&self, sequence: u32, inputs: Inputs<'_>) -> Option<Call> {
        if sequence != inputs.slot.acknowledged || self.phase == Phase::Converging {
            Some(Call::Board(BoardCall::ReadWanted))
        } else if let Some(agent) = self.covering_agent() {
            Some(Call::Board(BoardCall::CheckCoveringAgent(agent)))
        } else {
            self.retention.check(inputs, false)
        }
    }

    /// Does parts 3 to 6 of converging. Each part that is done already does nothing.
    fn converge(&mut self, inputs: Inputs<'_>, actions: &mut Vec<Action>) -> Option<Call> {
        if let Some(call) = self.window.converge(inputs, actions) {
            return Some(call);
        }
        // Arming again needs no new answer. The answer to an agreed instant waits for that instant.
        if self.phase != Phase::Converging || self.window.is_awaiting_instant(inputs) {
            return None;
        }
        self.schedule
            .converge(inputs, actions)
            .or_else(|| self.forward(inputs))
            .or_else(|| self.answer(inputs))
    }

    /// Forwards every change of the open window, whoever or whatever has caused it.
    fn forward(&mut self, inputs: Inputs<'_>) -> Option<Call> {
        let open = inputs.wanted.begun_order().map(|order| order.id);
        let was_open = std::mem::replace(&mut self.forwarded_order_id, open);
        if !self.config.forwards || (open == was_open && !inputs.wanted.exit) {
            return None;
        }
        Some(Call::Forward(ForwardedCommands {
            stop: was_open.is_some(),
            // A window that was open before this agent began has been forwarded already.
            start: open.is_some_and(|given_ns| given_ns >= self.config.started_ns),
            exit: inputs.wanted.exit,
        }))
    }

    fn answer(&mut self, inputs: Inputs<'_>) -> Option<Call> {
        let Inputs { wanted, slot, .. } = inputs;
        // After `exit`, the agent answers by leaving.
        if wanted.exit || self.retention.delays_answer(inputs) {
            return None;
        }
        self.phase = Phase::Steady;
        // Without a failure the order counts as carried out, even if another agent does the measuring.
        let activity = match (&wanted.order, &slot.failure) {
            (Some(order), None) if order.begins_ns().is_none() => Activity::Armed,
            (Some(_), None) => Activity::Measuring,
            _ if self.window.is_open() => Activity::Measuring,
            _ if wanted.has_schedule() => Activity::Waiting,
            _ => Activity::Idle,
        };
        let is_covered =
            self.covering_agent().is_some() && (wanted.order.is_some() || wanted.flight_recorder().is_some());
        Some(Call::Answer { activity, is_covered })
    }

    fn covering_agent(&self) -> Option<CoveringAgent> {
        self.window.covering_agent().or(self.schedule.covering_agent())
    }
}
