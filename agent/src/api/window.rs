//! Opening and closing windows from inside the program.

use perftap_common::control::{Client, DEFAULT_TIMEOUT, Request, Started, validate_label};

use super::error::Error;
use crate::proc::coverage;
use crate::sources::regions::job_side;

/// Opens a window with the session's settings, as `perftap start` does, and returns once every
/// agent of the session measures. If one is open already, that goes on.
///
/// The session is that of the nearest agent, in this process or above it.
pub fn start(label: Option<&str>) -> Result<(), Error> {
    open(label).map(drop)
}

/// Closes the open window, if there is one, and returns once it is on disk.
pub fn stop() -> Result<(), Error> {
    close(None)
}

/// Opens a window that lasts as long as the guard. One that was open already is left open.
///
/// ```
/// # let output = std::env::temp_dir().join(format!("perftap-doc-{}", std::process::id()));
/// # let name = format!("doc-{}", std::process::id());
/// let _agent = perftap_agent::Agent::builder().session(&name).output(&output).start()?;
/// let window = perftap_agent::window("warm")?;
/// // The work to measure.
/// window.close()?;
/// assert!(output.join("window-0001").exists());
/// # std::fs::remove_dir_all(output).unwrap();
/// # Ok::<(), perftap_agent::Error>(())
/// ```
pub fn window(label: &str) -> Result<Window, Error> {
    open(Some(label)).map(|order| Window { order })
}

/// An open window. Dropping it closes the window, and only [`Window::close`] tells how that went.
#[derive(Debug)]
#[must_use = "the window closes when this is dropped"]
pub struct Window {
    order: Option<u64>,
}

impl Window {
    /// Returns once the window is on disk.
    pub fn close(mut self) -> Result<(), Error> {
        self.order.take().map_or(Ok(()), |order| close(Some(order)))
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let _ = self.order.map(|order| close(Some(order)));
    }
}

fn connect() -> Result<Client, Error> {
    let (session, _) = coverage::nearest_agents().into_iter().next().ok_or(Error::NoAgent)?;
    Ok(Client::new(session, DEFAULT_TIMEOUT))
}

/// Returns the order's id, unless a window was open already.
pub(crate) fn open(label: Option<&str>) -> Result<Option<u64>, Error> {
    let label = label.map(validate_label).transpose().map_err(|error| Error::Setting(error.to_string()))?;
    job_side::connect_to_agent();
    let Started { id, is_new, .. } = connect()?.start(&Request { label, ..Request::default() })?;
    Ok(is_new.then_some(id))
}

pub(crate) fn close(only: Option<u64>) -> Result<(), Error> {
    let mut client = match connect() {
        // `perftap exit` has closed it.
        Err(Error::NoAgent) if only.is_some() => return Ok(()),
        client => client?,
    };
    let open = client.session.wanted.begun().map(|order| order.window);
    let was_open = client.stop(only)?;
    Ok(open.filter(|_| was_open).map_or(Ok(()), |window| client.check_whole(window))?)
}
