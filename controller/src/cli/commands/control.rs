//! `arm`, `start`, `stop`, `snapshot` and `exit`.

use std::time::Duration;

use anyhow::Result;
use perftap_common::control::{self, Begins, Client, EXIT, Request, START, STOP, exited};
use perftap_common::recording::{WindowNumber, directory};
use perftap_common::spec::Spec;
use serde_json::json;

use super::across::Spread;
use super::report;
use crate::cli::arguments::{Control, Format, Snapshot, Start};
use crate::load;
use crate::output::json::SCHEMA;
use crate::session::cluster::Cluster;
use crate::session::find;
use crate::session::find::{GRACE, LAUNCH_GRACE};
use crate::session::status::View;
use crate::support::console;
use crate::support::failure::{Failure, Outcome};

/// `None` if the command is for this machine.
pub fn spread(control: &Control, grace: Duration) -> Result<Option<Spread>> {
    if control.forward.forward_shm.is_some() && control.place.is_elsewhere() {
        return Err(Failure::Usage(
            "other nodes' commands are forwarded by their agents; give --forward-shm to `perftap run`".into(),
        )
        .into());
    }
    let cluster = Cluster::reach(&control.place, control.timeout)?;
    cluster.map(|cluster| Spread::open(cluster, &control.which, grace)).transpose()
}

fn connect(control: &Control, grace: Duration) -> Result<Client> {
    let session = find::find(&control.which, grace.min(control.timeout))?;
    Ok(Client::new(session, control.timeout)
        .telling(console::tell)
        .forwarding_to(control.forward.forward_shm.as_ref()))
}

/// Finds the session, and checks the options against its defaults.
pub fn prepare(start: &Start) -> Result<(Client, Request)> {
    let client = connect(&start.control, LAUNCH_GRACE);
    let defaults = client
        .as_ref()
        .map_or_else(|_| Spec::default(), |client| client.session.wanted.session.defaults.clone());
    // Wrong usage is said first, whether or not there is a session.
    let request = start.when.request(&defaults, start.what.changes(&defaults)?, 0)?;
    let client = client?;
    if client.forwards_itself() && request.timing.is_some() {
        return Err(Failure::Usage(
            "nobody would be here to forward the start; give --forward-shm to `perftap run`".into(),
        )
        .into());
    }
    Ok((client, Request { is_partial: start.control.partial, ..request }))
}

pub fn start(start: &Start, is_arming: bool) -> Outcome {
    start.when.check()?;
    if let Some(spread) = spread(&start.control, LAUNCH_GRACE)? {
        return spread.start(start, is_arming);
    }
    let (mut client, request) = prepare(start)?;
    if client.forwards_itself() && request.duration_ns.is_some() {
        let message = "nobody would be here to forward the stop; use `perftap record --for`, or give --forward-shm to `perftap run`";
        return Err(Failure::Usage(message.into()).into());
    }
    let started =
        client.start(&Request { begins: is_arming.then_some(Begins::Held { until_ns: None }), ..request })?;
    let mut view = View::heading(&client.session);
    // A short window may have closed by now.
    view.show_order(started.order.as_ref());
    announce(&view, start, started.is_new)?;
    if !is_arming {
        client.forward(START)?;
    }
    Ok(0)
}

pub fn announce(view: &View, start: &Start, is_new: bool) -> Result<()> {
    let window = view.window.as_ref().filter(|_| !start.when.is_pending());
    let name = &view.session;
    let ranks = Some(view.census())
        .filter(|_| start.control.place.is_elsewhere())
        .map(|census| format!(" for {census}"))
        .unwrap_or_default();
    let news = match (window, &view.pending) {
        (Some(window), _) if is_new => format!("window {} of {name} is open{ranks}", window.index),
        (Some(window), _) => {
            format!("window {} of {name} was open already, and goes on as it was", window.index)
        }
        (None, _) if view.armed => format!("{name} is armed{ranks}; `perftap start` begins its window"),
        (None, Some(pending)) if is_new => format!("{name} is waiting{ranks}: {}", pending.description),
        (None, Some(pending)) => {
            format!("{name} was waiting already, and goes on as it was: {}", pending.description)
        }
        (None, None) => format!("{name} has fired already"),
    };
    if start.control.format.json {
        console::emit_json(&json!({
            "schema": SCHEMA,
            "session": name,
            "window": window.map(|window| window.index),
            "label": window.map_or(&start.when.label, |window| &window.label),
            "opened": is_new && window.is_some(),
            "pending": view.pending,
        }))?;
    }
    if !start.control.format.json || !is_new {
        console::tell(&news);
    }
    Ok(())
}

