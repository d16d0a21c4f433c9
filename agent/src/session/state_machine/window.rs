//! The state machine that carries out the board's order: it arms, opens, flushes and closes one window.
//!
//! ```text
//!          ancestor measures
//!   Idle ---------------------> Covered --(each new read of the board)--> Idle
//!    | own processes
//!    v        must wait
//!  Arming ---------------> Armed --(order gone, or threads changed)--> Idle
//!    |  \___________         | told to begin, or instant near
//!    | failed       \        v
//!    |               `--> Opening ------> Open
//!    v        failed         |             | stop, deadline, no memory, leaving
//!  Refusing <----------------'             v
//!    `-------------------------------> Finished --(next order)--> as Idle
//! ```
//!
//! `Arming`, `Opening` and `Refusing` last only until the reply to a call. A failure skips `Refusing` if
//! it calls the order off in any case. `Idle` leads straight to `Finished` if another agent measures the
//! whole CPUs.

use perftap_common::control::{Begins, WindowOrder};
use perftap_common::recording::frame::Ending;

use super::step::{Action, BoardCall, Call, Coverage, CoveringAgent, Departure, Inputs};

/// A timed window gets its full length from when it opens, unless opening took longer than this.
const MAX_OPENING_DELAY_NS: u64 = 1_000_000_000;

/// This long before an agreed instant, the agent stops reading the board and prepares to begin.
const INSTANT_LEAD_NS: u64 = 15_000_000;

/// No background work begins this close to the end of a timed window, because it would delay that.
const DEADLINE_MARGIN_NS: u64 = 20_000_000;

/// The pause after a check of an armed job's threads is this many times as long as the check took.
const THREAD_CHECK_PAUSE_FACTOR: u64 = 100;
const MIN_THREAD_CHECK_INTERVAL_NS: u64 = 50_000_000;

#[derive(Debug)]
enum WindowState {
    /// The agent has nothing open, and has not decided on the current order if there is one.
    Idle,
    /// The agent of an ancestor measures this process in the current order.
    Covered(CoveringAgent),
    Arming {
        order_id: u64,
        is_late: bool,
    },
    /// The order's events are open, and wait for a command or an instant.
    Armed {
        order_id: u64,
        next_thread_check_ns: u64,
    },
    Opening {
        order_id: u64,
        is_late: bool,
    },
    Open {
        order_id: u64,
        next_flush_ns: u64,
    },
    /// The agent has failed, and calls the order off if it turns out to be the only agent.
    Refusing {
        order_id: u64,
        why: String,
    },
    /// The agent has closed the order's window, has failed, or has no part in it. It will not try again.
    Finished {
        order_id: u64,
    },
}

#[derive(Debug)]
pub struct WindowMachine {
    state: WindowState,
    /// When the current order's time is up. Every agent then stops the order, even one that does not measure.
    deadline_ns: Option<u64>,
    /// When the check of an armed job's threads began, while it or the arming that follows is under way.
    thread_check_began_ns: Option<u64>,
    agent_started_ns: u64,
    flush_interval_ns: u64,
}

impl WindowMachine {
    pub fn new(agent_started_ns: u64, flush_interval_ns: u64) -> Self {
        Self {
            state: WindowState::Idle,
            deadline_ns: None,
            thread_check_began_ns: None,
            agent_started_ns,
            flush_interval_ns,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, WindowState::Open { .. })
    }

    pub fn is_awaiting_instant(&self, inputs: Inputs<'_>) -> bool {
        matches!(self.state, WindowState::Armed { .. }) && inputs.wanted.begun_order().is_some()
    }

    pub fn covering_agent(&self) -> Option<CoveringAgent> {
        if let WindowState::Covered(agent) = self.state { Some(agent) } else { None }
    }

    pub fn allows_background_work(&self, now_ns: u64) -> bool {
        !matches!(self.state, WindowState::Armed { .. })
            && self.deadline_ns.is_none_or(|deadline_ns| now_ns + DEADLINE_MARGIN_NS < deadline_ns)
    }

