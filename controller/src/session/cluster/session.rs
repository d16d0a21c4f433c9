//! The verbs for a session on several nodes.
//!
//! A start has two phases. First every node *prepares*: it arms the window under an agreed number, or sets
//! the schedule. If any node fails, the others abort. Otherwise they all *commit*, and a window begins at
//! one instant, which each node converts to its own clock.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use perftap_common::clock;
use perftap_common::control::ScheduleKind;
use perftap_common::recording::{WindowNumber, directory};

use super::clocks;
use super::connection::{Connection, Nodes, Replies};
use super::message::{NodeCommand, NodeError, Preparation, SessionQuery};
use super::node_errors::{self, NO_WINDOW_PREFIX};
use super::slurm::SlurmJob;
use crate::load;
use crate::output::status::SessionStatus;
use crate::session::find;
use crate::session::options::{ScheduleOptions, StartOptions};
use crate::session::verbs::{
    Closed, ControlOptions, Fault, Inspected, Opened, StartMode, Stopped, Summary, Verbs,
    window_shown_by_stop,
};
use crate::support::console;
use crate::support::failure::{ExitStatus, Failure};

/// A window begins this long after the commit is sent, plus [`BEGIN_DELAY_ROUND_TRIPS`] round trips. In
/// that time each helper tells its agents, and they get ready.
const BEGIN_DELAY: Duration = Duration::from_millis(50);
const BEGIN_DELAY_ROUND_TRIPS: u64 = 4;

/// The first window of a schedule begins at least this much later still, since it has yet to be prepared.
const SCHEDULE_DELAY: Duration = Duration::from_millis(250);

/// How often `record` asks the nodes whether they have finished.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// How often `record` asks the nodes whether a flight recorder's trigger has fired.
const TRIGGER_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often `record` checks whether it has been cancelled.
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(20);
const STORE_SYMBOLS_TIMEOUT: Duration = Duration::from_secs(300);

/// A session on several nodes. It serves one verb, since a node that has failed is never asked again.
pub struct ClusterSession {
    connection: Connection,
    is_partial: bool,
    /// The merged status of all nodes, as of their last replies.
    status: SessionStatus,
    /// The lowest number that no node has used.
    next_window: WindowNumber,
    /// The highest number that any node has armed.
    armed_window: Option<WindowNumber>,
    /// The faults of nodes that still take part.
    node_faults: BTreeMap<String, NodeError>,
    /// The kind of schedule that the verb sets, if it sets one.
    kind: Option<ScheduleKind>,
    /// The latest status of each node that has answered the last command, without its agents.
    node_statuses: BTreeMap<String, SessionStatus>,
    /// How often the flight recorder has fired on each node that has one.
    firings: BTreeMap<String, u32>,
}

impl ClusterSession {
    /// Finds the session on each of `nodes` within `find_timeout`. Fails only if no node has it.
    pub fn connect(nodes: &Nodes, options: &ControlOptions, find_timeout: Duration) -> Result<Self> {
        if options.forward_to.is_some() {
            let message =
                "other nodes' commands are forwarded by their agents; give --forward-shm to `perftap run`";
            return Err(Failure::usage(message).into());
        }
        let mut connection = Connection::open(nodes, options.timeout)?;
        let job_id = connection.job_id();
        let naming_job = job_id.clone().or_else(find::enclosing_slurm_job);
        let variables = options.selector.variables_in_job(naming_job.as_deref());
        let replies = connection.broadcast(&NodeCommand::Open(SessionQuery {
            session: variables.session()?.map(|name| name.to_string()),
            segment: variables.named_segment().map(|segment| segment.to_string_lossy().into()),
            job: job_id.filter(|_| options.selector.name.is_none()),
            timeout: options.timeout,
            find_timeout: find_timeout.min(options.timeout),
            command_id: clock::unix_ns() ^ (u64::from(std::process::id()) << 32),
        }));
        if replies.is_empty()
            && let Some(failure) = node_errors::combine("", &connection.failed)
        {
            return Err(failure.into());
        }
        let mut session = Self {
            connection,
            is_partial: options.is_partial,
            status: SessionStatus::default(),
            next_window: WindowNumber(1),
            armed_window: None,
            node_faults: BTreeMap::new(),
            kind: None,
            node_statuses: BTreeMap::new(),
            firings: BTreeMap::new(),
        };
        session.merge_replies(replies);
        session.classify_nodes_without_session();
        Ok(session)
    }

