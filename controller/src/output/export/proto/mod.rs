//! The protocol buffer messages of other tools, with only the fields that perftap writes.
//!
//! They are declared here so that the build needs no `protoc`. Only the field numbers reach the output, so
//! some names are shorter than those in the `.proto` files.

pub mod profile;
pub mod trace;
