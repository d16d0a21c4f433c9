//! Lets clap parse and list the enums of `output`, which itself knows nothing of clap.

use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::output::export::Format;
use crate::output::text::breakdown::Breakdown;

impl ValueEnum for Format {
    fn value_variants<'a>() -> &'a [Self] {
        Self::ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let exporter = self.exporter();
        Some(PossibleValue::new(exporter.name).help(exporter.help))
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
