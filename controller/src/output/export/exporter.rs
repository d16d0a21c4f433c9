//! What each export format declares about itself.

use std::io::{self, Write};

use crate::analysis::Window;

/// The description of a format, and the function that writes it. No field has a default, so that a new
/// format must answer every question that the command asks.
pub struct Exporter {
    /// The value of `--format` that chooses the format.
    pub name: &'static str,
    /// The format's line in `--help`.
    pub help: &'static str,
    /// Whether the format shows when each sample was taken and each region ran. `Window::timelines` has
    /// samples and spans only for such a format, since they take much memory.
    pub has_timeline: bool,
    /// Whether the format is useless without stacks. The command then warns if there are none.
    pub needs_stacks: bool,
    /// Whether the format adds up the samples of several windows, whatever each sample stands for. The
    /// command then warns if the windows were sampled in different ways.
    pub mixes_samples: bool,
    /// Whether the output is not text. The command then refuses to write it to a terminal.
    pub is_binary: bool,
    /// Whether the format can show the stacks in which threads blocked, for `--off-cpu`.
    pub supports_off_cpu: bool,
    /// What the name of a file ends in, after a dot.
    pub extension: &'static str,
    pub layout: Layout,
    pub(super) write: fn(&ExportRequest<'_>, &mut dyn Write) -> io::Result<()>,
}

/// How a format's file can take a further window.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// The window is appended.
    Appendable,
    /// The file is written as a whole, so the window needs another.
    WholeFile,
    /// The file holds one window, which the next replaces. It is meant for a collector that runs as another user.
    LatestOnly,
}

/// Where the windows of one write stand in all that is exported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Position {
    /// They are all that is exported, or the first of a stream.
    First,
    /// Earlier windows are in the same stream.
    Appended,
    /// The window has a file of its own, whose name has its number.
    OwnFile,
}

/// What an exporter is asked to write.
pub(super) struct ExportRequest<'a> {
    pub windows: &'a [Window],
    /// Whether to write the blocked time instead of the samples. See [`Exporter::supports_off_cpu`].
    pub is_off_cpu: bool,
    pub position: Position,
}
