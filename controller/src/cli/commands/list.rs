//! The verb `list`.

use crate::cli::arguments::ListArgs;
use crate::cli::print;
use crate::output::json::CatalogJson;
use crate::output::text;
use crate::session::event_catalog;
use crate::support::console;
use crate::support::failure::{ExitStatus, Outcome};

pub fn list(args: &ListArgs) -> Outcome {
    let catalog = event_catalog::search(args.pattern.as_deref().unwrap_or_default());
    if args.format.json {
        console::emit_json(&CatalogJson::of(&catalog))?;
    } else {
        console::emit_text(&text::list::render(&catalog, print::style()))?;
    }
    Ok(ExitStatus::SUCCESS)
}
