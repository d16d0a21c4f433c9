// SHIM
use crate::output::{checks, json::ChecksJson};

pub struct Check {
    pub name: &'static str,
    pub outcome: Result<String, String>,
}

fn convert(checks: &[Check]) -> Vec<checks::Check> {
    let convert = |check: &Check| {
        let (Ok(detail) | Err(detail)) = check.outcome.clone();
        checks::Check { name: check.name, works: check.outcome.is_ok(), detail }
    };
    checks.iter().map(convert).collect()
}

pub fn json(checks: &[Check]) -> serde_json::Value {
    serde_json::json!(ChecksJson::of(&convert(checks)))
}

pub fn render(checks: &[Check], style: crate::support::terminal::Style) -> String {
    super::doctor::render(&convert(checks), style)
}