    pub fn next_wake_ns(&self, inputs: Inputs<'_>) -> Option<u64> {
        let begins = inputs.wanted.order.as_ref().map(|order| order.begins);
        let timer_ns = match (&self.state, begins) {
            (WindowState::Open { next_flush_ns, .. }, _) => Some(*next_flush_ns),
            (WindowState::Armed { .. }, Some(Begins::At(at_ns))) => {
                Some(at_ns.saturating_sub(INSTANT_LEAD_NS))
            }
            (WindowState::Armed { .. }, Some(Begins::Armed { until_ns })) => until_ns,
            _ => None,
        };
        timer_ns.into_iter().chain(self.deadline_ns).min()
    }

    /// Closes whatever belongs to an order that is no longer wanted.
    pub fn on_wanted_read(&mut self, inputs: Inputs<'_>, actions: &mut Vec<Action>) {
        let wanted = inputs.wanted;
        match self.state {
            WindowState::Open { order_id, .. } if wanted.has_order(order_id) => return,
            WindowState::Open { order_id, .. } if wanted.why_abandoned(order_id).is_some() => {
                actions.push(Action::DiscardWindow);
                self.state = WindowState::Finished { order_id };
            }
            WindowState::Open { .. } => self.end_window(Ending::Stopped, None, actions),
            WindowState::Armed { order_id, .. } if !wanted.has_order(order_id) => self.disarm(actions),
            WindowState::Covered(_) => self.state = WindowState::Idle,
            _ => {}
        }
        self.deadline_ns = wanted.order.as_ref().and_then(|order| deadline_ns(order, 0));
    }

    /// Takes the current order one state further, if it can go further now.
    pub fn converge(&mut self, inputs: Inputs<'_>, actions: &mut Vec<Action>) -> Option<Call> {
        let order = inputs.wanted.order.as_ref()?;
        match self.state {
            WindowState::Open { .. } | WindowState::Covered(_) => None,
            WindowState::Finished { order_id } if order_id == order.id => None,
            WindowState::Armed { .. } => {
                let call = self.open_if_due(order, self.is_late(order, inputs.now_ns), inputs.now_ns);
                if call.is_none() {
                    actions.push(Action::HoldArmed);
                }
                call
            }
            _ => {
                actions.push(Action::ClearFailure);
                // Each agent measures the same processes as for the flight recorder, so that the parts of a
                // snapshot add up. Whole CPUs cannot be left to an agent that may have ended since.
                let is_per_cpu = order.spec.cpus.is_some();
                let recorder = inputs.wanted.recorder_of(order).filter(|_| !is_per_cpu);
                Some(Call::FindCoverage {
                    given_ns: recorder.map_or(order.id, |recorder| recorder.id),
                    is_per_cpu,
                })
            }
        }
    }

    pub fn on_coverage_found(
        &mut self,
        coverage: Coverage,
        order: &WindowOrder,
        inputs: Inputs<'_>,
    ) -> Option<Call> {
        match coverage {
            Coverage::Own { foreign } => {
                self.state =
                    WindowState::Arming { order_id: order.id, is_late: self.is_late(order, inputs.now_ns) };
                let order = Box::new(with_needs_of_recorder(order, inputs));
                return Some(Call::Arm { order, foreign });
            }
            Coverage::OtherAgentsCpus => self.state = WindowState::Finished { order_id: order.id },
            Coverage::Ancestor(agent) => self.state = WindowState::Covered(agent),
        }
        self.thread_check_began_ns = None;
        None
    }

    pub fn on_armed(&mut self, inputs: Inputs<'_>) -> Option<Call> {
        let WindowState::Arming { order_id, is_late } = self.state else { return None };
        self.state =
            WindowState::Armed { order_id, next_thread_check_ns: self.finish_thread_check(inputs.now_ns) };
        self.open_if_due(inputs.wanted.order.as_ref()?, is_late, inputs.now_ns)
    }

