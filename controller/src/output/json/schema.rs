//! The version of the JSON.

/// The value of the `schema` field of every JSON document. Adding a field does not change it.
pub const SCHEMA: u32 = 1;
