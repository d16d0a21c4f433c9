//! `--html`: a report as one HTML file that needs no network.
//!
//! The page's markup, style and scripts are in `controller/page`. This module makes the data that those
//! scripts draw, whose types `controller/page/types.d.ts` declares again for them.

mod curves;
mod data;
mod flame_tree;
mod heat_map;
mod page;

pub use page::{Page, read_options, write};