    fn classify_nodes_without_session(&mut self) {
        // An allocation may have nodes that the job's ranks do not use.
        let may_have_unused_nodes = match self.status.ranks_expected {
            Some(expected) => self.status.ranks() >= expected as usize,
            None => self.connection.job.is_some(),
        };
        if may_have_unused_nodes {
            self.connection.exclude_failed(|error| error.status == ExitStatus::NO_SESSION);
        }
        // The session exists, so a node that lacks it counts as one whose agents do not answer.
        for error in self.connection.failed.values_mut() {
            if error.status == ExitStatus::NO_SESSION {
                error.status = ExitStatus::NO_ANSWER;
            }
        }
    }

    fn broadcast(&mut self, command: &NodeCommand) {
        let replies = self.connection.broadcast(command);
        self.merge_replies(replies);
    }

    /// Reads the status again. Fails if no node answers, or if the session has ended on all that do.
    pub fn refresh(&mut self) -> Result<()> {
        self.broadcast(&NodeCommand::Refresh);
        match self.failure("") {
            Some(failure) if !self.has_active_nodes() => Err(failure.into()),
            _ => Ok(()),
        }
    }

    fn merge_replies(&mut self, replies: Replies) {
        let mut statuses = Vec::new();
        self.node_statuses.clear();
        for (node, received) in replies {
            let reply = received.reply;
            let next_window = WindowNumber(reply.next_window);
            self.next_window = self.next_window.max(next_window);
            if reply.statuses.iter().any(|status| status.armed) {
                self.armed_window = self.armed_window.max(Some(next_window));
            }
            if let Some(fault) = reply.fault {
                self.node_faults.insert(node.clone(), fault);
            }
            if let Some(pending) = reply.statuses.iter().find_map(|status| status.flight_recorder.as_ref()) {
                self.firings.insert(node.clone(), pending.fired);
            }
            if let Some(status) = reply.statuses.first() {
                self.node_statuses.insert(node, SessionStatus { agents: Vec::new(), ..status.clone() });
            }
            statuses.extend(reply.statuses);
        }
        if let Some(merged) = SessionStatus::merge(statuses) {
            self.status = merged;
        }
    }

    /// Returns the nodes that have what the verb starts: an open window, or a pending schedule of its kind.
    fn busy_nodes(&self) -> Vec<&str> {
        let is_busy = |status: &SessionStatus| match self.kind {
            None => status.window.is_some(),
            Some(ScheduleKind::Windows) => status.window.is_some() || status.schedule().is_some(),
            Some(ScheduleKind::FlightRecorder) => status.flight_recorder.is_some(),
        };
        self.node_statuses.iter().filter(|(_, status)| is_busy(status)).map(|(node, _)| &**node).collect()
    }

    /// Returns all that has gone wrong on any node as one failure, whose message begins with `prefix`.
    fn failure(&self, prefix: &str) -> Option<Failure> {
        node_errors::combine(prefix, self.connection.failed.iter().chain(&self.node_faults))
    }

    fn has_active_nodes(&self) -> bool {
        self.connection.active_nodes() > 0
    }

    /// Returns the fault that `error` is. A partial verb tolerates silence, as long as some node answers.
    fn fault(&self, error: anyhow::Error) -> Fault {
        if self.is_partial && ExitStatus::of(&error) == ExitStatus::NO_ANSWER && self.has_active_nodes() {
            Fault::Tolerated(error.to_string())
        } else {
            Fault::Incomplete(error)
        }
    }

    /// Aborts the start everywhere if any node has failed. A partial start goes on with the other nodes,
    /// unless there are none or the options are at fault.
    fn abort_if_any_failed(&mut self) -> Result<()> {
        let Some(failure) = self.failure(NO_WINDOW_PREFIX) else { return Ok(()) };
        if !self.is_partial || !self.has_active_nodes() || failure.status() == ExitStatus::USAGE {
            self.connection.broadcast(&NodeCommand::Abort);
            return Err(failure.into());
        }
        if let Some(notice) = self.failure("going on without ") {
            console::tell(&notice.to_string());
        }
        self.connection.exclude_failed(|_| true);
        Ok(())
    }

