//! What goes into a step of the state machine, and what comes out of it.
//!
//! A *probe* is a measurement that goes to memory while a schedule waits. It holds a flight recorder's
//! history, or the counters that conditions need, or both. It makes way for a window, and a flight recorder then
//! retains what that window measures.

use perftap_common::condition::Condition;
use perftap_common::control::{
    Activity, Member, Retention, ScheduleKind, Slot, Snapshot, Trigger, WantedState, WindowOrder,
};
use perftap_common::process::ProcessId;
use perftap_common::recording::frame::Ending;
use perftap_common::spec::Spec;

/// What a step may read beside its event.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    /// The time on the monotonic clock.
    pub now_ns: u64,
    /// The wanted state as the agent last read it.
    pub wanted: &'a WantedState,
    /// The agent's own slot.
    pub slot: &'a Slot,
}

/// What the executor is to do: first the actions in their order, and then the call.
#[derive(Debug)]
pub struct Step {
    pub actions: Vec<Action>,
    pub call: Option<Call>,
}

/// Something that has happened. The control loop sends the first six, and the rest are replies to calls.
#[derive(Debug)]
pub enum Event {
    /// One of the agent's threads could not allocate memory.
    OutOfMemory,
    /// The loop has woken, so the window's timers may be due.
    WindowTick,
    /// The loop has woken, so the schedule of this kind may be due.
    ScheduleTick {
        kind: ScheduleKind,
        /// Whether a thread of the job is waiting in the entry that [`Action::SetRegionTrigger`] named.
        is_region_reached: bool,
    },
    /// The loop has read the sequence number of the board's current state.
    HeaderRead {
        sequence: u32,
    },
    /// The job is about to call `exec`.
    ExecAnnounced,
    /// The agent is about to end.
    Leaving(Departure),

    /// [`Inputs::wanted`] is now the board's current state.
    WantedRead,
    CoveringAgentChecked {
        is_serving: bool,
    },
    OthersRead(Vec<Member>),
    AgentsCounted {
        is_alone: bool,
    },
    OrderStopped,
    /// An order or a schedule has been called off, or had gone already.
    CalledOff,
    Fired(Option<Retention>),
    CoverageFound(Coverage),
    Armed,
    ThreadsChecked {
        have_changed: bool,
    },
    WindowOpened {
        start_ns: u64,
    },
    /// The window could not be armed or opened, and the slot has the failure.
    WindowFailed {
        why: String,
    },
    ProbeOpened,
    ProbeFailed {
        /// The schedule whose condition cannot be measured, if that is the cause.
        schedule_id: Option<u64>,
        why: String,
    },
    /// `interval_ns` is the length of the interval that the condition was tested on.
    ConditionTested {
        holds: bool,
        interval_ns: u64,
    },
    LauncherChecked {
        is_launcher: bool,
    },
    Forwarded,
}

/// Something for the executor to do that has no reply. A failure to write goes into the agent's slot.
#[derive(Debug)]
pub enum Action {
    /// Forgets the failure of an earlier window.
    ClearFailure,
    /// Stops the armed measurement from sampling while it waits. This can be repeated.
    HoldArmed,
    /// Closes the armed measurement's events.
    Disarm,
    FlushWindow,
    /// Completes the window's file for now. If the `exec` fails, the window goes on in the same file.
    SuspendWindow,
    /// Completes the window's file. Closing its events takes time, so they stay open until after the
    /// answer, or until [`Action::CloseEndedWindow`].
    EndWindow {
        ending: Ending,
        caveat: Option<&'static str>,
    },
    /// Ends the window at its last flush, because memory has run out. Its events stay open too.
    AbortWindow,
    /// Closes the window and removes its file.
    DiscardWindow,
    /// Closes the events of a window that has ended, if there is one.
    CloseEndedWindow,
    /// Reads the probe's counters and samples into its history.
    CheckpointProbe,
    SaveSnapshot(Snapshot),
    /// Closes the probe, and keeps the flight recorder's history for the next probe or window to continue.
    SuspendProbe,
    /// Closes the probe if there is one, and drops its history.
    CloseProbe,
    /// Counts entries of a region from now on, and stops the job's thread at the last of them.
    SetRegionTrigger {
        name: String,
        entries: u64,
    },
    ClearRegionTrigger,
    ApplyRetention {
        retention: Retention,
        has_failed: bool,
    },
}

