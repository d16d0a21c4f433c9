//! The controller's public types. They do what the verbs do, and print nothing: notices go to `log`.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use perftap_common::clock;
use perftap_common::control::{self, Begins, Client, DEFAULT_TIMEOUT, Request, Started};
use perftap_common::recording::WindowNumber;
use perftap_common::spec;
use serde::de::DeserializeOwned;

use crate::cli::arguments::Which;
use crate::output::json;
use crate::output::records::{Status, Window};
use crate::session::measure_options::What;
use crate::session::status::View;
use crate::session::{find, libpfm};
use crate::support::failure::{self, Failure};
use crate::{analysis, load};

/// Why a call failed. Each message names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name or an option cannot be used.
    #[error("{0}")]
    Usage(String),
    /// There is no such session, or its job has ended.
    #[error("{0}")]
    NoSession(String),
    /// Some agent did not answer.
    #[error("{0}")]
    NoAnswer(String),
    /// Anything else, such as a full disk or a recording that is not there.
    #[error("{0}")]
    Failed(String),
}

fn typed<T>(call: impl FnOnce() -> anyhow::Result<T>) -> Result<T, Error> {
    call().map_err(|error| {
        let kind = match failure::status(&error) {
            failure::USAGE => Error::Usage,
            failure::NO_SESSION => Error::NoSession,
            failure::NO_ANSWER => Error::NoAnswer,
            _ => Error::Failed,
        };
        kind(format!("{error:#}"))
    })
}

fn plain<T: DeserializeOwned>(value: serde_json::Value) -> anyhow::Result<T> {
    Ok(serde_json::from_value(value)?)
}

fn number(started: &Started) -> anyhow::Result<WindowNumber> {
    Ok(started.order.as_ref().context("the session did not take the start")?.window)
}

fn plain_windows(windows: &[analysis::Window]) -> anyhow::Result<Vec<Window>> {
    windows.iter().map(|window| plain(json::window(window))).collect()
}

/// What one window measures, where that differs from its session's settings.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    label: Option<String>,
    duration: Option<Duration>,
    sample_event: Option<String>,
    what: What,
}

impl Options {
    /// The session's settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// A name for the window.
    pub fn label(mut self, label: &str) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Has the agents close the window after this long, as `--for` does.
    pub fn duration(mut self, duration: Duration) -> Self {
        self.duration = Some(duration);
        self
    }

    /// Events to count, as for `-e`.
    pub fn events(mut self, events: &str) -> Self {
        self.what.events.push(events.into());
        self
    }

    /// A metric to derive, as for `--metric`.
    pub fn metric(mut self, definition: &str) -> Self {
        self.what.metrics.push(definition.into());
        self
    }

    /// Samples a second; 0 for counters only.
    pub fn frequency(mut self, hertz: u64) -> Self {
        (self.what.frequency, self.what.period) = (Some(hertz), None);
        self
    }

    /// A sample for every so many events, instead.
    pub fn period(mut self, events: u64) -> Self {
        self.what.period = Some(events);
        self
    }

    /// Also measures how long each thread is blocked or waits for a CPU.
    pub fn off_cpu(mut self) -> Self {
        self.what.off_cpu = true;
        self
    }

    /// The event to sample on.
    pub fn sample_event(mut self, event: &str) -> Self {
        self.sample_event = Some(event.into());
        self
    }

    fn request(&self, defaults: &spec::Spec) -> Result<Request, String> {
        let mut what = self.what.clone();
        what.frequency.map(|hertz| spec::parse_hertz(&hertz.to_string())).transpose()?;
        what.period.map(|period| spec::parse_period(&period.to_string())).transpose()?;
        let sample_event = self.sample_event.as_ref().map(|event| libpfm::catalog().event(event));
        what.sample_event = sample_event.transpose().map_err(|error| error.to_string())?;
        Ok(Request {
            label: self.label.as_deref().map(control::parse_label).transpose()?,
            changes: what.changes(defaults).map_err(|error| error.to_string())?,
            duration_ns: self.duration.map(clock::nanos),
            ..Request::default()
        })
    }
}

/// A live session of this user's, on this machine.
pub struct Session(Client);

impl Session {
    /// Waits up to a second for it, in case its job has only just been launched.
    pub fn open(name: &str) -> Result<Self, Error> {
        typed(|| {
            let name = name.parse().map_err(|error| Failure::Usage(format!("{error}")))?;
            Ok(Self::of(find::find(&Which::of(Some(name), None), find::LAUNCH_GRACE)?))
        })
    }

    /// All that there are.
    pub fn list() -> Vec<Self> {
        control::Session::all_live().into_iter().map(Self::of).collect()
    }

    fn of(session: control::Session) -> Self {
        Self(Client::new(session, DEFAULT_TIMEOUT).telling(|notice| log::warn!("{notice}")))
    }

    /// How long to wait for the agents. By default 5 s.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.0.timeout = timeout;
    }

    /// The session's name.
    pub fn name(&self) -> &str {
        self.0.session.name().as_str()
    }

    /// The directory that it records in.
    pub fn output(&self) -> &Path {
        self.0.session.output()
    }

    /// Its agents, as they are now.
    pub fn status(&mut self) -> Result<Status, Error> {
        typed(|| {
            self.0.refresh()?;
            plain(serde_json::json!(View::of(&self.0.session)))
        })
    }

    /// Opens everything now, so that the next start with no other options is immediate.
    pub fn arm(&mut self, options: &Options) -> Result<(), Error> {
        typed(|| self.begin(options, Some(Begins::Held { until_ns: None })).map(drop))
    }

    /// Returns the window's number, once every agent measures. If one is open already, that goes on.
    pub fn start(&mut self, options: &Options) -> Result<u32, Error> {
        typed(|| Ok(number(&self.begin(options, None)?)?.0))
    }

    /// Closes the open window and returns it; `None` if none was open.
    pub fn stop(&mut self) -> Result<Option<Window>, Error> {
        typed(|| {
            self.0.stop(None)?;
            self.0.before.begun().map(|order| self.read(order.window)).transpose()
        })
    }

    /// Takes one window, which ends early if the job does. Fails if one is open already.
    pub fn record(&mut self, duration: Duration, options: &Options) -> Result<Window, Error> {
        typed(|| {
            let started = self.begin(&options.clone().duration(duration), None)?.if_new()?;
            self.0.see_through(&started, || false)?;
            self.read(number(&started)?)
        })
    }

    /// Closes an open window and retires the agents. The job goes on.
    pub fn exit(mut self) -> Result<(), Error> {
        typed(|| Ok(self.0.exit()?))
    }

    fn begin(&mut self, options: &Options, begins: Option<Begins>) -> anyhow::Result<Started> {
        let request = options.request(&self.0.session.wanted.session.defaults).map_err(Failure::Usage)?;
        Ok(self.0.start(&Request { begins, ..request })?)
    }

    fn read(&self, window: WindowNumber) -> anyhow::Result<Window> {
        self.0.check_whole(window)?;
        plain_windows(&load::load(self.output(), &[window], &Default::default())?)?
            .pop()
            .context("no window was read")
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Session").field(&self.name()).finish()
    }
}

/// The windows in a directory.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recording {
    /// In order. One that is damaged or still open has what can be read, and is not `complete`.
    pub windows: Vec<Window>,
}

impl Recording {
    /// Reads every window.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self, Error> {
        typed(|| {
            let numbers = load::select(directory.as_ref(), None)?;
            Ok(Self {
                windows: plain_windows(&load::load(directory.as_ref(), &numbers, &Default::default())?)?,
            })
        })
    }
}
