//! The model of a window: all that reports and exports see of a recording. [`Window`] is its root.
//!
//! A filter such as `--rank` selects some of the samples. A field called `samples` counts the selected
//! ones, and one called `all_samples` counts all, whatever the filter.

mod change;
mod counter;
mod dump;
mod frame_view;
mod function;
mod gpu;
mod metrics;
mod part;
mod process;
mod profile;
mod rank;
mod region;
mod sample_count;
mod tick_errors;
mod timeline;
mod unsampled;
mod window;

pub use change::{Change, ShareShift};
pub use counter::*;
pub use dump::*;
pub use frame_view::FrameView;
pub use function::*;
pub use gpu::*;
pub use metrics::{DerivedMetric, MetricKind};
pub use part::{Part, spell_numbers};
pub use perftap_common::recording::frame::{CutCause, Missing, MissingStatus, Source, Span, Unit};
pub use perftap_common::spec::Rate;
pub use process::*;
pub use profile::*;
pub use rank::*;
pub use region::{Ipc, RegionSummary};
pub use sample_count::{NoSamples, SampleCount, WindowSampling};
pub use timeline::{CounterSeries, Timeline};
pub use unsampled::{JobSize, ThreadShare, Unsampled, UnsampledProcess};
pub use window::{TimeKind, TimeView, Window};

pub use crate::recording::filter::FrameChoice;
pub use crate::recording::merge::{Amount, ThreadStack};
pub use crate::recording::off_cpu::ThreadRole;