pub fn stop(control: &Control) -> Outcome {
    if let Some(spread) = spread(control, GRACE)? {
        return spread.stop(control);
    }
    let mut client = connect(control, GRACE)?;
    let (was_changed, silence) = match client.stop(None) {
        // The ranks that have answered have their share on disk.
        Err(silence @ control::Error::Silent(_)) if client.session.members.len() > 1 => (true, Err(silence)),
        outcome => (outcome?, Ok(())),
    };
    let forwarded = client.forward(STOP);
    let before = View::of_state(&client.session, &client.before);
    let (was_open, last) = (was_changed && before.window.is_some(), tell_what_stopped(&before));
    let summary = match summarize(&client, last.as_slice(), control.format) {
        // Stopping when stopped is done, whatever has become of the last window since.
        Err(error) if !was_open && last.is_some_and(|last| client.check_whole(last).is_ok()) => {
            console::tell(&format!("{error:#}"));
            summarize(&client, &[], control.format)
        }
        outcome => outcome,
    };
    excuse(silence.and(if was_open { client.check_ranks() } else { Ok(()) }), control).and(forwarded)?;
    summary
}

/// With `--partial`, agents that are silent or gone are only told of.
pub fn excuse(outcome: control::Result<()>, control: &Control) -> control::Result<()> {
    match outcome {
        Err(control::Error::Silent(who)) if control.partial => console::tell(&who),
        outcome => outcome?,
    }
    Ok(())
}

/// Says what a stop has found, unless just an open window. Returns the window to show.
pub fn tell_what_stopped(before: &View) -> Option<WindowNumber> {
    let name = &before.session;
    if let Some(pending) = &before.pending {
        console::tell(&format!("cancelled for {name}: {}", pending.description));
    }
    match (&before.window, before.last_window) {
        (Some(window), _) => return Some(window.index),
        (None, _) if before.armed => console::tell(&format!("{name} is no longer armed")),
        (None, _) if before.pending.is_some() => {}
        (None, Some(window)) => {
            console::tell(&format!("no window of {name} is open; the last one was {window}"));
            return Some(window);
        }
        (None, None) => console::tell(&format!("no window of {name} is open; `perftap start` opens one")),
    }
    None
}

pub fn snapshot(Snapshot { control, label }: &Snapshot) -> Outcome {
    if let Some(spread) = spread(control, GRACE)? {
        return spread.snapshot(label.as_deref(), control);
    }
    let mut client = connect(control, GRACE)?;
    let (window, answers) = client.snapshot(label.as_deref(), None)?;
    let summary = summarize(&client, &[window], control.format);
    excuse(answers, control)?;
    summary
}

pub fn exit(control: &Control) -> Outcome {
    if let Some(spread) = spread(control, GRACE)? {
        return spread.exit(control);
    }
    let mut client = match (connect(control, GRACE), find::named(&control.which)?) {
        (Err(_), Some(named)) if exited::survivor(&named.segment).is_some() => {
            console::tell(&format!("session {} has exited already", named.name));
            return report::print(named.name.as_str(), &[], control.format).map(|()| 0);
        }
        (client, _) => client?,
    };
    client.exit()?;
    let open = client.before.begun().map(|order| order.window);
    let forwarded = client.forward(EXIT);
    console::tell(&format!("session {} has ended; its job goes on", client.session.name()));
    forwarded.map_err(Into::into).and(summarize(&client, open.as_slice(), control.format))
}

/// The windows that a schedule has opened since `after`, and that are still kept.
pub fn windows_after(client: &Client, after: Option<WindowNumber>) -> Vec<WindowNumber> {
    let mut windows = directory::windows(client.session.output()).unwrap_or_default();
    windows.retain(|window| Some(*window) > after && Some(*window) <= client.session.wanted.last_begun());
    windows
}

/// Prints windows that have closed. It is a failure if an agent could not write all of them.
pub fn summarize(client: &Client, windows: &[WindowNumber], format: Format) -> Outcome {
    let session = &client.session;
    let loaded = load::load(session.output(), windows, &Default::default());
    let printed = loaded.and_then(|windows| report::print(session.name().as_str(), &windows, format));
    windows.iter().try_for_each(|window| client.check_whole(*window))?;
    printed.map(|()| 0)
}
