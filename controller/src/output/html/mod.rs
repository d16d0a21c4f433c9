//! `--html`: a report as one HTML file that needs no network.
//!
//! The page's markup, style and scripts are in `controller/page`. This module makes the data that those
//! scripts draw, whose types `controller/page/types.d.ts` declares again for them.
//!
//! `steps` divides a window's time, and `timed_profile` its stacks' weights. The trees, the tables, the curves
//! and the lanes are all given by step. `data` puts them together, and `page` writes the file.

mod code_tables;
mod comparison;
mod curves;
mod data;
mod flame_tree;
mod function_table;
mod heat_map;
mod lanes;
mod options;
mod page;
mod steps;
mod table;
mod tables;
mod task_tables;
mod timed_profile;
mod wait_tables;

pub use options::{Page, read_options};
pub use page::write;
