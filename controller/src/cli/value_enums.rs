//! Lets clap parse and list the enums of the lower layers, which know nothing of clap.

use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::analysis::lines::SortOrder;
use crate::output::export::Format;
use crate::output::text::breakdown::Breakdown;
use crate::recording::filter::FrameChoice;

impl ValueEnum for Format {
    fn value_variants<'a>() -> &'a [Self] {
        Self::ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let exporter = self.exporter();
        Some(PossibleValue::new(exporter.name).help(exporter.help))
    }
}

impl ValueEnum for FrameChoice {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Script, Self::Native, Self::All]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(match self {
            Self::Script => "script",
            Self::Native => "native",
            Self::All => "all",
        }))
    }
}

impl ValueEnum for Breakdown {
    fn value_variants<'a>() -> &'a [Self] {
        Self::ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.name()))
    }
}

impl ValueEnum for SortOrder {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Own, Self::Total]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(match self {
            Self::Own => "self",
            Self::Total => "total",
        }))
    }
}
