//! Choosing, merging and surveying many windows.
