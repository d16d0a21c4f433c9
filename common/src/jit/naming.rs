//! Decides which of the functions that a runtime lists each sampled address was in. This file does no I/O.

use std::rc::Rc;

use crate::recording::frame::GeneratedCode;

/// A list whose functions cover the sampled addresses more often than this, in all, gives no names.
const MAX_MATCHES: usize = 50_000_000;

/// The names of some sampled addresses of one process, as far as its list has been read.
pub struct Naming<'a> {
    code: &'a [GeneratedCode],
    names: Vec<Name>,
    matches: usize,
}

#[derive(Clone)]
enum Name {
    NotListed,
    Listed(Rc<str>),
    /// Several functions were there, and the list does not say when.
    Ambiguous,
}

impl<'a> Naming<'a> {
    /// `code` must be in the order of its addresses.
    pub fn new(code: &'a [GeneratedCode]) -> Self {
        Self { code, names: vec![Name::NotListed; code.len()], matches: 0 }
    }

    /// Takes the list's next function, which is there from `loaded_ns` on if that is known. A `name` of `None`
    /// stands for code whose name the list does not give.
    pub(super) fn add(&mut self, start: u64, length: u64, name: Option<&[u8]>, loaded_ns: Option<u64>) {
        let first = self.code.partition_point(|code| code.address < start);
        let end = self.code.partition_point(|code| code.address < start.saturating_add(length));
        self.matches = self.matches.saturating_add(end.saturating_sub(first));
        if first >= end || self.matches > MAX_MATCHES {
            return;
        }
        let new: Option<Rc<str>> = name.map(|name| String::from_utf8_lossy(name).into());
        for (code, known) in self.code[first..end].iter().zip(&mut self.names[first..end]) {
            let is_right = match (loaded_ns, &*known) {
                (Some(loaded_ns), _) if loaded_ns > code.time_ns => continue,
                (Some(_), _) | (None, Name::NotListed) => true,
                (None, Name::Listed(old)) => new.as_ref() == Some(old),
                (None, Name::Ambiguous) => false,
            };
            *known = new.clone().filter(|_| is_right).map_or(Name::Ambiguous, Name::Listed);
        }
    }

    /// Returns the name of the address with this index.
    pub fn name(&self, index: usize) -> Option<&str> {
        match &self.names[index] {
            Name::Listed(name) if self.matches <= MAX_MATCHES => Some(name),
            _ => None,
        }
    }
}
