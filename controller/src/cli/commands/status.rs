//! The verbs that look at sessions without commanding them: `status`, `ls` and `clean`.

use serde_json::json;

use crate::cli::arguments::{InventoryArgs, StatusArgs};
use crate::cli::print;
use crate::output::json::SCHEMA;
use crate::output::text;
use crate::session::find::RESTORE_TIMEOUT;
use crate::session::verbs::{ControlOptions, Inspected};
use crate::session::{connect, inventory};
use crate::support::console;
use crate::support::failure::Outcome;

pub fn status(args: &StatusArgs) -> Outcome {
    let InventoryArgs { nodes, timeout, format } = &args.inventory;
    let nodes = nodes.prepare();
    // `--timeout` is for other nodes, so it does not shorten the search for a session on this one.
    let timeout = if nodes.is_some() { *timeout } else { RESTORE_TIMEOUT };
    let options = ControlOptions { selector: args.session.selector(), timeout, ..Default::default() };
    let session = connect::connect(&options, nodes.as_ref())?;
    let Inspected { status, faults } = session.status();
    if format.json {
        console::emit_json(&status)?;
    } else {
        console::emit_text(&text::status::render_session(&status, print::style()))?;
    }
    print::faults(faults)
}

pub fn ls(args: &InventoryArgs) -> Outcome {
    let sessions = inventory::list(args.nodes.prepare().as_ref(), args.timeout)?;
    if args.format.json {
        console::emit_json(&json!({"schema": SCHEMA, "sessions": sessions.items}))?;
    } else if sessions.items.is_empty() {
        console::tell("there is no live session");
    } else {
        console::emit_text(&text::status::render_list(&sessions.items, print::style()))?;
    }
    print::faults(sessions.faults)
}

pub fn clean(args: &InventoryArgs) -> Outcome {
    let removed = inventory::clean(args.nodes.prepare().as_ref(), args.timeout)?;
    if args.format.json {
        console::emit_json(&json!({"schema": SCHEMA, "removed": removed.items}))?;
    } else if removed.items.is_empty() {
        console::tell("no dead job has left anything");
    } else {
        console::emit_text(&text::status::render_removed(&removed.items))?;
    }
    print::faults(removed.faults)
}
