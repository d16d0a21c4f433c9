//! Where a session on several nodes is.

use std::time::Duration;

use perftap_common::control::DEFAULT_TIMEOUT;

use crate::session::cluster::{NodeList, Nodes};
use crate::session::find::SessionSelector;
use crate::session::verbs::ControlOptions;
use crate::support::failure::Failure;

/// The nodes of a session that runs on several machines, for [`Session::connect`](crate::Session::connect).
///
/// Each call on such a session runs the `perftap` command on every node, through `srun` or `ssh`, and so
/// takes as long as those take to start. A node runs the `perftap` that is on this process's `PATH` if it
/// has that file too, and otherwise the one on its own `PATH`. That must be of the same version as this
/// library. Windows are read from the session's directory, so the nodes should share it with this machine.
///
/// ```no_run
/// use std::time::Duration;
/// use perftap::{Cluster, Options, Session};
///
/// let mut session = Session::connect(&Cluster::job("42"))?;
/// let window = session.record(Duration::from_secs(5), &Options::new())?;
/// for process in &window.processes {
///     println!("rank {:?} on {}: {} samples", process.rank, process.host, process.samples);
/// }
///
/// let mut service = Session::connect(&Cluster::hosts("web[1-4]").session("api"))?;
/// println!("{} agents", service.status()?.agents.len());
/// # Ok::<(), perftap::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Cluster {
    nodes: UnparsedNodes,
    session: Option<String>,
    timeout: Duration,
}

#[derive(Clone, Debug)]
enum UnparsedNodes {
    Job(String),
    Hosts(String),
}

impl Cluster {
    /// Reaches every node of a running Slurm job through `srun`, as `--job` does. The `id` is as `squeue`
    /// shows it, such as `42` or `42_7`.
    pub fn job(id: &str) -> Self {
        Self::new(UnparsedNodes::Job(id.into()))
    }

    /// Reaches hosts through `ssh`, as `--hosts` does. The `list` is in Slurm's notation, as in
    /// `n[1-4],login`.
    pub fn hosts(list: &str) -> Self {
        Self::new(UnparsedNodes::Hosts(list.into()))
    }

    fn new(nodes: UnparsedNodes) -> Self {
        Self { nodes, session: None, timeout: DEFAULT_TIMEOUT }
    }

    /// Names the session, as `-s` does. The default is `$PERFTAP_SESSION`, the Slurm job's session, or the
    /// only one there is.
    pub fn session(mut self, name: &str) -> Self {
        self.session = Some(name.into());
        self
    }

    /// Sets how long to wait for the nodes and their agents, from connecting on. The default is 5 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    pub(super) fn to_nodes(&self) -> Result<Nodes, Failure> {
        let list = match &self.nodes {
            UnparsedNodes::Job(id) => {
                NodeList::Job(id.parse().map_err(|error| Failure::Usage(format!("{id:?}: {error}")))?)
            }
            UnparsedNodes::Hosts(list) => {
                NodeList::Hosts(list.parse().map_err(|error| Failure::Usage(format!("{list:?}: {error}")))?)
            }
        };
        // The program that links this library is not `perftap`, so it cannot be the nodes' helper itself.
        // With an empty path, each node searches its own `PATH`.
        let on_path = which::which("perftap").ok().and_then(|path| std::path::absolute(path).ok());
        Ok(Nodes { list, program: on_path.unwrap_or_default() })
    }

    pub(super) fn to_options(&self) -> Result<ControlOptions, Failure> {
        let selector = SessionSelector::parse(self.session.as_deref(), None).map_err(Failure::usage)?;
        Ok(ControlOptions { selector, timeout: self.timeout, ..ControlOptions::default() })
    }
}
