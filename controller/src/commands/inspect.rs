//! `ls`, `status` and `clean`.

use perftap_common::control::{Board, Shm, exited};
use serde_json::json;

use super::control::GRACE;
use crate::cli::{Format, Status};
use crate::failure::Outcome;
use crate::render::json::SCHEMA;
use crate::render::status;
use crate::{console, sessions};

pub fn ls(format: Format) -> Outcome {
    let live = sessions::live();
    if format.json {
        console::emit_json(
            &json!({"schema": SCHEMA, "sessions": live.iter().map(status::json).collect::<Vec<_>>()}),
        )?;
    } else if live.is_empty() {
        console::tell("there is no live session");
    } else {
        console::emit_text(&status::list(&live, console::style()))?;
    }
    Ok(0)
}

pub fn status(arguments: &Status) -> Outcome {
    let session = sessions::find(&arguments.which, GRACE)?;
    if arguments.format.json {
        console::emit_json(&status::json(&session))?;
    } else {
        console::emit_text(&status::describe(&session, console::style()))?;
    }
    Ok(0)
}

pub fn clean(format: Format) -> Outcome {
    // Boards that cannot be opened are other users', and those that cannot be locked are in use.
    let is_removed =
        |segment: &_| Shm::open(segment).and_then(|shm| Board::new(shm).remove_if_dead()).unwrap_or(false);
    let removed: Vec<String> =
        sessions::segments().into_iter().filter(is_removed).map(|s| s.to_string()).collect();
    exited::sweep();
    if format.json {
        console::emit_json(&json!({"schema": SCHEMA, "removed": removed}))?;
    } else if removed.is_empty() {
        console::tell("no dead job has left anything");
    } else {
        console::emit_text(&status::removed(&removed))?;
    }
    Ok(0)
}
