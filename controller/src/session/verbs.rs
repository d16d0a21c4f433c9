//! The verbs that command a session, and what they return.

use std::time::Duration;

use anyhow::Result;
use perftap_common::control::DEFAULT_TIMEOUT;
use perftap_common::name::Segment;
use perftap_common::recording::WindowNumber;

use super::find::SessionSelector;
use super::options::StartOptions;
use crate::analysis::Window;
use crate::output::status::SessionStatus;

/// How long to wait for other nodes where no window is waiting to open or close. It allows for a slow `srun`.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Which session to command, and how.
#[derive(Clone)]
pub struct ControlOptions {
    pub selector: SessionSelector,
    /// How long to wait for the agents.
    pub timeout: Duration,
    /// Whether to go on without the agents and nodes that refuse or do not answer.
    pub is_partial: bool,
    /// The segment of an agent of AMD's, to which each command is also sent.
    pub forward_to: Option<Segment>,
}

impl Default for ControlOptions {
    fn default() -> Self {
        Self {
            selector: SessionSelector::default(),
            timeout: DEFAULT_TIMEOUT,
            is_partial: false,
            forward_to: None,
        }
    }
}

impl ControlOptions {
    /// Returns the options for a verb that has no `--timeout`.
    pub fn for_reading(selector: &SessionSelector) -> Self {
        Self { selector: selector.clone(), timeout: CONNECT_TIMEOUT, ..Self::default() }
    }
}

/// Commands one session, wherever it is. Each verb returns once the agents have carried it out.
///
/// A verb returns `Err` if it has achieved nothing. If it has done part of its work, as when one rank of
/// many does not answer, it returns its result together with [`Fault`]s.
pub trait Verbs {
    /// Returns the status of the session as of the last verb, or of connecting.
    fn status(&self) -> Inspected;

    /// Opens a window, arms one, or sets a schedule. It changes nothing if that has been done already.
    fn start(&mut self, options: &StartOptions, mode: StartMode) -> Result<Opened>;

    /// Starts, and waits until the last window has closed. That is early if `is_cancelled` returns true or
    /// the job ends. It fails if a window is open or a schedule is pending already.
    fn record(&mut self, options: &StartOptions, is_cancelled: &dyn Fn() -> bool) -> Result<Closed>;

    /// Closes the open window, disarms, and cancels the schedule and the flight recorder.
    fn stop(&mut self) -> Result<Stopped>;

    /// Saves what the flight recorder holds as a window.
    fn snapshot(&mut self, label: Option<&str>) -> Result<Closed>;

    /// Closes the open window and ends the session. The job goes on.
    fn exit(&mut self) -> Result<Closed>;

    /// Reads the windows that a verb has closed, and adds any fault that is found in them.
    fn read(&self, closed: Closed) -> Summary;

    /// Returns the name of the session.
    fn name(&self) -> &str;
}

#[derive(Clone, Copy, PartialEq)]
pub enum StartMode {
    /// Begins measuring, now or as the schedule says.
    Measure,
    /// Opens the events but does not enable them, so that the next start is immediate.
    Arm,
}

/// Something that has gone wrong with a verb that still has a result. A list has the most important first.
pub enum Fault {
    /// The result lacks data.
    Incomplete(anyhow::Error),
    /// The result is not affected: a rank had been killed, or AMD's agent did not get the command.
    Incidental(anyhow::Error),
    /// Some agents did not answer, which [`ControlOptions::is_partial`] allows.
    Tolerated(String),
}

/// The result of [`Verbs::status`].
pub struct Inspected {
    pub status: SessionStatus,
    pub faults: Vec<Fault>,
}

/// The result of [`Verbs::start`].
pub struct Opened {
    /// The status afterwards. On this node it lists no agents, since reading them would delay the start.
    pub status: SessionStatus,
    /// False if the window was open, or a schedule was pending, already.
    pub is_new: bool,
    /// The warnings about ranks and threads that are not sampled.
    pub warnings: Vec<String>,
    pub faults: Vec<Fault>,
}

/// The windows that a verb has closed or saved.
#[derive(Default)]
pub struct Closed {
    pub windows: Vec<WindowNumber>,
    /// Whether the windows were closed before the verb, which then succeeds even if they are gone.
    pub may_be_gone: bool,
    pub faults: Vec<Fault>,
}

/// The result of [`Verbs::stop`].
pub struct Stopped {
    /// The status that the stop found.
    pub before: SessionStatus,
    /// The window that was open or, if the session was idle, the last one.
    pub closed: Closed,
}

/// The result of [`Verbs::read`].
pub struct Summary {
    /// `None` if the windows cannot be read, in which case a fault says why.
    pub windows: Option<Vec<Window>>,
    pub faults: Vec<Fault>,
}

impl Summary {
    /// Returns the summary of the `loaded` windows. A failure to load them is the least important fault.
    pub fn new(loaded: Result<Vec<Window>>, mut faults: Vec<Fault>) -> Self {
        match loaded {
            Ok(windows) => Self { windows: Some(windows), faults },
            Err(error) => {
                faults.push(Fault::Incomplete(error));
                Self { windows: None, faults }
            }
        }
    }
}

/// Returns the window that a stop shows, given the status that it found.
///
/// Stopping an idle session shows its last window again, so that a script may stop a timed window late.
pub fn window_shown_by_stop(before: &SessionStatus) -> Option<WindowNumber> {
    match &before.window {
        Some(window) => Some(window.index),
        None if before.armed || before.pending.is_some() => None,
        None => before.last_window,
    }
}
