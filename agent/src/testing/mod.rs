//! Property tests, and the entry points of the fuzz targets.

#[doc(hidden)]
pub mod fuzz;
#[cfg(test)]
pub(crate) mod properties;
