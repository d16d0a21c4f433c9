//! `ls`, `status` and `clean`.

use std::collections::BTreeMap;

use anyhow::Result;
use perftap_common::control::Session;
use serde_json::json;

use super::across::{Spread, failure_of};
use crate::cli::arguments::{Everywhere, Status};
use crate::output::json::SCHEMA;
use crate::output::text::status;
use crate::session::cluster::Cluster;
use crate::session::cluster::message::{Ask, Reply};
use crate::session::find;
use crate::session::status::View;
use crate::support::console;
use crate::support::failure::{Failure, Outcome};

/// The replies of the nodes that answer, or `here` if there are none to ask; and what the others did.
fn gather(
    arguments: &Everywhere,
    ask: fn() -> Ask,
    here: fn() -> Reply,
) -> Result<(Vec<Reply>, Option<Failure>)> {
    let Some(mut cluster) = Cluster::reach(&arguments.place, arguments.timeout)? else {
        return Ok((vec![here()], None));
    };
    let replies = cluster.ask(|_| ask()).into_values().map(|(reply, _)| reply).collect();
    Ok((replies, failure_of("", cluster.absent.iter())))
}

fn conclude(failure: Option<Failure>) -> Outcome {
    failure.map_or(Ok(0), |failure| Err(failure.into()))
}

pub fn ls(arguments: &Everywhere) -> Outcome {
    let here = || {
        find::tell_of_other_versions();
        Reply { views: Session::all_live().iter().map(View::of).collect(), ..Reply::default() }
    };
    let (replies, failure) = gather(arguments, || Ask::List, here)?;
    let mut by_segment: BTreeMap<String, Vec<View>> = BTreeMap::new();
    for view in replies.into_iter().flat_map(|reply| reply.views) {
        by_segment.entry(view.segment.clone()).or_default().push(view);
    }
    let live: Vec<View> = by_segment.into_values().filter_map(View::join).collect();
    if arguments.format.json {
        console::emit_json(&json!({"schema": SCHEMA, "sessions": live}))?;
    } else if live.is_empty() {
        console::tell("there is no live session");
    } else {
        console::emit_text(&status::list(&live, console::style()))?;
    }
    conclude(failure)
}

pub fn status(Status { which, everywhere }: &Status) -> Outcome {
    let (view, failure) = match Cluster::reach(&everywhere.place, everywhere.timeout)? {
        Some(cluster) => Spread::open(cluster, which, find::GRACE)
            .map(|spread| (spread.view.clone(), spread.failure("")))?,
        None => (View::of(&find::find(which, find::GRACE)?), None),
    };
    if everywhere.format.json {
        console::emit_json(&json!(view))?;
    } else {
        console::emit_text(&status::describe(&view, console::style()))?;
    }
    conclude(failure)
}

pub fn clean(arguments: &Everywhere) -> Outcome {
    let (replies, failure) =
        gather(arguments, || Ask::Clean, || Reply { removed: find::clean(), ..Reply::default() })?;
    let removed: Vec<String> = replies.into_iter().flat_map(|reply| reply.removed).collect();
    if arguments.format.json {
        console::emit_json(&json!({"schema": SCHEMA, "removed": removed}))?;
    } else if removed.is_empty() {
        console::tell("no dead job has left anything");
    } else {
        console::emit_text(&status::removed(&removed))?;
    }
    conclude(failure)
}
