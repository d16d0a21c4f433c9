//! Carries a long message over a link as several short lines, called *fragments*.
//!
//! Slurm forwards a task's output in messages of at most 1,024 bytes (`SLURM_IO_MAX_MSG_LEN`). It keeps a
//! shorter line whole, but it cuts a longer one, and `srun` prints other nodes' output between the pieces.
//! So each fragment names its node: it is `perftap+NODE TEXT`, or `perftap=NODE TEXT` if it is the last.

use std::collections::HashMap;

/// The longest line that a helper writes, with its newline.
const MAX_LINE_BYTES: usize = 1000;
const MAX_NODE_BYTES: usize = 255;

const CONTINUED: &[u8] = b"perftap+";
const LAST: &[u8] = b"perftap=";

/// Returns the lines that carry `message`, which must contain no newline.
pub fn split(node: &str, message: &[u8]) -> Vec<u8> {
    if message.len() < MAX_LINE_BYTES {
        return [message, b"\n"].concat();
    }
    let node: Vec<u8> =
        node.bytes().filter(|byte| !byte.is_ascii_whitespace()).take(MAX_NODE_BYTES).collect();
    let mut texts = message.chunks(MAX_LINE_BYTES - LAST.len() - node.len() - " \n".len()).peekable();
    let mut lines = Vec::new();
    while let Some(text) = texts.next() {
        let prefix = if texts.peek().is_some() { CONTINUED } else { LAST };
        lines.extend([prefix, &node, b" ", text, b"\n"].concat());
    }
    lines
}

/// Joins the fragments that arrive on one link.
#[derive(Default)]
pub struct Joiner {
    /// The beginning of each node's current message.
    unfinished: HashMap<Vec<u8>, Vec<u8>>,
}

impl Joiner {
    /// Takes a line without its newline. Returns the message that it completes, or the line itself if it
    /// is not a fragment.
    pub fn push(&mut self, line: Vec<u8>) -> Option<Vec<u8>> {
        let fragment = line.strip_prefix(CONTINUED).or_else(|| line.strip_prefix(LAST)).unwrap_or_default();
        let Some(space) = fragment.iter().position(|byte| *byte == b' ') else { return Some(line) };
        let (node, text) = (&fragment[..space], &fragment[space + 1..]);
        self.unfinished.entry(node.into()).or_default().extend(text);
        if line.starts_with(LAST) { self.unfinished.remove(node) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_of_any_length_survive_being_interleaved() {
        let long_name = "n 2".repeat(200);
        for length in 1..3100 {
            let messages =
                ["é ", "perftap=n1 "].map(|text| Vec::from_iter(text.bytes().cycle().take(length)));
            let messages = messages.map(|message| [b"{", &message[..]].concat());
            let outputs = [split("n1", &messages[0]), split(&long_name, &messages[1])];
            let mut lines = outputs.each_ref().map(|output| output.split_inclusive(|byte| *byte == b'\n'));
            let mut joiner = Joiner::default();
            let mut joined = Vec::new();
            for turn in 0..20 {
                assert_eq!(joiner.push(b"srun: a notice".into()).unwrap(), b"srun: a notice");
                if let Some(line) = lines[turn % 2].next() {
                    assert!(line.len() < 1024);
                    joined.extend(joiner.push(line.strip_suffix(b"\n").unwrap().into()));
                }
            }
            assert!(joined.len() == 2 && messages.iter().all(|message| joined.contains(message)), "{length}");
        }
    }
}
