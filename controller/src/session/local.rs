//! The verbs for a session on this node, which is commanded through its board.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use perftap_common::control::{self, Begins, Client, EXIT, START, STOP, Session, StartRequest, Started};
use perftap_common::recording::{WindowNumber, directory};

use super::options::StartOptions;
use super::status;
use super::verbs::{
    Closed, ControlOptions, Fault, Inspected, Opened, StartMode, Stopped, Summary, Verbs,
    window_shown_by_stop,
};
use crate::load;
use crate::support::console;
use crate::support::failure::Failure;

/// A live session on this node.
pub struct LocalSession {
    client: Client,
    is_partial: bool,
}

impl LocalSession {
    /// Finds the session that `options` select, and waits up to `find_timeout` for it to appear.
    pub fn find(options: &ControlOptions, find_timeout: Duration) -> Result<Self> {
        Ok(Self::new(options.selector.find(find_timeout.min(options.timeout))?, options))
    }

    /// Commands `session`, whatever `options` select.
    pub fn new(session: Session, options: &ControlOptions) -> Self {
        let client = Client::new(session, options.timeout)
            .with_notice_handler(console::tell)
            .forwarding_to(options.forward_to.as_ref());
        Self { client, is_partial: options.is_partial }
    }

    /// Returns the directory that the session records in.
    pub fn output(&self) -> &Path {
        self.client.session.output()
    }

    /// Returns the session as of the last verb, or of [`Self::refresh`].
    pub fn session(&self) -> &Session {
        &self.client.session
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.client.timeout = timeout;
    }

    pub fn set_partial(&mut self, is_partial: bool) {
        self.is_partial = is_partial;
    }

    /// Reads the board again, and fails if the session has ended.
    pub fn refresh(&mut self) -> Result<()> {
        Ok(self.client.refresh()?)
    }

    /// Issues a start whose options have been checked, and forwards nothing.
    pub fn issue_start(&mut self, request: &StartRequest) -> control::Result<Started> {
        let started = self.client.start(request)?;
        self.warn_of_unsampled();
        Ok(started)
    }

    fn warn_of_unsampled(&self) {
        for warning in status::describe_unsampled(&self.client.session) {
            console::tell(&warning);
        }
    }

    /// Ends what [`Self::issue_start`] began, but not a window that it found open.
    pub fn stop_own(&mut self, started: &Started) -> control::Result<()> {
        if started.is_new {
            self.client.stop_started(started)?;
        }
        Ok(())
    }

    fn request(&self, options: &StartOptions) -> Result<StartRequest, Failure> {
        let request = options.request(&self.client.session.wanted.session.defaults)?;
        if self.client.forwards_itself() && request.timing.is_some() {
            return Err(Failure::usage(
                "nobody would be here to forward the start; give --forward-shm to `perftap run`",
            ));
        }
        Ok(StartRequest { is_partial: self.is_partial, ..request })
    }

    /// Returns the window of a start, or those that its schedule has opened and that are still on disk.
    pub fn windows_of(&self, started: &Started) -> Vec<WindowNumber> {
        if let Some(order) = &started.order {
            return vec![order.window];
        }
        let last_begun = self.client.session.wanted.last_begun_window();
        let mut windows = directory::windows(self.output()).unwrap_or_default();
        windows.retain(|window| Some(*window) > started.previous_window && Some(*window) <= last_begun);
        if windows.is_empty() {
            console::tell("no window was opened: its time or its trigger did not come");
        }
        windows
    }

    /// Returns the fault that `error` is: a tolerated one if that is allowed, and otherwise one of `kind`.
    fn fault(&self, error: control::Error, kind: fn(anyhow::Error) -> Fault) -> Fault {
        match error {
            control::Error::Silent(who) if self.is_partial => Fault::Tolerated(who),
            error => kind(error.into()),
        }
    }

    fn killed_ranks_fault(&self) -> Option<Fault> {
        self.client.check_ranks().err().map(|error| self.fault(error, Fault::Incidental))
    }

    /// Sends `command` on to AMD's agent, if there is one, and returns the fault if that fails.
    fn forward(&self, command: u32) -> Option<Fault> {
        self.client.forward(command).err().map(|error| Fault::Incidental(error.into()))
    }
}