/// Something for the executor to do that has a reply or can fail. It is always the last of its step.
#[derive(Debug)]
pub enum Call {
    Board(BoardCall),
    /// Finds out who measures this process for an order or schedule that was given at `given_ns`. The
    /// reply is [`Event::CoverageFound`].
    FindCoverage {
        given_ns: u64,
        is_per_cpu: bool,
    },
    /// Opens the order's events, on all of the agent's processes but the trees of `foreign`. The reply is
    /// [`Event::Armed`] or [`Event::WindowFailed`].
    Arm {
        order: Box<WindowOrder>,
        foreign: Vec<ProcessId>,
    },
    /// Checks whether the job still has the threads that were armed. The reply is
    /// [`Event::ThreadsChecked`].
    CheckThreads,
    /// Starts the armed measurement, now or at `at_ns`, and creates its file. The reply is
    /// [`Event::WindowOpened`] or [`Event::WindowFailed`].
    OpenWindow {
        order: Box<WindowOrder>,
        at_ns: Option<u64>,
        is_late: bool,
    },
    /// The reply is [`Event::ProbeOpened`] or [`Event::ProbeFailed`].
    OpenProbe(Box<ProbePlan>),
    /// Tests a condition on the latest interval of the probe, or of the window in its place. The reply is [`Event::ConditionTested`].
    TestCondition(Condition),
    /// Checks whether this process is a launcher, which leaves conditions to the agents of its ranks.
    /// The reply is [`Event::LauncherChecked`].
    CheckLauncher,
    /// Sends commands to AMD's agent, if this is the session's first. The reply is [`Event::Forwarded`].
    Forward(ForwardedCommands),
    /// Acknowledges [`Inputs::wanted`] in the slot. There is no reply.
    Answer {
        activity: Activity,
        is_covered: bool,
    },
}

/// A call that needs nothing but the board.
#[derive(Debug)]
pub enum BoardCall {
    /// The reply is [`Event::WantedRead`].
    ReadWanted,
    /// The reply is [`Event::CoveringAgentChecked`].
    CheckCoveringAgent(CoveringAgent),
    /// Reads the other agents' slots. The reply is [`Event::OthersRead`].
    ReadOthers,
    /// The reply is [`Event::AgentsCounted`].
    CountAgents,
    /// The reply is [`Event::OrderStopped`].
    StopOrder { order_id: u64 },
    /// Calls off an order for which this agent will write nothing. The reply is [`Event::CalledOff`].
    Refuse { order_id: u64, why: String },
    /// Calls off an order or a schedule. The reply is [`Event::CalledOff`].
    Abandon { id: u64, why: String },
    /// Fires the schedule, which has fired `fired` times so far. The reply is [`Event::Fired`].
    Fire { schedule_id: u64, fired: u32, trigger: Option<Trigger> },
    /// Writes the slot as it is. There is no reply.
    PublishSlot,
}

/// Who measures this agent's process. Nothing may be counted twice.
#[derive(Debug)]
pub enum Coverage {
    /// This agent does. The processes in `foreign` have agents of their own, and are left out.
    Own { foreign: Vec<ProcessId> },
    /// Whole CPUs are measured, and another agent does that for the session.
    OtherAgentsCpus,
    /// The agent of an ancestor does, because the process may have inherited its events.
    Ancestor(CoveringAgent),
}

/// The agent of an ancestor that measures this agent's process for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CoveringAgent {
    pub slot_index: usize,
    pub process: ProcessId,
}

/// What a probe measures.
#[derive(Debug)]
pub struct ProbePlan {
    pub spec: Spec,
    /// The roots of the trees that other agents measure.
    pub foreign: Vec<ProcessId>,
    /// The length of the history, if the probe is a flight recorder.
    pub history_ns: Option<u64>,
    /// The probe fails if it cannot measure what these conditions need.
    pub conditions: Vec<ScheduledCondition>,
}

#[derive(Debug)]
pub struct ScheduledCondition {
    pub schedule_id: u64,
    pub condition: Condition,
}

/// The commands that bring AMD's agent to the wanted state. They are sent in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForwardedCommands {
    pub stop: bool,
    pub start: bool,
    pub exit: bool,
}

/// The reason why an agent ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// A controller has given the exit command.
    ExitCommand,
    /// The agent's process is ending.
    JobEnded,
    /// The job goes on without an agent.
    Dismissed,
    /// The process needs to have no agent for a moment, and will then start another.
    Restart,
}
