//! A live session, on this machine or on a cluster.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use perftap_common::control;

use super::cluster::Cluster;
use super::error::{Error, classify};
use super::options::Options;
use super::schedule::Schedule;
use crate::output::json::DumpJson;
use crate::output::records::{Dump, Status, Window};
use crate::session::cluster::{self, ClusterSession, Nodes};
use crate::session::dump;
use crate::session::find::{LAUNCH_TIMEOUT, RESTORE_TIMEOUT, SessionSelector};
use crate::session::local::LocalSession;
use crate::session::options::ScheduleOptions;
use crate::session::verbs::{Closed, ControlOptions, Fault, Opened, StartMode, Verbs};
use crate::support::console;
use crate::support::failure::Failure;

/// A live session of this user's, on this machine or on a [`Cluster`].
///
/// Each method does what the verb of the same name does, and returns once every agent has carried it out.
pub struct Session(Location);

enum Location {
    Local(Box<LocalSession>),
    Remote(Box<RemoteSession>),
}

/// What it takes to reach a session on other nodes. As with the command, each call has its own connection.
/// So no step stays in the Slurm job between calls, and a node that has failed once is tried again.
struct RemoteSession {
    nodes: Nodes,
    options: ControlOptions,
    name: String,
    output: PathBuf,
}

impl Session {
    /// Opens a session on this machine. It waits up to a second, in case the job has only just been launched.
    pub fn open(name: &str) -> Result<Self, Error> {
        classify(|| {
            let selector = SessionSelector::parse(Some(name), None).map_err(Failure::usage)?;
            Ok(Self::local(selector.find(LAUNCH_TIMEOUT)?))
        })
    }

    /// Opens a session on the nodes of `cluster`. This fails only if none of them has it.
    pub fn connect(cluster: &Cluster) -> Result<Self, Error> {
        classify(|| {
            let (nodes, mut options) = (cluster.to_nodes()?, cluster.to_options()?);
            let status = ClusterSession::connect(&nodes, &options, LAUNCH_TIMEOUT)?.status().status;
            // Later calls must mean this session, even once it is no longer the only one.
            options.selector.name = Some(status.session.parse()?);
            let remote = RemoteSession { nodes, options, name: status.session, output: status.output.into() };
            Ok(Self(Location::Remote(Box::new(remote))))
        })
    }

    /// Returns all of this user's live sessions on this machine.
    pub fn list() -> Vec<Self> {
        control::Session::all_live().into_iter().map(Self::local).collect()
    }

    fn local(session: control::Session) -> Self {
        Self(Location::Local(Box::new(LocalSession::new(session, &ControlOptions::default()))))
    }

    /// Sets how long to wait for the agents. The default is 5 s.
    pub fn set_timeout(&mut self, timeout: Duration) {
        match &mut self.0 {
            Location::Local(local) => local.set_timeout(timeout),
            Location::Remote(remote) => remote.options.timeout = timeout,
        }
    }

    /// Sets whether to go on without the agents and nodes that refuse or do not answer, as `--partial` does.
    /// By default, one of them fails the call, and undoes a start everywhere.
    pub fn set_partial(&mut self, is_partial: bool) {
        match &mut self.0 {
            Location::Local(local) => local.set_partial(is_partial),
            Location::Remote(remote) => remote.options.is_partial = is_partial,
        }
    }

    /// Returns the name of the session.
    pub fn name(&self) -> &str {
        match &self.0 {
            Location::Local(local) => local.name(),
            Location::Remote(remote) => &remote.name,
        }
    }

    /// Returns the directory that the session records in.
    pub fn output(&self) -> &Path {
        match &self.0 {
            Location::Local(local) => local.output(),
            Location::Remote(remote) => &remote.output,
        }
    }

    /// Returns the session's agents and its pending schedule, as they are now.
    pub fn status(&mut self) -> Result<Status, Error> {
        if let Location::Local(local) = &mut self.0 {
            classify(|| local.refresh())?;
        }
        self.call(|verbs| {
            let inspected = verbs.status();
            check_faults(inspected.faults)?;
            Ok(inspected.status.into())
        })
    }

    /// Returns where every thread of the job is now. The nodes that do not answer are in its warnings.
    pub fn dump(&mut self) -> Result<Dump, Error> {
        let dump = classify(|| match &mut self.0 {
            Location::Local(local) => {
                local.refresh()?;
                Ok(dump::of_session(local.session(), dump::DEFAULT_TIMEOUT))
            }
            Location::Remote(remote) => {
                let timeout = remote.options.timeout.max(dump::DEFAULT_TIMEOUT);
                Ok(cluster::dump(&remote.nodes, &remote.options.selector, timeout)?.0)
            }
        })?;
        Ok(Dump::of(&DumpJson::of(&dump)))
    }

    /// Opens the events now, so that the next start with no other options is immediate.
    pub fn arm(&mut self, options: &Options) -> Result<(), Error> {
        self.issue_start(options, ScheduleOptions::default(), StartMode::Arm).map(drop)
    }