    pub fn on_opened(&mut self, start_ns: u64, inputs: Inputs<'_>) {
        let WindowState::Opening { order_id, is_late } = self.state else { return };
        self.state = WindowState::Open { order_id, next_flush_ns: start_ns + self.flush_interval_ns };
        if let Some(order) = &inputs.wanted.order
            && let Begins::Now(given_ns) = order.begins
            && !is_late
        {
            self.deadline_ns =
                deadline_ns(order, start_ns.saturating_sub(given_ns).min(MAX_OPENING_DELAY_NS));
        }
    }

    /// A window opens on all agents or on none, unless it is partial or the others have been measuring
    /// for a while. Even then, the only agent of a session calls it off.
    pub fn on_failed(&mut self, why: String, inputs: Inputs<'_>) -> Option<Call> {
        let (WindowState::Arming { order_id, is_late } | WindowState::Opening { order_id, is_late }) =
            self.state
        else {
            return None;
        };
        self.thread_check_began_ns = None;
        if is_late || inputs.wanted.order.as_ref().is_some_and(|order| order.is_partial) {
            self.state = WindowState::Refusing { order_id, why };
            Some(Call::Board(BoardCall::CountAgents))
        } else {
            self.state = WindowState::Finished { order_id };
            Some(Call::Board(BoardCall::Refuse { order_id, why }))
        }
    }

    pub fn on_agents_counted(&mut self, is_alone: bool) -> Option<Call> {
        let WindowState::Refusing { order_id, ref mut why } = self.state else { return None };
        let why = std::mem::take(why);
        self.state = WindowState::Finished { order_id };
        is_alone.then_some(Call::Board(BoardCall::Refuse { order_id, why }))
    }

    /// Runs the timers. They need no readable board, so a window is written and ends on time without one.
    pub fn on_tick(&mut self, inputs: Inputs<'_>, actions: &mut Vec<Action>) -> Option<Call> {
        let (now_ns, order) = (inputs.now_ns, inputs.wanted.order.as_ref());
        if self.deadline_ns.is_some_and(|deadline_ns| now_ns >= deadline_ns) {
            self.end_window(Ending::Stopped, None, actions);
            if let Some(order) = order {
                return Some(Call::Board(BoardCall::StopOrder { order_id: order.id }));
            }
            self.deadline_ns = None;
        }
        match (&mut self.state, order.map(|order| order.begins)) {
            (WindowState::Open { next_flush_ns, .. }, _) if now_ns >= *next_flush_ns => {
                *next_flush_ns = now_ns + self.flush_interval_ns;
                actions.push(Action::FlushWindow);
                None
            }
            (WindowState::Armed { order_id, .. }, Some(Begins::Armed { until_ns: Some(until_ns) }))
                if now_ns >= until_ns =>
            {
                let why = "the controller that armed it has gone".into();
                Some(Call::Board(BoardCall::Abandon { id: *order_id, why }))
            }
            (WindowState::Armed { next_thread_check_ns, .. }, Some(Begins::Armed { until_ns: None }))
                if now_ns >= *next_thread_check_ns =>
            {
                self.thread_check_began_ns = Some(now_ns);
                Some(Call::CheckThreads)
            }
            _ => None,
        }
    }

    /// The deadline stays until the board has taken the stop, so a stop that has failed is repeated.
    pub fn on_order_stopped(&mut self) {
        self.deadline_ns = None;
    }

    /// A thread that was created after arming would have no figures of its own, so the agent arms again.
    pub fn on_threads_checked(&mut self, have_changed: bool, inputs: Inputs<'_>, actions: &mut Vec<Action>) {
        if have_changed {
            self.disarm(actions);
        } else if let WindowState::Armed { order_id, .. } = self.state {
            self.state = WindowState::Armed {
                order_id,
                next_thread_check_ns: self.finish_thread_check(inputs.now_ns),
            };
        }
    }