    /// Runs both phases of a start. Returns false if every node had been started already.
    fn start_in_two_phases(&mut self, options: &StartOptions, mode: StartMode) -> Result<bool> {
        let is_deferred = options.schedule.is_deferred();
        let measure = options.measure.with_file_contents()?;
        self.abort_if_any_failed()?;
        self.kind = options.schedule.kind();
        let is_started =
            self.kind.map_or(self.status.window.is_some(), |kind| self.status.pending_of(kind).is_some());
        if is_started {
            if self.busy_nodes().len() < self.connection.active_nodes() {
                let busy = self.busy_nodes().join(",");
                bail!("only {busy} is measuring or waiting; close that with `perftap stop` first");
            }
            return Ok(false);
        }

        let clocks = clocks::compare(&mut self.connection);
        let begin_delay_ns = clock::nanos(BEGIN_DELAY) + BEGIN_DELAY_ROUND_TRIPS * clocks.round_trip_ns;
        let earliest_unix_ns = clock::unix_ns() + begin_delay_ns + clock::nanos(SCHEDULE_DELAY);
        let preparation = Preparation {
            measure,
            schedule: options.schedule.with_absolute_time(earliest_unix_ns),
            window: self.next_window,
            is_partial: self.is_partial,
            is_arming: mode == StartMode::Arm,
            // An armed node offers its armed number, which is the agreed one unless another node is ahead.
            is_armed: self.armed_window == Some(self.next_window),
            clocks: Vec::new(),
        };
        let replies = self.connection.send_each(|nodes| {
            let offsets = clocks.offsets.iter().filter(|(node, _)| nodes.len() > 1 || *node == nodes[0]);
            NodeCommand::Prepare(Box::new(Preparation {
                clocks: offsets.cloned().collect(),
                ..preparation.clone()
            }))
        });
        self.merge_replies(replies);
        self.abort_if_any_failed()?;

        if is_deferred || mode == StartMode::Arm {
            self.broadcast(&NodeCommand::Commit);
        } else {
            self.broadcast(&NodeCommand::BeginAt(clock::unix_ns() + begin_delay_ns));
        }
        self.abort_if_any_failed()?;
        Ok(true)
    }

    /// Waits until no node is busy, `limit` has passed, or `is_cancelled` returns true.
    fn wait_while_busy(&mut self, limit: Duration, is_cancelled: &dyn Fn() -> bool) {
        let began = Instant::now();
        let mut refreshed = began;
        while !self.busy_nodes().is_empty() && began.elapsed() < limit && !is_cancelled() {
            std::thread::sleep(CANCEL_POLL_INTERVAL.min(limit.saturating_sub(began.elapsed())));
            if refreshed.elapsed() > REFRESH_INTERVAL {
                self.broadcast(&NodeCommand::Refresh);
                refreshed = Instant::now();
            }
        }
    }

    /// Saves the flight recorders of all nodes whenever the trigger has fired on any, until that has happened
    /// as often as `schedule` says. Returns the windows that it has saved.
    ///
    /// An agent knows only its own node's board, so nothing but a controller can pass a firing on.
    fn relay_firings(
        &mut self,
        schedule: &ScheduleOptions,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Vec<WindowNumber> {
        // A count of 0 means no end.
        let wanted = match schedule.count.unwrap_or(1) {
            0 => usize::MAX,
            count => count as usize,
        };
        let mut windows = Vec::new();
        let mut relayed = BTreeMap::new();
        while windows.len() < wanted && !self.busy_nodes().is_empty() && !is_cancelled() {
            let is_new = |(node, fired): &(&String, &u32)| *fired > relayed.get(*node).unwrap_or(&0);
            let Some((node, _)) = self.firings.iter().find(is_new) else {
                std::thread::sleep(TRIGGER_POLL_INTERVAL);
                self.broadcast(&NodeCommand::Refresh);
                continue;
            };
            console::tell(&format!(
                "the trigger has fired on {node}; saving the flight recorders of all nodes"
            ));
            windows.extend(self.save_recorders(schedule.label.clone()));
            // The snapshot also serves the nodes that have fired meanwhile.
            relayed = self.firings.clone();
        }
        windows
    }

    /// Saves the flight recorders of all nodes, and returns the window unless none has answered.
    fn save_recorders(&mut self, label: Option<String>) -> Option<WindowNumber> {
        let replies = self.connection.broadcast(&NodeCommand::Snapshot(label, self.next_window));
        let saved = replies.values().filter_map(|received| received.reply.saved_window).max();
        self.merge_replies(replies);
        saved
    }

    /// Ends a verb that has closed `windows`: collects its fault, and has each node store its symbols.
    fn finish(&mut self, mut windows: Vec<WindowNumber>) -> Closed {
        let error = self.end_of_job().or_else(|| self.failure("").map(Into::into));
        self.connection.broadcast_within(STORE_SYMBOLS_TIMEOUT, &NodeCommand::StoreSymbols(windows.clone()));
        if error.is_none() {
            // A window that was stopped before its instant came has never existed.
            windows.retain(|window| Some(*window) <= self.status.last_window);
        }
        Closed { windows, may_be_gone: false, faults: Vec::from_iter(error.map(|error| self.fault(error))) }
    }

    /// Returns the error that says so if the Slurm job has ended, which explains why nodes have failed.
    fn end_of_job(&self) -> Option<anyhow::Error> {
        let job = self.connection.job.as_ref().filter(|_| !self.connection.failed.is_empty())?;
        SlurmJob::find(&job.id).err().filter(|error| ExitStatus::of(error) == ExitStatus::NO_SESSION)
    }
}

impl Verbs for ClusterSession {
    fn status(&self) -> Inspected {
        let fault = self.failure("").map(|failure| self.fault(failure.into()));
        Inspected { status: self.status.clone().with_unsampled_warnings(), faults: Vec::from_iter(fault) }
    }

