//! All that `top` reads and commands, on a thread of its own so that keys are never kept waiting.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use perftap_common::control::{Client, DEFAULT_TIMEOUT, Request, Session, parse_label};
use perftap_common::name::Segment;
use perftap_common::recording::{WindowNumber, directory};

use super::gauge::Gauge;
use super::panel::{self, Panel};
use crate::analysis::diff;
use crate::load;
use crate::output::text;
use crate::output::text::terminal::Style;
use crate::recording::read::Choice;
use crate::session::status::View;

const REFRESH: Duration = Duration::from_millis(400);

pub enum Command {
    Move(isize),
    Toggle,
    Label(String),
    Diff,
    Quit,
}

/// All that is on the screen, as text.
#[derive(Default)]
pub struct Scene {
    /// Name, agents, CPUs busy, memory and state.
    pub sessions: Vec<[String; 5]>,
    pub selected: usize,
    pub panel: Option<Panel>,
    pub diff: Option<String>,
    pub message: String,
}

/// A session that is live, or was while we watched.
struct Seen {
    view: View,
    output: PathBuf,
    has_ended: bool,
    gauge: Gauge,
    /// The order that we have given.
    opened: Option<u64>,
}

#[derive(Default)]
struct Worker {
    sessions: BTreeMap<Segment, Seen>,
    selected: Option<Segment>,
    /// A closed window is read once.
    closed: Option<(PathBuf, WindowNumber, Panel)>,
    diff: Option<String>,
    next_label: Option<String>,
    message: String,
}

/// Returns what to say once the screen is gone.
pub fn serve(first: Option<Segment>, commands: &Receiver<Command>, scenes: &Sender<Scene>) -> Vec<String> {
    let mut worker = Worker { selected: first, ..Worker::default() };
    loop {
        let began = Instant::now();
        let _ = scenes.send(worker.look());
        match commands.recv_timeout(REFRESH.max(3 * began.elapsed())) {
            Ok(command) => worker.message = worker.obey(command).unwrap_or_else(|error| format!("{error:#}")),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return worker.close_own_windows(),
        }
    }
}

impl Seen {
    fn update(&mut self, session: &Session) {
        self.gauge.update(session);
        (self.view, self.output, self.has_ended) = (View::of(session), session.output().into(), false);
    }

    fn row(&self) -> [String; 5] {
        let [cpus, memory] = self.gauge.cells.clone().unwrap_or_else(|| ["-".into(), "-".into()]);
        let (agents, doing) = if self.has_ended {
            (0, "its job has ended".into())
        } else {
            (self.view.agents.len(), self.view.doing())
        };
        [self.view.session.clone(), agents.to_string(), cpus, memory, doing]
    }

    /// The latest last.
    fn windows(&self) -> Vec<WindowNumber> {
        load::select(&self.output, None).unwrap_or_default()
    }
}

impl Worker {
    fn look(&mut self) -> Scene {
        self.sessions.values_mut().for_each(|seen| seen.has_ended = true);
        for session in Session::all_live() {
            let new = || Seen {
                view: View::default(),
                output: PathBuf::new(),
                has_ended: false,
                gauge: Gauge::default(),
                opened: None,
            };
            self.sessions.entry(session.segment.clone()).or_insert_with(new).update(&session);
        }
        // A gauge holds descriptors, and sessions that have ended stay on the list.
        self.sessions
            .values_mut()
            .filter(|seen| seen.has_ended)
            .for_each(|seen| seen.gauge = Gauge::default());
        self.selected = self.selected.take().or_else(|| self.sessions.keys().next().cloned());
        Scene {
            sessions: self.sessions.values().map(Seen::row).collect(),
            selected: self.position(),
            panel: self.panel(),
            diff: self.diff.clone(),
            message: self.message.clone(),
        }
    }

    fn position(&self) -> usize {
        self.sessions.keys().position(|segment| Some(segment) == self.selected.as_ref()).unwrap_or(0)
    }

    fn panel(&mut self) -> Option<Panel> {
        let seen = self.sessions.get(self.selected.as_ref()?)?;
        let number = seen.windows().pop()?;
        if let Some((.., panel)) =
            self.closed.as_ref().filter(|(output, closed, _)| (output, *closed) == (&seen.output, number))
        {
            return Some(panel.clone());
        }
        let window = load::load_live(&seen.output, number, &Choice::default())?;
        let panel = panel::of(&window);
        self.closed = (!window.is_being_written && seen.view.window.is_none())
            .then(|| (seen.output.clone(), number, panel.clone()));
        Some(panel)
    }

    /// Returns what to tell the user.
    fn obey(&mut self, command: Command) -> Result<String> {
        let had_diff = self.diff.take().is_some();
        if let Command::Move(step) = command {
            self.selected = self
                .sessions
                .keys()
                .nth(self.position().saturating_add_signed(step))
                .cloned()
                .or(self.selected.take());
            return Ok(String::new());
        }
        let position = self.position();
        let (segment, seen) = self
            .sessions
            .iter_mut()
            .nth(position)
            .context("there is no session; launch a job with `perftap run`")?;
        match command {
            Command::Toggle if seen.has_ended => bail!("its job has ended"),
            Command::Toggle => {
                let mut client = Client::new(Session::read(segment)?, DEFAULT_TIMEOUT);
                if let Some(order) = client.session.wanted.begun().cloned() {
                    client.stop(Some(order.id))?;
                    client.check_whole(order.window)?;
                    return Ok(format!("closed window {}", order.window));
                }
                let started =
                    client.start(&Request { label: self.next_label.take(), ..Request::default() })?;
                seen.opened = started.is_new.then_some(started.id);
                Ok(String::new())
            }
            Command::Label(text) => {
                let label = parse_label(&text).map_err(anyhow::Error::msg)?;
                let Some(number) = seen.windows().pop() else {
                    self.next_label = Some(label);
                    return Ok("the first window will have that label".into());
                };
                self.closed = None;
                load::relabel(&directory::window_path(&seen.output, number), &label)?;
                Ok(format!("labelled window {number}"))
            }
            Command::Diff if !had_diff => {
                self.diff = Some(last_two(&seen.output, &seen.windows())?);
                Ok(String::new())
            }
            Command::Diff | Command::Move(_) | Command::Quit => Ok(String::new()),
        }
    }

    /// A window that somebody else has opened is left open.
    fn close_own_windows(&self) -> Vec<String> {
        let close = |(segment, seen): (&Segment, &Seen)| {
            let (id, session) = (seen.opened?, Session::read(segment).ok()?);
            let (window, name) = (
                session.wanted.order.as_ref().filter(|order| order.id == id)?.window,
                session.name().clone(),
            );
            Some(
                Client::new(session, DEFAULT_TIMEOUT)
                    .stop(Some(id))
                    .map_or_else(|error| error.to_string(), |_| format!("closed window {window} of {name}")),
            )
        };
        self.sessions.iter().filter_map(close).collect()
    }
}

fn last_two(output: &Path, windows: &[WindowNumber]) -> Result<String> {
    let two = windows.last_chunk::<2>().context("a diff needs two windows; space opens and closes one")?;
    let windows = load::load(output, two, &Choice { has_blocks: true, ..Choice::default() })?;
    Ok(text::diff::render(&diff::of([&windows[0], &windows[1]]), 8, Style { colour: false }))
}
