//! A window of `report --json`.

use serde_json::Value;

use crate::Ran;

#[derive(Clone, Debug, PartialEq)]
pub struct Window(pub Value);

impl std::ops::Deref for Window {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

fn path_of(region: &Value) -> String {
    region["path"].as_array().unwrap().iter().map(|name| name.as_str().unwrap()).collect::<Vec<_>>().join("/")
}

impl Ran {
    /// Returns the windows that the command has printed as JSON.
    #[track_caller]
    pub fn windows(&self) -> Vec<Window> {
        let report = serde_json::from_str(&self.out);
        Window::all(&report.unwrap_or_else(|error| panic!("there is no JSON ({error}) in {self:?}")))
    }
}

impl Window {
    pub fn all(report: &Value) -> Vec<Self> {
        assert_eq!(report["schema"], 1);
        report["windows"].as_array().unwrap().iter().cloned().map(Self).collect()
    }

    #[track_caller]
    pub fn count(&self, name: &str) -> u64 {
        let counter = &self["counters"][name];
        counter["value"].as_u64().unwrap_or_else(|| panic!("{name} has no value: {counter}"))
    }

    pub fn samples(&self) -> u64 {
        self["samples"]["count"].as_u64().unwrap()
    }

    pub fn whole_share(&self) -> f64 {
        self["samples"]["whole"].as_f64().unwrap() / self.samples() as f64
    }

    pub fn list(&self, field: &str) -> &[Value] {
        self[field].as_array().unwrap()
    }

    /// A function's `self` or `total` samples, or 0 if there is no such function.
    pub fn function(&self, name: &str, field: &str) -> u64 {
        self.list("functions").iter().filter(|f| f["name"] == name).map(|f| f[field].as_u64().unwrap()).sum()
    }

    /// The share of samples that have a function whose name contains `part` on their stack.
    pub fn share_under(&self, part: &str) -> f64 {
        let named = self.list("functions").iter().filter(|f| f["name"].as_str().unwrap().contains(part));
        named.map(|f| f["total_share"].as_f64().unwrap()).fold(0.0, f64::max)
    }

    /// The regions' paths, sorted, with slashes between the names.
    pub fn region_paths(&self) -> Vec<String> {
        let mut paths: Vec<String> = self.list("regions").iter().map(path_of).collect();
        paths.sort();
        paths
    }

    #[track_caller]
    pub fn region(&self, path: &str) -> &Value {
        let found = self.list("regions").iter().find(|region| path_of(region) == path);
        found.unwrap_or_else(|| panic!("no {path} in {:?}\n{}", self.region_paths(), self.warnings()))
    }

    pub fn warnings(&self) -> String {
        self.list("warnings").iter().map(|warning| warning.as_str().unwrap()).collect::<Vec<_>>().join("\n")
    }

    #[track_caller]
    pub fn assert_complete(&self) {
        assert_eq!(self["complete"], true, "{}", self.warnings());
    }
}
