//! Follows a session on several nodes for `top`, and opens and closes its windows.

use std::time::{Duration, Instant};

use anyhow::Result;
use perftap_common::recording::WindowNumber;

use super::connection::Nodes;
use super::session::ClusterSession;
use crate::session::find::RESTORE_TIMEOUT;
use crate::session::options::StartOptions;
use crate::session::verbs::{ControlOptions, Fault, Inspected, StartMode, Verbs};

/// Each connection is a step of Slurm's, so nodes that have failed are tried again only this often.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(30);

pub struct ClusterWatch {
    nodes: Nodes,
    options: ControlOptions,
    /// The connection that reads the status. Each verb has another, as [`ClusterSession`] requires.
    reader: ClusterSession,
    connected_at: Instant,
    /// The latest window that [`Self::toggle`] has opened.
    own_window: Option<WindowNumber>,
}

impl ClusterWatch {
    pub fn connect(nodes: Nodes, options: ControlOptions) -> Result<Self> {
        let reader = ClusterSession::connect(&nodes, &options, RESTORE_TIMEOUT)?;
        Ok(Self { nodes, options, reader, connected_at: Instant::now(), own_window: None })
    }

    fn connect_again(&self) -> Result<ClusterSession> {
        ClusterSession::connect(&self.nodes, &self.options, RESTORE_TIMEOUT)
    }

    /// Asks the nodes for their status. Fails if none of them answers.
    pub fn refresh(&mut self) -> Result<Inspected> {
        if !self.reader.status().faults.is_empty() && self.connected_at.elapsed() > RECONNECT_INTERVAL {
            self.connected_at = Instant::now();
            if let Ok(reader) = self.connect_again() {
                self.reader = reader;
            }
        }
        self.reader.refresh()?;
        Ok(self.reader.status())
    }

    /// Closes the open window, and returns its number. If there is none, opens one and takes `label` for it.
    pub fn toggle(&mut self, label: &mut Option<String>) -> Result<Option<WindowNumber>> {
        let mut session = self.connect_again()?;
        if let Some(window) = session.status().status.window {
            return stop(&mut session).map(|()| Some(window.index));
        }
        let mut options = StartOptions::default();
        options.schedule.label = label.take();
        let opened = session.start(&options, StartMode::Measure)?;
        self.own_window = opened.status.window.filter(|_| opened.is_new).map(|window| window.index);
        Ok(None)
    }

    /// Closes the window that [`Self::toggle`] has opened, and returns its number if it was still open.
    pub fn close_own_window(&self) -> Result<Option<WindowNumber>> {
        let Some(own_window) = self.own_window else { return Ok(None) };
        let mut session = self.connect_again()?;
        if session.status().status.window.is_none_or(|window| window.index != own_window) {
            return Ok(None);
        }
        stop(&mut session).map(|()| Some(own_window))
    }
}

fn stop(session: &mut ClusterSession) -> Result<()> {
    for fault in session.stop()?.closed.faults {
        if let Fault::Incomplete(error) | Fault::Incidental(error) = fault {
            return Err(error);
        }
    }
    Ok(())
}
