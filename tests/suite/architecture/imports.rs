//! Reads which file of a crate imports which.
//!
//! An import counts against the file that defines the item, so a re-export hides no dependency.
//! Unit tests are left out, because a test may use any layer.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Expr, ItemMod, ItemUse, Macro, Token, UseTree};

/// The segments of a path, such as `["super", "ring", "Ring"]`.
type Segments = Vec<String>;

/// For each file, the other files that it imports. The paths are relative to the crate's `src`.
pub type Imports = BTreeMap<PathBuf, BTreeSet<PathBuf>>;

/// What one file declares and mentions.
#[derive(Default)]
struct SourceFile {
    path: PathBuf,
    /// The modules that it declares, and that have files of their own. A file is given if an attribute names it.
    children: BTreeMap<String, Option<PathBuf>>,
    /// The names that its `use` items bring into scope, and the paths that they stand for.
    aliases: BTreeMap<String, Segments>,
    /// Every path in its `use` items and in its code.
    mentions: Vec<Segments>,
}

impl SourceFile {
    fn add_use(&mut self, mut prefix: Segments, tree: &UseTree) {
        let (item, alias) = match tree {
            UseTree::Path(path) => {
                prefix.push(path.ident.to_string());
                return self.add_use(prefix, &path.tree);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(prefix.clone(), tree);
                }
                return;
            }
            UseTree::Glob(_) => ("*".to_owned(), None),
            UseTree::Name(name) => (name.ident.to_string(), None),
            UseTree::Rename(rename) => (rename.ident.to_string(), Some(rename.rename.to_string())),
        };
        if item != "self" {
            prefix.push(item);
        }
        let alias = alias.unwrap_or_else(|| prefix.last().unwrap().clone());
        self.aliases.insert(alias, prefix.clone());
        self.mentions.push(prefix);
    }
}

impl Visit<'_> for SourceFile {
    fn visit_item_mod(&mut self, module: &ItemMod) {
        let mut chosen_file = None;
        for attribute in &module.attrs {
            let Ok(list) = attribute.meta.require_list() else { continue };
            let arguments = list.tokens.to_string();
            if arguments == "test" || arguments.starts_with("all (test ,") {
                return;
            }
            // A module with a file for each architecture is read as the first of them.
            if let Some((_, quoted)) = arguments.split_once("path = ") {
                chosen_file.get_or_insert(self.path.with_file_name(quoted.trim_matches('"')));
            }
        }
        if module.content.is_none() {
            self.children.insert(module.ident.to_string(), chosen_file);
        }
        visit::visit_item_mod(self, module);
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.mentions.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    /// The module in `pub(in crate::a)` is not an import.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_macro(&mut self, call: &Macro) {
        self.visit_path(&call.path);
        if let Ok(arguments) = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated) {
            for argument in &arguments {
                self.visit_expr(argument);
            }
        }
    }
}

/// The files of a crate, by the paths of their modules.
struct Crate(BTreeMap<Segments, SourceFile>);

impl Crate {
    fn read_module(&mut self, source: &Path, module: Segments, path: PathBuf) {
        let syntax = syn::parse_file(&fs::read_to_string(source.join(&path)).unwrap()).unwrap();
        let mut file = SourceFile { path, ..SourceFile::default() };
        file.visit_file(&syntax);
        for (name, chosen_file) in &file.children {
            let mut child = module.clone();
            child.push(name.clone());
            let stem: PathBuf = child.iter().collect();
            let usual_file =
                if source.join(&stem).is_dir() && !source.join(&stem).with_extension("rs").exists() {
                    stem.join("mod.rs")
                } else {
                    stem.with_extension("rs")
                };
            self.read_module(source, child, chosen_file.clone().unwrap_or(usual_file));
        }
        self.0.insert(module, file);
    }

    /// Returns the file that defines the item which `path` names in the module `from`.
    /// A module itself, and an item of another crate, have no such file.
    fn defining_file(&self, from: &[String], path: &[String]) -> Option<&Path> {
        let mut module = from.to_vec();
        for (index, segment) in path.iter().enumerate() {
            let file = &self.0[&module];
            let is_last = index + 1 == path.len();
            if segment == "crate" {
                module.clear();
            } else if segment == "super" {
                module.pop();
            } else if file.children.contains_key(segment) && !(is_last && file.aliases.contains_key(segment))
            {
                module.push(segment.clone());
            } else if let Some(target) = file.aliases.get(segment)
                && segment != "*"
                && (target[0] != *segment || (is_last && file.children.contains_key(segment)))
            {
                return self.defining_file(&module, &[target, &path[index + 1..]].concat());
            } else if segment != "self" {
                return (index > 0).then_some(&file.path);
            }
        }
        None
    }
}

/// Reads the imports of the library whose `lib.rs` is in `source`.
pub fn read(source: &Path) -> Imports {
    let mut library = Crate(BTreeMap::new());
    library.read_module(source, Vec::new(), "lib.rs".into());
    let mut imports = Imports::new();
    for (module, file) in &library.0 {
        let imported = imports.entry(file.path.clone()).or_default();
        for path in &file.mentions {
            if let Some(other) = library.defining_file(module, path)
                && other != file.path
            {
                imported.insert(other.to_owned());
            }
        }
    }
    imports
}

/// Returns the files that are part of a circle of imports.
pub fn files_in_circles(imports: &Imports) -> Vec<&Path> {
    let mut found = Vec::new();
    for (file, imported) in imports {
        let mut reached = BTreeSet::new();
        let mut pending: Vec<&PathBuf> = imported.iter().collect();
        while let Some(next) = pending.pop() {
            if reached.insert(next) {
                pending.extend(&imports[next]);
            }
        }
        if reached.contains(file) {
            found.push(file.as_path());
        }
    }
    found
}

/// Describes each import of a higher layer. `layers` names the top-level modules from the highest down.
pub fn upward_imports(imports: &Imports, layers: &[&str]) -> Vec<String> {
    let depth = |file: &Path| {
        let top = Path::new(file.iter().next().unwrap()).file_stem().unwrap();
        let depth = ["lib"].iter().chain(layers).position(|layer| top == *layer);
        depth.unwrap_or_else(|| {
            panic!("{} is in no layer; add it here and to ARCHITECTURE.md", file.display())
        })
    };
    let mut found = Vec::new();
    for (file, imported) in imports {
        let own_depth = depth(file);
        for other in imported {
            if depth(other) < own_depth {
                found.push(format!("{} imports {}", file.display(), other.display()));
            }
        }
    }
    found
}
