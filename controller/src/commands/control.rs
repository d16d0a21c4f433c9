//! `start`, `stop` and `exit`.

use std::time::Duration;

use anyhow::{Result, bail};
use perftap_common::control::{EXIT, Request, START, STOP, exited};
use perftap_common::recording::WindowNumber;
use perftap_common::spec::Spec;
use serde_json::json;

use super::report;
use crate::cli::{Control, Format, Start};
use crate::client::{Client, Started};
use crate::failure::{Failure, Outcome};
use crate::render::json::SCHEMA;
use crate::{console, sessions};

/// `perftap run ... & perftap start` must work, however the two are scheduled.
const LAUNCH_GRACE: Duration = Duration::from_secs(1);

/// Enough for an agent to notice that its segments are gone, at the default poll interval.
pub const GRACE: Duration = Duration::from_millis(250);

fn connect(control: &Control, grace: Duration) -> Result<Client> {
    let session = sessions::find(&control.which, grace.min(control.timeout))?;
    Ok(Client::new(session, control.timeout).forwarding_to(control.forward.forward_shm.as_ref()))
}

/// Finds the session, and checks the options against its defaults.
pub fn prepare(start: &Start) -> Result<(Client, Request)> {
    let client = connect(&start.control, LAUNCH_GRACE);
    let defaults = client
        .as_ref()
        .map_or_else(|_| Spec::default(), |client| client.session.wanted.session.defaults.clone());
    // Wrong usage is said first, whether or not there is a session.
    let request = start.naming.request(start.what.changes(&defaults)?);
    Ok((client?, request))
}

pub fn start(start: &Start) -> Outcome {
    let (mut client, request) = prepare(start)?;
    if client.forwards_itself() && request.duration_ns.is_some() {
        let message = "nobody would be here to forward the stop; use `perftap record --for`, or give --forward-shm to `perftap run`";
        return Err(Failure::Usage(message.into()).into());
    }
    let Started { order, is_new } = client.start(&request)?;
    let name = client.session.name();
    if start.control.format.json {
        console::emit_json(
            &json!({"schema": SCHEMA, "session": name, "window": order.window, "label": order.label, "opened": is_new}),
        )?;
    } else if is_new {
        console::tell(&format!("window {} of {name} is open", order.window));
    }
    if !is_new {
        console::tell(&format!("window {} of {name} was open already, and goes on as it was", order.window));
    }
    client.forward(START).map(|()| 0)
}

pub fn stop(control: &Control) -> Outcome {
    let mut client = connect(control, GRACE)?;
    let was_open = client.stop(None)?;
    let forwarded = client.forward(STOP);
    let (name, last) = (client.session.name(), client.session.wanted.last_window);
    match last {
        Some(_) if was_open => {}
        Some(window) => console::tell(&format!("no window of {name} is open; the last one was {window}")),
        None => console::tell(&format!("no window of {name} is open; `perftap start` opens one")),
    }
    let summary = match summarize(&client, last, control.format) {
        // Stopping when stopped is done, whatever has become of the last window since.
        Err(error) if !was_open && last.is_some_and(|last| client.failures(last).is_empty()) => {
            console::tell(&format!("{error:#}"));
            summarize(&client, None, control.format)
        }
        outcome => outcome,
    };
    forwarded.and(summary)
}

pub fn exit(control: &Control) -> Outcome {
    let mut client = match (connect(control, GRACE), sessions::named(&control.which)?) {
        (Err(_), Some(named)) if exited::survivor(&named.segment).is_some() => {
            console::tell(&format!("session {} has exited already", named.name));
            return report::print(named.name.as_str(), &[], control.format).map(|()| 0);
        }
        (client, _) => client?,
    };
    let open = client.session.wanted.order.as_ref().map(|order| order.window);
    client.exit()?;
    let forwarded = client.forward(EXIT);
    console::tell(&format!("session {} has ended; its job goes on", client.session.name()));
    forwarded.and(summarize(&client, open, control.format))
}

/// Prints a window that has closed. It is a failure if an agent could not write all of it.
pub fn summarize(client: &Client, window: Option<WindowNumber>, format: Format) -> Outcome {
    let session = &client.session;
    let loaded = report::load(session.wanted.session.output(), window.as_slice());
    let printed = loaded.and_then(|windows| report::print(session.name().as_str(), &windows, format));
    if let Some((window, why)) = window.and_then(|window| Some((window, client.failures(window).pop()?))) {
        bail!("window {window} is not whole: {why}");
    }
    printed.map(|()| 0)
}
