//! Combines the errors of many nodes into one failure.

use std::collections::BTreeMap;

use super::message::NodeError;
use crate::session::verbs::Fault;
use crate::support::failure::{ExitStatus, Failure};

/// How the message of a failed start begins, on a node and on the controller alike.
pub const NO_WINDOW_PREFIX: &str = "no window was opened: ";

/// The statuses that say most about a failure, the first most of all.
const STATUS_PRIORITY: [ExitStatus; 3] = [ExitStatus::USAGE, ExitStatus::NO_ANSWER, ExitStatus::FAILED];

const MAX_LISTED_NODES: usize = 8;
const MAX_LISTED_MESSAGES: usize = 16;

/// Returns a failure that has each distinct message once, after `prefix` and the nodes that gave it.
/// Returns `None` if there are no errors.
pub fn combine<'a>(
    prefix: &str,
    errors: impl IntoIterator<Item = (&'a String, &'a NodeError)>,
) -> Option<Failure> {
    let mut nodes_by_error: BTreeMap<(ExitStatus, &str), Vec<&str>> = BTreeMap::new();
    for (node, error) in errors {
        nodes_by_error.entry((error.status, &error.message)).or_default().push(node);
    }
    let statuses: Vec<ExitStatus> = nodes_by_error.keys().map(|(status, _)| *status).collect();
    let status = *STATUS_PRIORITY.iter().find(|status| statuses.contains(status)).or(statuses.first())?;
    let mut sentences = Vec::new();
    for ((_, message), nodes) in nodes_by_error.iter().take(MAX_LISTED_MESSAGES) {
        sentences.push(format!("{}: {}", list_nodes(nodes), message.trim_start_matches(NO_WINDOW_PREFIX)));
    }
    Some(Failure::OnNodes { status, message: format!("{prefix}{}", sentences.join(". ")) })
}

/// Returns the faults of a verb whose result lacks the nodes of `failure`.
pub fn as_faults(failure: Option<Failure>) -> Vec<Fault> {
    Vec::from_iter(failure.map(|failure| Fault::Incomplete(failure.into())))
}

fn list_nodes(nodes: &[&str]) -> String {
    match nodes.split_at(nodes.len().min(MAX_LISTED_NODES)) {
        (listed, []) => listed.join(","),
        (listed, others) => format!("{} and {} more", listed.join(","), others.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_with_the_same_error_are_listed_together() {
        let error = |status, message: &str| NodeError { status, message: message.into() };
        let mut errors = BTreeMap::new();
        assert!(combine("", &errors).is_none());
        for number in 0..10 {
            errors.insert(format!("n{number}"), error(ExitStatus::FAILED, "no window was opened: full"));
        }
        errors.insert("login".into(), error(ExitStatus::NO_ANSWER, "silent"));
        let failure = combine(NO_WINDOW_PREFIX, &errors).unwrap();
        assert_eq!(failure.status(), ExitStatus::NO_ANSWER);
        assert_eq!(
            failure.to_string(),
            "no window was opened: n0,n1,n2,n3,n4,n5,n6,n7 and 2 more: full. login: silent"
        );
    }
}
