//! The document that `doctor --json` prints.

use serde::Serialize;

use super::schema::SCHEMA;
use crate::output::checks::Check;

#[derive(Serialize)]
pub struct ChecksJson<'a> {
    schema: u32,
    checks: Vec<CheckJson<'a>>,
}

#[derive(Serialize)]
struct CheckJson<'a> {
    name: &'a str,
    ok: bool,
    detail: &'a str,
}

impl<'a> ChecksJson<'a> {
    pub fn of(checks: &'a [Check]) -> Self {
        let checks =
            checks.iter().map(|check| CheckJson { name: check.name, ok: check.works, detail: &check.detail });
        Self { schema: SCHEMA, checks: checks.collect() }
    }
}