    pub fn on_out_of_memory(&mut self, actions: &mut Vec<Action>) -> Option<Call> {
        let WindowState::Open { order_id, .. } = self.state else { return None };
        self.state = WindowState::Finished { order_id };
        actions.push(Action::AbortWindow);
        Some(Call::Board(BoardCall::PublishSlot))
    }

    pub fn on_exec(&self, actions: &mut Vec<Action>) {
        if self.is_open() {
            actions.push(Action::SuspendWindow);
        }
    }

    pub fn on_leaving(&mut self, departure: Departure, actions: &mut Vec<Action>) {
        let (ending, caveat) = match departure {
            Departure::ExitCommand => (Ending::Stopped, None),
            Departure::JobEnded => (Ending::JobEnded, None),
            Departure::Dismissed => {
                (Ending::Stopped, Some("the job ended its agent while the window was open"))
            }
            Departure::Restart => (Ending::Suspended, None),
        };
        self.end_window(ending, caveat, actions);
        actions.push(Action::CloseEndedWindow);
        self.disarm(actions);
    }

    fn open_if_due(&mut self, order: &WindowOrder, is_late: bool, now_ns: u64) -> Option<Call> {
        let at_ns = match order.begins {
            Begins::Now(_) => None,
            Begins::At(at_ns) if now_ns + INSTANT_LEAD_NS >= at_ns => Some(at_ns),
            Begins::At(_) | Begins::Armed { .. } => return None,
        };
        self.state = WindowState::Opening { order_id: order.id, is_late };
        Some(Call::OpenWindow { order: Box::new(order.clone()), at_ns, is_late })
    }

    /// Returns whether the window began without this agent: before the agent existed, or while its
    /// process was stopped and the others went on.
    fn is_late(&self, order: &WindowOrder, now_ns: u64) -> bool {
        order.begins_ns().is_some_and(|begins_ns| {
            begins_ns < self.agent_started_ns
                || (order.is_partial && now_ns > begins_ns + MAX_OPENING_DELAY_NS)
        })
    }

    /// Returns when the next check of the threads is due. After the first arming that is at once.
    fn finish_thread_check(&mut self, now_ns: u64) -> u64 {
        let Some(began_ns) = self.thread_check_began_ns.take() else { return now_ns };
        began_ns
            + (now_ns.saturating_sub(began_ns) * THREAD_CHECK_PAUSE_FACTOR).max(MIN_THREAD_CHECK_INTERVAL_NS)
    }

    fn end_window(&mut self, ending: Ending, caveat: Option<&'static str>, actions: &mut Vec<Action>) {
        if let WindowState::Open { order_id, .. } = self.state {
            self.state = WindowState::Finished { order_id };
            actions.push(Action::EndWindow { ending, caveat });
        }
    }

    fn disarm(&mut self, actions: &mut Vec<Action>) {
        if let WindowState::Armed { .. } = self.state {
            self.state = WindowState::Idle;
            actions.push(Action::Disarm);
        }
    }
}

/// Adds to a window what a flight recorder must not do without: its condition's counters, and the time off the CPU.
fn with_needs_of_recorder(order: &WindowOrder, inputs: Inputs<'_>) -> WindowOrder {
    let mut order = order.clone();
    if let Some(recorder) = inputs.wanted.recorder_of(&order) {
        order.spec.off_cpu |= recorder.spec.off_cpu;
        if let Some(condition) = recorder.condition() {
            order.spec.add_condition(condition, &recorder.spec);
        }
    }
    order
}

/// Returns when a timed window ends if it opens `delay_ns` after its time.
fn deadline_ns(order: &WindowOrder, delay_ns: u64) -> Option<u64> {
    Some(order.begins_ns()?.saturating_add(order.duration_ns?).saturating_add(delay_ns))
}
