//! `doctor`.

use serde_json::{Value, json};

use super::terminal::{self, Style};
use crate::output::json::SCHEMA;

pub struct Check {
    pub name: &'static str,
    /// What works, or what does not and the change that would mend it.
    pub outcome: Result<String, String>,
}

pub fn json(checks: &[Check]) -> Value {
    let check = |check: &Check| {
        let (Ok(detail) | Err(detail)) = &check.outcome;
        json!({"name": check.name, "ok": check.outcome.is_ok(), "detail": detail})
    };
    json!({"schema": SCHEMA, "checks": checks.iter().map(check).collect::<Vec<_>>()})
}

pub fn render(checks: &[Check], style: Style) -> String {
    let width = checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
    let lines = checks.iter().flat_map(|check| match &check.outcome {
        Ok(detail) => terminal::wrapped(&format!("yes  {:width$}  ", check.name), detail),
        Err(detail) => {
            let mut lines = terminal::wrapped(&format!("no   {:width$}  ", check.name), detail);
            lines[0].replace_range(..2, &style.warning("no"));
            lines
        }
    });
    terminal::joined(lines.collect())
}
