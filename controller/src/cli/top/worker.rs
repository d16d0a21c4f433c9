//! Reads and commands the sessions for `top`, on a thread of its own so that keys never wait for that.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use perftap_common::control::{Session, validate_label};
use perftap_common::name::Segment;
use perftap_common::recording::{WindowNumber, directory};

use super::keys::Action;
use super::panel;
use super::scene::{Scene, SessionRow, WindowPanel};
use super::usage::UsageMeter;
use crate::analysis::diff;
use crate::load;
use crate::output::status::SessionStatus;
use crate::output::text;
use crate::recording::label::write_label;
use crate::recording::read::ReadOptions;
use crate::recording::select::select_windows;
use crate::session::cluster::ClusterWatch;
use crate::session::status;
use crate::session::toggle::{self, OwnWindow, Toggled};
use crate::session::verbs::{Fault, Inspected};
use crate::support::terminal::{Style, printable};
use crate::support::units;

const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(400);

/// The pause after a refresh is at least this many times as long as the refresh took, which bounds the
/// share of a CPU that `top` takes.
const PAUSE_FACTOR: u32 = 3;

const MAX_DIFF_FUNCTIONS: usize = 8;

/// Sends scenes and performs actions until the sender of `actions` is dropped. Then it closes the windows
/// that it has opened, and returns the notices to print once the terminal is restored.
///
/// With a `cluster`, it shows that one session instead of those on this node.
pub fn serve(
    selected: Option<Segment>,
    cluster: Option<ClusterWatch>,
    actions: &Receiver<Action>,
    scenes: &Sender<Scene>,
) -> Vec<String> {
    let mut worker = Worker { selected, cluster, ..Worker::default() };
    loop {
        let began = Instant::now();
        worker.refresh_sessions();
        let _ = scenes.send(worker.scene());
        match actions.recv_timeout(MIN_REFRESH_INTERVAL.max(PAUSE_FACTOR * began.elapsed())) {
            Ok(action) => {
                worker.message = worker.perform(action).unwrap_or_else(|error| format!("{error:#}"))
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return worker.close_own_windows(),
        }
    }
}

/// A session that is live, or that has ended while `top` was running.
#[derive(Default)]
struct WatchedSession {
    status: SessionStatus,
    output: PathBuf,
    has_ended: bool,
    /// Why some or all of its nodes do not answer.
    silence: Option<String>,
    meter: UsageMeter,
    /// The latest window that `top` has opened in it.
    own_window: Option<OwnWindow>,
}

impl WatchedSession {
    fn update(&mut self, session: &Session) {
        self.meter.update(session);
        self.status = status::with_agents(session);
        self.output = session.output().into();
        self.has_ended = false;
    }

    /// Takes the status of a session on other nodes, whose use of CPUs and memory is not read.
    fn update_from_nodes(&mut self, Inspected { status, faults }: Inspected) {
        self.output = status.output.clone().into();
        self.has_ended = status.agents.is_empty();
        self.status = status;
        self.silence = faults.first().map(|fault| match fault {
            Fault::Incomplete(error) | Fault::Incidental(error) => error.to_string(),
            Fault::Tolerated(notice) => notice.clone(),
        });
    }

    fn row(&self) -> SessionRow {
        let usage = self.meter.usage.as_ref();
        SessionRow {
            name: self.status.session.clone(),
            agents: if self.has_ended { 0 } else { self.status.agents.len() }.to_string(),
            busy_cpus: usage.map_or("-".into(), |usage| format!("{:.2}", usage.busy_cpus)),
            memory: usage.map_or("-".into(), |usage| units::bytes(usage.resident_bytes)),
            state: match &self.silence {
                Some(why) if self.has_ended => printable(why).to_string(),
                Some(why) => format!("{}; {}", self.status.describe_state(), printable(why)),
                None if self.has_ended => "its job has ended".into(),
                None => self.status.describe_state(),
            },
        }
    }

    /// Returns the windows on disk, the latest last.
    fn windows(&self) -> Vec<WindowNumber> {
        select_windows(&self.output, None).unwrap_or_default()
    }

    fn render_diff_of_last_two(&self) -> Result<String> {
        let numbers = self.windows();
        let last_two =
            numbers.last_chunk::<2>().context("a diff needs two windows; space opens and closes one")?;
        let windows = load::load_windows_without_downloads(
            &self.output,
            last_two,
            &ReadOptions { keeps_time_slices: true, ..ReadOptions::default() },
        )?;
        let diff = diff::compare_windows([&windows[0], &windows[1]]);
        Ok(text::diff::render(&diff, MAX_DIFF_FUNCTIONS, Style { colour: false }))
    }
}

/// The panel of a closed window, which is kept so that the window is read only once.
struct CachedPanel {
    output: PathBuf,
    window: WindowNumber,
    panel: WindowPanel,
}

#[derive(Default)]
struct Worker {
    sessions: BTreeMap<Segment, WatchedSession>,
    selected: Option<Segment>,
    cluster: Option<ClusterWatch>,
    cached_panel: Option<CachedPanel>,
    diff: Option<String>,
    /// A label that was typed before there was any window.
    next_label: Option<String>,
    /// The result of the last action.
    message: String,
}

impl Worker {
    fn refresh_sessions(&mut self) {
        for watched in self.sessions.values_mut() {
            watched.has_ended = true;
        }
        match self.cluster.as_mut().map(ClusterWatch::refresh) {
            None => {
                for session in Session::all_live() {
                    self.sessions.entry(session.segment.clone()).or_default().update(&session);
                }
            }
            Some(Ok(inspected)) => {
                if let Ok(segment) = inspected.status.segment.parse() {
                    self.sessions.entry(segment).or_default().update_from_nodes(inspected);
                }
            }
            Some(Err(error)) => {
                for watched in self.sessions.values_mut() {
                    watched.silence = Some(error.to_string());
                }
            }
        }
        // A session that has ended stays on the list, so the descriptors of its meter are released here.
        for watched in self.sessions.values_mut().filter(|watched| watched.has_ended) {
            watched.meter = UsageMeter::default();
        }
        if self.selected.is_none() {
            self.selected = self.sessions.keys().next().cloned();
        }
    }

    fn scene(&mut self) -> Scene {
        Scene {
            sessions: self.sessions.values().map(WatchedSession::row).collect(),
            selected: self.selected_index(),
            panel: self.latest_panel(),
            diff: self.diff.clone(),
            message: self.message.clone(),
        }
    }

    fn selected_index(&self) -> usize {
        self.sessions.keys().position(|segment| Some(segment) == self.selected.as_ref()).unwrap_or(0)
    }

    fn latest_panel(&mut self) -> Option<WindowPanel> {
        let watched = self.sessions.get(self.selected.as_ref()?)?;
        let number = watched.windows().pop()?;
        if let Some(cached) = &self.cached_panel
            && cached.output == watched.output
            && cached.window == number
        {
            return Some(cached.panel.clone());
        }
        let window = load::load_live_window(&watched.output, number, &ReadOptions::default())?;
        let panel = panel::of(&window);
        let is_closed = !window.is_being_written && watched.status.window.is_none();
        self.cached_panel = is_closed.then(|| CachedPanel {
            output: watched.output.clone(),
            window: number,
            panel: panel.clone(),
        });
        Some(panel)
    }

    /// Performs `action`, and returns the message to show. Any action hides the diff.
    fn perform(&mut self, action: Action) -> Result<String> {
        let had_diff = self.diff.take().is_some();
        let index = self.selected_index();
        if let Action::MoveSelection(step) = action {
            if let Some(segment) = self.sessions.keys().nth(index.saturating_add_signed(step)) {
                self.selected = Some(segment.clone());
            }
            return Ok(String::new());
        }
        let (segment, watched) = self
            .sessions
            .iter_mut()
            .nth(index)
            .context("there is no session; launch a job with `perftap run`")?;
        match action {
            Action::ToggleWindow if watched.has_ended => bail!("its job has ended"),
            Action::ToggleWindow => {
                let toggled = match &mut self.cluster {
                    // The cluster's watch remembers its own window.
                    Some(cluster) => {
                        cluster.toggle(&mut self.next_label)?.map_or(Toggled::Opened(None), Toggled::Closed)
                    }
                    None => toggle::toggle(segment, &mut self.next_label)?,
                };
                match toggled {
                    Toggled::Closed(window) => return Ok(format!("closed window {window}")),
                    Toggled::Opened(own_window) => watched.own_window = own_window,
                }
            }
            Action::Label(text) => {
                let label = validate_label(&text)?;
                let Some(number) = watched.windows().pop() else {
                    self.next_label = Some(label);
                    return Ok("the first window will have that label".into());
                };
                self.cached_panel = None;
                write_label(&directory::window_path(&watched.output, number), &label)?;
                return Ok(format!("labelled window {number}"));
            }
            Action::ToggleDiff if !had_diff => self.diff = Some(watched.render_diff_of_last_two()?),
            Action::ToggleDiff | Action::MoveSelection(_) | Action::Quit => {}
        }
        Ok(String::new())
    }

    /// Closes the windows that `top` has opened, but nobody else's, and returns a notice for each.
    fn close_own_windows(&self) -> Vec<String> {
        let mut notices = Vec::new();
        match self.cluster.as_ref().map(ClusterWatch::close_own_window) {
            Some(Ok(Some(window))) => notices.push(format!("closed window {window}")),
            Some(Err(error)) => notices.push(error.to_string()),
            Some(Ok(None)) | None => {}
        }
        for (segment, watched) in &self.sessions {
            let Some(own_window) = watched.own_window else { continue };
            match own_window.close(segment) {
                Ok(Some((session, window))) => notices.push(format!("closed window {window} of {session}")),
                Ok(None) => {}
                Err(error) => notices.push(error.to_string()),
            }
        }
        notices
    }
}
