//! Output plugins: shared libraries to which `perftap export --plugin` passes windows as records.
//!
//! `controller/include/perftap_plugin.h` declares the interface, and says what each kind of record holds.

mod feed;
mod library;
mod record;

pub use feed::WindowFeed;
pub use library::Plugin;