    /// Opens a window, and returns its number once every agent measures. If one is open already, that goes
    /// on.
    pub fn start(&mut self, options: &Options) -> Result<u32, Error> {
        let status = self.issue_start(options, ScheduleOptions::default(), StartMode::Measure)?.status;
        // On a cluster, a short window may have closed by the time that the nodes answer.
        let number = status.window.map(|window| window.index).or(status.last_window);
        classify(|| Ok(number.context("the session did not take the start")?.0))
    }

    /// Has the agents open windows on `schedule`, or run a flight recorder, and returns without waiting for
    /// that. A session can have one of each at a time, and a second one fails.
    ///
    /// The schedule outlives this program. [`status`](Self::status) shows it while it is pending,
    /// [`stop`](Self::stop) cancels it, and [`Recording`](crate::Recording) reads its windows.
    pub fn schedule(&mut self, schedule: &Schedule, options: &Options) -> Result<(), Error> {
        let schedule = classify(|| Ok(schedule.to_options()?))?;
        if self.issue_start(options, schedule, StartMode::Measure)?.is_new {
            Ok(())
        } else {
            Err(Error::Failed("a schedule is pending already; cancel it with `stop` first".into()))
        }
    }

    /// Saves what the flight recorder holds as a window, and returns that. The recorder goes on.
    ///
    /// It fails unless a schedule with [`Schedule::last`] is pending.
    pub fn snapshot(&mut self, label: Option<&str>) -> Result<Window, Error> {
        let label =
            classify(|| Ok(label.map(control::validate_label).transpose().map_err(Failure::usage)?))?;
        self.call(|verbs| {
            let closed = verbs.snapshot(label.as_deref())?;
            read_window(verbs, closed)?.context("no window was saved")
        })
    }

    /// Closes the open window and returns it, or `None` if none was open. It also cancels a schedule.
    pub fn stop(&mut self) -> Result<Option<Window>, Error> {
        self.call(|verbs| {
            let mut stopped = verbs.stop()?;
            if stopped.before.window.is_none() {
                stopped.closed.windows.clear();
            }
            read_window(verbs, stopped.closed)
        })
    }

    /// Takes one window, which ends early if the job does. It fails if a window is open already.
    pub fn record(&mut self, duration: Duration, options: &Options) -> Result<Window, Error> {
        let start =
            classify(|| Ok(options.clone().duration(duration).to_start(ScheduleOptions::default())?))?;
        self.call(|verbs| {
            let closed = verbs.record(&start, &|| false)?;
            read_window(verbs, closed)?.context("no window was opened")
        })
    }

    /// Closes an open window and retires the agents. The job goes on.
    pub fn exit(mut self) -> Result<(), Error> {
        self.call(|verbs| check_faults(verbs.exit()?.faults))
    }

    fn issue_start(
        &mut self,
        options: &Options,
        schedule: ScheduleOptions,
        mode: StartMode,
    ) -> Result<Opened, Error> {
        let start = classify(|| Ok(options.to_start(schedule)?))?;
        self.call(|verbs| {
            let mut opened = verbs.start(&start, mode)?;
            check_faults(std::mem::take(&mut opened.faults))?;
            for warning in &opened.warnings {
                console::tell(warning);
            }
            Ok(opened)
        })
    }

    /// Runs one verb, and connects for it first if the session is on other nodes.
    fn call<T>(&mut self, verb: impl FnOnce(&mut dyn Verbs) -> anyhow::Result<T>) -> Result<T, Error> {
        classify(|| match &mut self.0 {
            Location::Local(local) => verb(&mut **local),
            Location::Remote(remote) => {
                verb(&mut ClusterSession::connect(&remote.nodes, &remote.options, RESTORE_TIMEOUT)?)
            }
        })
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Session").field(&self.name()).finish()
    }
}

/// Reads the window that a verb has closed. Returns `None` if it has closed none.
fn read_window(verbs: &dyn Verbs, closed: Closed) -> anyhow::Result<Option<Window>> {
    let Some(&number) = closed.windows.last() else {
        check_faults(closed.faults)?;
        return Ok(None);
    };
    let summary = verbs.read(closed);
    check_faults(summary.faults)?;
    match summary.windows.unwrap_or_default().last() {
        Some(window) => Ok(Some(Window::of(window))),
        None => bail!(
            "window {number} has no files on this machine; \
             copy the nodes' directories into one, and give that to `Recording::open`"
        ),
    }
}

/// Fails with the first fault that affects the result, and logs the others.
fn check_faults(faults: Vec<Fault>) -> anyhow::Result<()> {
    for fault in faults {
        match fault {
            Fault::Incomplete(error) => return Err(error),
            Fault::Incidental(error) => console::tell(&format!("{error:#}")),
            Fault::Tolerated(notice) => console::tell(&notice),
        }
    }
    Ok(())
}
