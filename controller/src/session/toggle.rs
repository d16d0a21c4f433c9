//! Opens and closes windows for `top`. Unlike the verbs, this gives no notices, since `top` owns the
//! terminal.

use perftap_common::control::{self, Client, DEFAULT_TIMEOUT, Session, StartRequest};
use perftap_common::name::{Segment, SessionName};
use perftap_common::recording::WindowNumber;

/// A window that [`toggle`] has opened, identified by the id of its order.
#[derive(Clone, Copy)]
pub struct OwnWindow(u64);

pub enum Toggled {
    /// A window is open now. It is `None` if somebody else has opened it first.
    Opened(Option<OwnWindow>),
    Closed(WindowNumber),
}

/// Closes the open window of the session at `segment`. If there is none, opens one and takes `label` for it.
pub fn toggle(segment: &Segment, label: &mut Option<String>) -> control::Result<Toggled> {
    let mut client = Client::new(Session::read(segment)?, DEFAULT_TIMEOUT);
    if let Some(order) = client.session.wanted.begun_order().cloned() {
        client.stop(Some(order.id))?;
        client.check_whole(order.window)?;
        return Ok(Toggled::Closed(order.window));
    }
    let started = client.start(&StartRequest { label: label.take(), ..StartRequest::default() })?;
    Ok(Toggled::Opened(started.is_new.then_some(OwnWindow(started.id))))
}

impl OwnWindow {
    /// Closes the window, and returns its session and number. Returns `None` if it is closed already.
    pub fn close(self, segment: &Segment) -> control::Result<Option<(SessionName, WindowNumber)>> {
        let Ok(session) = Session::read(segment) else { return Ok(None) };
        let Some(order) = session.wanted.order.as_ref().filter(|order| order.id == self.0) else {
            return Ok(None);
        };
        let closed = (session.name().clone(), order.window);
        Client::new(session, DEFAULT_TIMEOUT).stop(Some(self.0))?;
        Ok(Some(closed))
    }
}
