//! Reports as text for a terminal that is 80 columns wide. The functions here return text and print nothing.
//!
//! A report consists of sections. A section is a `Vec<String>` of lines, which is empty if the section has
//! nothing to show.
#![forbid(unsafe_code)]

pub mod annotation;
pub mod breakdown;
pub mod calls;
mod counters;
pub mod diff;
pub mod doctor;
pub mod dump;
mod functions;
pub mod gpu;
pub mod layout;
pub mod list;
pub mod moments;
pub mod names;
mod off_cpu;
pub mod overview;
pub mod ranks;
pub mod regions;
pub mod status;
pub mod summary;
pub mod tables;
mod tasks;
pub mod trends;
