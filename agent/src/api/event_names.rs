//! Parses the names of events that a program passes to the API.

use perftap_common::event::{self, Event};

use super::error::Error;

/// Returns exactly one event for each name, in the same order.
pub fn parse(names: &[impl AsRef<str>]) -> Result<Vec<Event>, Error> {
    let names: Vec<&str> = names.iter().map(|name| name.as_ref().trim()).collect();
    if names.contains(&"") {
        return Err(Error::NoEvent);
    }
    let events = event::parse_list(&names.join(","))?;
    if events.len() != names.len() {
        return Err(Error::UnknownEvent(
            "a name holds several events; give each as a name of its own".into(),
        ));
    }
    // The parser numbers an event that is repeated, but here a name is all that tells two counts apart.
    for event in &events {
        if let Some(name) = event.name.strip_suffix("#2")
            && events.iter().any(|other| other.name == name)
        {
            return Err(Error::DuplicateEvent(name.into()));
        }
    }
    Ok(events)
}
