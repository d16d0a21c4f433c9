//! What a window measures. Each source of data has one folder.

pub mod cpu;
pub mod regions;
