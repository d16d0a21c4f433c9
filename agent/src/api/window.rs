//! Opens and closes windows from inside the program, by acting as a controller of its own session.

use std::path::PathBuf;

use perftap_common::control::{Client, DEFAULT_TIMEOUT, StartRequest, Started, validate_label};
use perftap_common::recording::WindowNumber;

use super::error::Error;
use crate::proc::coverage;
use crate::sources::regions::job_side;

/// Opens a window, as `perftap start` does, and returns once every agent of the session is measuring.
///
/// ```no_run
/// perftap_agent::start(Some("solve"))?;
/// // The work to measure goes here.
/// perftap_agent::stop()?;
/// # Ok::<(), perftap_agent::Error>(())
/// ```
///
/// The session is that of the nearest agent, which is in this process or in one of its ancestors. The window
/// has the session's settings. If a window is open already, it stays open and no new one starts.
pub fn start(label: Option<&str>) -> Result<(), Error> {
    open(label).map(drop)
}

/// Closes the open window, as `perftap stop` does, and returns once it is on disk. If no window is open, this
/// does nothing.
pub fn stop() -> Result<(), Error> {
    close(None)
}

/// Opens a window, and returns a guard that closes it.
///
/// ```
/// # let output = std::env::temp_dir().join(format!("perftap-doc-{}", std::process::id()));
/// # let name = format!("doc-{}", std::process::id());
/// let _agent = perftap_agent::Agent::builder().session(&name).output(&output).start()?;
/// let window = perftap_agent::window("warm")?;
/// // The work to measure goes here.
/// window.close()?;
/// assert!(output.join("window-0001").exists());
/// # std::fs::remove_dir_all(output).unwrap();
/// # Ok::<(), perftap_agent::Error>(())
/// ```
///
/// If a window is open already, no new one starts, and the guard leaves that window open.
pub fn window(label: &str) -> Result<Window, Error> {
    open(Some(label)).map(|opened| Window { order_id: opened.order_id })
}

/// An open window. Dropping this closes the window and ignores any error, which [`Window::close`] returns.
#[derive(Debug)]
#[must_use = "the window closes when this is dropped"]
pub struct Window {
    /// The id of the order that opened the window. This is `None` if there is nothing for the guard to close.
    order_id: Option<u64>,
}

impl Window {
    /// Closes the window, and returns once it is on disk.
    pub fn close(mut self) -> Result<(), Error> {
        self.order_id.take().map_or(Ok(()), |order_id| close(Some(order_id)))
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let Some(order_id) = self.order_id {
            let _ = close(Some(order_id));
        }
    }
}

/// Connects to the session of the nearest agent.
fn connect() -> Result<Client, Error> {
    let (session, _) = coverage::nearest_agents().into_iter().next().ok_or(Error::NoAgent)?;
    Ok(Client::new(session, DEFAULT_TIMEOUT))
}

/// The window that is open after a start.
#[cfg_attr(not(feature = "preload"), allow(dead_code))]
pub(crate) struct Opened {
    /// The id of the order, or `None` if the window was open already.
    pub order_id: Option<u64>,
    pub number: Option<WindowNumber>,
    /// The directory of the recording.
    pub output: PathBuf,
}

/// Opens a window, unless one is open already.
pub(crate) fn open(label: Option<&str>) -> Result<Opened, Error> {
    let label = label.map(validate_label).transpose().map_err(|error| Error::Setting(error.to_string()))?;
    job_side::connect_to_agent();
    let mut client = connect()?;
    let Started { id, is_new, order, .. } =
        client.start(&StartRequest { label, ..StartRequest::default() })?;
    let number = order.map(|order| order.window);
    Ok(Opened { order_id: is_new.then_some(id), number, output: client.session.output().into() })
}

/// Closes the open window. If `order_id` is given, this closes it only if that order has opened it.
pub(crate) fn close(order_id: Option<u64>) -> Result<(), Error> {
    let mut client = match connect() {
        // `perftap exit` has ended the session, and has closed the window with it.
        Err(Error::NoAgent) if order_id.is_some() => return Ok(()),
        client => client?,
    };
    let open_window = client.session.wanted.begun_order().map(|order| order.window);
    let has_closed = client.stop(order_id)?;
    if has_closed && let Some(window) = open_window {
        client.check_whole(window)?;
    }
    Ok(())
}
