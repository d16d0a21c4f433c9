//! The unwinder and the hooks on aarch64.
