//! Collects gauges, and writes them as text that is valid both as OpenMetrics and in Prometheus's own format.

use std::collections::HashMap;
use std::io::{self, Write};

use indexmap::IndexMap;

use crate::support::terminal::printable;

/// The names of C++ templates can be many kilobytes long, and a server stores every label in its index.
const MAX_LABEL_CHARS: usize = 256;

/// The name of a family of gauges, after `perftap_`, and its help.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Family(pub &'static str, pub &'static str);

pub struct Exposition {
    /// The label that every series has.
    session: String,
    /// The series of a family must be written together.
    families: IndexMap<Family, Vec<(String, f64)>>,
    /// How often each set of labels has been given to each family.
    occurrences: HashMap<(Family, String), usize>,
}

impl Exposition {
    pub fn new(session: &str) -> Self {
        Self { session: label("session", session), families: IndexMap::new(), occurrences: HashMap::new() }
    }

    /// Adds a series, unless its value is unknown. A label with an empty value is left out.
    pub fn add(&mut self, family: Family, labels: &[(&str, &str)], value: impl Into<Option<f64>>) {
        let Some(value) = value.into().filter(|value| value.is_finite()) else { return };
        let mut text = self.session.clone();
        for (name, value) in labels.iter().filter(|(_, value)| !value.is_empty()) {
            text += &format!(",{}", label(name, value));
        }
        // A collector refuses two series with the same labels, which two things of one name would have.
        let occurrence = self.occurrences.entry((family, text.clone())).or_default();
        *occurrence += 1;
        if *occurrence > 1 {
            text += &format!(",namesake=\"{occurrence}\"");
        }
        self.families.entry(family).or_default().push((text, value));
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for (Family(name, help), series) in &self.families {
            writeln!(out, "# HELP perftap_{name} {help}\n# TYPE perftap_{name} gauge")?;
            for (labels, value) in series {
                writeln!(out, "perftap_{name}{{{labels}}} {value}")?;
            }
        }
        writeln!(out, "# EOF")
    }
}

fn label(name: &str, value: &str) -> String {
    let mut shown = printable(value);
    if let Some((end, _)) = shown.char_indices().nth(MAX_LABEL_CHARS) {
        shown.replace_range(end.., "…");
    }
    format!("{name}=\"{}\"", shown.replace('\\', "\\\\").replace('"', "\\\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_escaped_and_made_distinct_and_unknown_values_are_absent() {
        let (first, second) = (Family("first", "The first."), Family("second", "The second."));
        let mut exposition = Exposition::new("demo");
        exposition.add(first, &[("name", "a\"b\\c\nd"), ("module", "")], 0.5);
        exposition.add(second, &[], None);
        exposition.add(second, &[], f64::NAN);
        for tail in ["one", "two"] {
            exposition.add(first, &[("name", &("é".repeat(MAX_LABEL_CHARS) + tail))], 3e10);
        }
        let mut text = Vec::new();
        exposition.write(&mut text).unwrap();
        let expected = r#"# HELP perftap_first The first.
# TYPE perftap_first gauge
perftap_first{session="demo",name="a\"b\\c\\nd"} 0.5
perftap_first{session="demo",name="LONG…"} 30000000000
perftap_first{session="demo",name="LONG…",namesake="2"} 30000000000
# EOF
"#;
        assert_eq!(String::from_utf8(text).unwrap(), expected.replace("LONG", &"é".repeat(MAX_LABEL_CHARS)));
    }
}
