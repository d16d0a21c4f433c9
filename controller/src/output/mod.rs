//! Turns the model of a window into text, JSON, a page and other tools' formats.

pub mod export;
pub mod html;
pub mod json;
pub mod records;
pub mod text;
