//! The rules of ARCHITECTURE.md that can be checked by reading the source.

mod imports;
mod seams;

use std::fs;
use std::path::Path;

use perftap_tests::repository;

use imports::{files_in_circles, upward_imports};

const AGENT_LAYERS: &[&str] = &[
    "testing", "cdylib", "api", "session", "record", "sources", "code", "unwind", "perf", "proc", "runtime",
    "kernel",
];
const CONTROLLER_LAYERS: &[&str] =
    &["fuzz", "cli", "api", "launch", "session", "output", "load", "analysis", "recording", "support"];

#[test]
fn no_file_imports_a_higher_layer() {
    for (source, layers) in [("agent/src", AGENT_LAYERS), ("controller/src", CONTROLLER_LAYERS)] {
        let upward = upward_imports(&imports::read(&repository().join(source)), layers);
        assert!(upward.is_empty(), "in {source}: {upward:#?}");
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut circular = Vec::new();
    for source in ["agent/src", "common/src", "controller/src", "gpu/src"] {
        for file in files_in_circles(&imports::read(&repository().join(source))) {
            circular.push(Path::new(source).join(file));
        }
    }
    assert!(circular.is_empty(), "{circular:#?}");
}

#[test]
fn an_import_is_found_however_it_is_written() {
    let ways = [
        "use crate::high::inner::Item;",
        "use crate::{high::{inner::Item as Other}};",
        "use super::high::inner::*;",
        "use crate::high::Item;",
        "use crate::high::inner::{self}; fn f(_: inner::Item) {}",
        "fn f() { crate::high::inner::call() }",
        "fn f() { println!(\"{}\", crate::high::Item::NAME) }",
    ];
    let source = tempfile::tempdir().unwrap();
    let write = |file: &str, text: &str| fs::write(source.path().join(file), text).unwrap();
    fs::create_dir(source.path().join("high")).unwrap();
    write("lib.rs", "mod high; mod low;");
    write("high/mod.rs", "pub mod inner; pub use inner::Item;");
    write("high/inner.rs", "use crate::low::Base; pub struct Item(Base);");
    for way in ways {
        write("low.rs", way);
        let imports = imports::read(source.path());
        assert_eq!(upward_imports(&imports, &["high", "low"]), ["low.rs imports high/inner.rs"], "{way}");
        assert_eq!(files_in_circles(&imports), [Path::new("high/inner.rs"), Path::new("low.rs")], "{way}");
    }
    write("low.rs", "use std::fs::File; #[cfg(test)] mod tests { use crate::high::Item; }");
    let imports = imports::read(source.path());
    assert!(upward_imports(&imports, &["high", "low"]).is_empty() && files_in_circles(&imports).is_empty());
}
