//! Helpers that every layer of the controller may use. They know nothing of sessions or recordings.

pub mod cache;
pub mod console;
pub mod failure;
pub mod files;
pub mod shared_library;
pub mod sum;
pub mod terminal;
pub mod units;