impl Verbs for LocalSession {
    fn status(&self) -> Inspected {
        Inspected {
            status: status::with_agents(&self.client.session).with_unsampled_warnings(),
            faults: Vec::new(),
        }
    }

    fn start(&mut self, options: &StartOptions, mode: StartMode) -> Result<Opened> {
        let mut request = self.request(options)?;
        if self.client.forwards_itself() && request.duration_ns.is_some() {
            let message = "nobody would be here to forward the stop; \
                           use `perftap record --for`, or give --forward-shm to `perftap run`";
            return Err(Failure::usage(message).into());
        }
        if mode == StartMode::Arm {
            request.begins = Some(Begins::Armed { until_ns: None });
        }
        let started = self.client.start(&request)?;
        let mut status = status::without_agents(&self.client.session, &self.client.session.wanted);
        // The board no longer has the window if that was short enough to close already.
        status::set_window(&mut status, started.order.as_ref());
        let forwarding_fault = match mode {
            StartMode::Measure => self.forward(START),
            StartMode::Arm => None,
        };
        let warnings = status::describe_unsampled(&self.client.session);
        Ok(Opened { status, is_new: started.is_new, warnings, faults: Vec::from_iter(forwarding_fault) })
    }

    fn record(&mut self, options: &StartOptions, is_cancelled: &dyn Fn() -> bool) -> Result<Closed> {
        let request = self.request(options)?;
        let started = self.client.start(&request)?.require_new()?;
        let start_forwarding_fault = self.forward(START);
        self.warn_of_unsampled();
        match self.client.wait_until_finished(&started, is_cancelled) {
            Err(control::Error::Silent(who)) if self.is_partial => console::tell(&who),
            outcome => outcome?,
        }
        let mut faults = Vec::from_iter(start_forwarding_fault.or_else(|| self.forward(STOP)));
        faults.extend(self.killed_ranks_fault());
        Ok(Closed { windows: self.windows_of(&started), may_be_gone: false, faults })
    }

    fn stop(&mut self) -> Result<Stopped> {
        let (has_changed, silence) = match self.client.stop(None) {
            // The ranks that did answer have written their window files, so there is still a result.
            Err(silence @ control::Error::Silent(_)) if self.client.session.members.len() > 1 => {
                (true, Some(silence))
            }
            outcome => (outcome?, None),
        };
        let forwarding_fault = self.forward(STOP);
        let before = status::without_agents(&self.client.session, &self.client.before);
        let was_open = has_changed && before.window.is_some();
        let agents_fault = match silence {
            Some(silence) => Some(self.fault(silence, Fault::Incomplete)),
            None if was_open => self.killed_ranks_fault(),
            None => None,
        };
        let closed = Closed {
            windows: Vec::from_iter(window_shown_by_stop(&before)),
            may_be_gone: !was_open,
            faults: agents_fault.into_iter().chain(forwarding_fault).collect(),
        };
        Ok(Stopped { before, closed })
    }

    fn snapshot(&mut self, label: Option<&str>) -> Result<Closed> {
        let (window, answers) = self.client.snapshot(label, None)?;
        let fault = answers.err().map(|silence| self.fault(silence, Fault::Incomplete));
        Ok(Closed { windows: vec![window], may_be_gone: false, faults: Vec::from_iter(fault) })
    }

    fn exit(&mut self) -> Result<Closed> {
        self.client.exit()?;
        let windows = Vec::from_iter(self.client.before.begun_order().map(|order| order.window));
        Ok(Closed { windows, may_be_gone: false, faults: Vec::from_iter(self.forward(EXIT)) })
    }

    fn read(&self, closed: Closed) -> Summary {
        let Closed { windows, may_be_gone, mut faults } = closed;
        let loaded = load::load_windows(self.output(), &windows, &Default::default());
        let written = windows.iter().try_for_each(|window| self.client.check_whole(*window));
        match (loaded, written) {
            (Err(error), Ok(())) if may_be_gone => {
                console::tell(&format!("{error:#}"));
                Summary::new(Ok(Vec::new()), faults)
            }
            (loaded, written) => {
                faults.extend(written.err().map(|error| Fault::Incomplete(error.into())));
                Summary::new(loaded, faults)
            }
        }
    }

    fn name(&self) -> &str {
        self.client.session.name().as_str()
    }
}
