//! The defaults of `--timeout`, which are those of the lower layers, as the text that clap parses and shows.

use std::sync::LazyLock;
use std::time::Duration;

use perftap_common::control;

use crate::session::{dump, verbs};

pub static COMMAND: LazyLock<String> = LazyLock::new(|| spell(control::DEFAULT_TIMEOUT));
pub static CONNECT: LazyLock<String> = LazyLock::new(|| spell(verbs::CONNECT_TIMEOUT));
pub static DUMP: LazyLock<String> = LazyLock::new(|| spell(dump::DEFAULT_TIMEOUT));

fn spell(timeout: Duration) -> String {
    humantime::format_duration(timeout).to_string()
}
