//! The text reports and the JSON of the released recordings, against golden files.