    fn start(&mut self, options: &StartOptions, mode: StartMode) -> Result<Opened> {
        let is_new = self.start_in_two_phases(options, mode)?;
        let warnings = self.status.describe_unsampled();
        Ok(Opened { status: self.status.clone(), is_new, warnings, faults: Vec::new() })
    }

    fn record(&mut self, options: &StartOptions, is_cancelled: &dyn Fn() -> bool) -> Result<Closed> {
        let mut first = self.next_window;
        if !self.start_in_two_phases(options, StartMode::Measure)? {
            bail!(
                "a window is open or pending already; try again once it has closed, or close it with \
                 `perftap stop`, which also cancels any schedule"
            );
        }
        for warning in self.status.describe_unsampled() {
            console::tell(&warning);
        }
        if options.schedule.last.is_some() {
            let windows = self.relay_firings(&options.schedule, is_cancelled);
            self.broadcast(&NodeCommand::Stop(true));
            return Ok(self.finish(windows));
        }
        let mut limit = Duration::MAX;
        let mut own_window = None;
        if !options.schedule.is_deferred() {
            // Another run in the same directory may have taken the agreed number meanwhile.
            let open_window = self.status.window.as_ref().map(|window| window.index);
            first = open_window.or(self.status.last_window).unwrap_or(first);
            own_window = Some(first);
            limit = options.schedule.duration.unwrap_or(limit);
        }
        self.wait_while_busy(limit, is_cancelled);
        self.broadcast(&NodeCommand::Stop(true));
        // The flight recorder may have saved later windows meanwhile.
        let last = own_window.or(self.status.last_window).map_or(0, |last| last.0);
        Ok(self.finish((first.0..=last).map(WindowNumber).collect()))
    }

    fn stop(&mut self) -> Result<Stopped> {
        let before = self.status.clone();
        self.broadcast(&NodeCommand::Stop(false));
        let closed = self.finish(Vec::from_iter(window_shown_by_stop(&before)));
        Ok(Stopped { before, closed })
    }

    fn snapshot(&mut self, label: Option<&str>) -> Result<Closed> {
        let saved = self.save_recorders(label.map(Into::into));
        Ok(self.finish(Vec::from_iter(saved)))
    }

    fn exit(&mut self) -> Result<Closed> {
        let open_window = self.status.window.as_ref().map(|window| window.index);
        self.broadcast(&NodeCommand::Exit);
        Ok(self.finish(Vec::from_iter(open_window)))
    }

    /// Reads the window files that this node can see, which are all of them on a shared file system.
    fn read(&self, closed: Closed) -> Summary {
        let output = Path::new(&self.status.output);
        let mut visible = closed.windows.clone();
        visible.retain(|window| directory::has_window_files(output, *window));
        let windows = match load::load_windows(output, &visible, &Default::default()) {
            Ok(windows) => windows,
            Err(error) => return Summary::new(Err(error), Vec::new()),
        };
        if !closed.windows.is_empty()
            && windows.last().is_none_or(|last| last.host_count < self.status.hosts())
        {
            console::tell(&format!(
                "some nodes have recorded in a {} of their own; \
                 copy those into one directory, and give that to `perftap report`",
                output.display()
            ));
        }
        Summary::new(Ok(windows), closed.faults)
    }

    fn name(&self) -> &str {
        &self.status.session
    }
}
