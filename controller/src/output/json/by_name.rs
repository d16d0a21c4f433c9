//! A JSON object whose keys are data, such as the names of counters.

use indexmap::IndexMap;
use serde::{Serialize, Serializer};

/// Values by name, which are printed in the order in which their names were first inserted.
pub struct ByName<T>(pub IndexMap<String, T>);

impl<T> ByName<T> {
    /// Adds a value, or replaces the one that has this name.
    pub fn insert(&mut self, name: &str, value: T) {
        self.0.insert(name.into(), value);
    }
}

impl<T> Default for ByName<T> {
    fn default() -> Self {
        Self(IndexMap::new())
    }
}

impl<T> FromIterator<(String, T)> for ByName<T> {
    fn from_iter<I: IntoIterator<Item = (String, T)>>(entries: I) -> Self {
        Self(entries.into_iter().collect())
    }
}

impl<T: Serialize> Serialize for ByName<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(&self.0)
    }
}
