//! The list of export formats.

use std::io::{self, Write};

use super::exporter::{ExportRequest, Exporter, Position};
use super::{csv, firefox, folded, json, openmetrics, perfetto, pprof};
use crate::analysis::Window;

// Only `ALL` constructs these, so a variant that is missing there is dead code and does not compile.
#[deny(dead_code)]
#[derive(Clone, Copy)]
pub enum Format {
    Folded,
    Pprof,
    Firefox,
    Perfetto,
    Csv,
    Json,
    OpenMetrics,
}

impl Format {
    /// Every format, in the order in which `--help` lists them.
    pub const ALL: &[Self] =
        &[Self::Folded, Self::Pprof, Self::Firefox, Self::Perfetto, Self::Csv, Self::Json, Self::OpenMetrics];

    pub fn exporter(self) -> &'static Exporter {
        match self {
            Self::Folded => &folded::EXPORTER,
            Self::Pprof => &pprof::EXPORTER,
            Self::Firefox => &firefox::EXPORTER,
            Self::Perfetto => &perfetto::EXPORTER,
            Self::Csv => &csv::EXPORTER,
            Self::Json => &json::EXPORTER,
            Self::OpenMetrics => &openmetrics::EXPORTER,
        }
    }

    /// Writes the windows. With `is_off_cpu`, it writes the time in which threads were blocked.
    pub fn write(self, windows: &[Window], is_off_cpu: bool, out: &mut dyn Write) -> io::Result<()> {
        self.write_at(Position::First, windows, is_off_cpu, out)
    }

    pub(super) fn write_at(
        self,
        position: Position,
        windows: &[Window],
        is_off_cpu: bool,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        (self.exporter().write)(&ExportRequest { windows, is_off_cpu, position }, out)
    }
}
