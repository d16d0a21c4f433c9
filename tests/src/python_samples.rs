//! Reads the Python frames of `tests/hosts/frames.py` from a recording, and checks them against its source.

use std::fs;

use perftap_common::recording::frame::{Location, Mark, PythonLine};
use perftap_common::recording::window_file::WindowFile;

use crate::Lab;
use crate::stage::line_with;

/// The Python side of one sample.
#[derive(Debug)]
pub struct PythonSample {
    /// These are innermost first.
    pub frames: Vec<PythonLine>,
    pub is_unread: bool,
    /// Whether the sample is in zlib, which only the two leaves call.
    pub is_in_zlib: bool,
    pub thread: String,
}

impl PythonSample {
    /// Returns the samples of the lab's latest window.
    pub fn all_in(lab: &Lab) -> Vec<Self> {
        let files = lab.files("rec");
        let latest = files.last().unwrap().parent();
        let mut samples = Vec::new();
        for path in files.iter().filter(|path| path.parent() == latest) {
            let profile = WindowFile::read(&fs::read(path).unwrap()).unwrap().profile;
            for sample in &profile.samples {
                let thread = profile.threads[sample.thread as usize].name.clone();
                let mut read = Self { frames: Vec::new(), is_unread: false, is_in_zlib: false, thread };
                for location in profile.stack(sample.node) {
                    match &profile.locations[location as usize] {
                        Location::Python(line) => read.frames.push((**line).clone()),
                        Location::Mark(Mark::UnreadPython) => read.is_unread = true,
                        Location::Native { module, .. } => {
                            let path = String::from_utf8_lossy(&profile.modules[*module as usize].path);
                            read.is_in_zlib |= path.contains("/libz.") || path.contains("/libz-ng.");
                        }
                        _ => {}
                    }
                }
                samples.push(read);
            }
        }
        samples
    }

    /// Whether some frame is of a function whose qualified name ends in `name`.
    pub fn is_under(&self, name: &str) -> bool {
        self.frames.iter().any(|frame| frame.function.ends_with(name))
    }

    pub fn is_on_line(&self, line: u32) -> bool {
        self.frames.first().is_some_and(|frame| frame.file.ends_with("/frames.py") && frame.line == line)
    }
}

/// Returns the number of the line of `frames.py` that has the comment "line of `what`".
pub fn line_of(what: &str) -> u32 {
    line_with("frames.py", &format!("# line of {what}"))
}

/// How the samples in zlib of the lab's latest window compare with what the source says of them.
#[derive(Debug, Default)]
pub struct Proof {
    /// The number of those samples that have Python frames.
    pub checked: usize,
    /// A description of each that has a wrong line, a wrong caller, or its frames in a wrong place.
    pub wrong: Vec<String>,
}

impl Proof {
    pub fn of(lab: &Lab) -> Self {
        let mut proof = Self::default();
        let lines = [line_of("a"), line_of("b")];
        for sample in PythonSample::all_in(lab).iter() {
            let is_checked =
                sample.is_in_zlib && !sample.frames.is_empty() && !sample.is_under("_find_and_load");
            if is_checked && !lines.into_iter().any(|line| sample.is_on_line(line)) {
                proof.wrong.push(format!("{sample:?}"));
            }
        }
        let number = lab.report().last().unwrap()["index"].clone();
        for line in lab.sh(&format!("perftap export -w {number} --format folded")).out.lines() {
            let (stack, count) = line.rsplit_once(' ').unwrap();
            let count: usize = count.parse().unwrap();
            let frames: Vec<&str> = stack.split(';').collect();
            let is_in = |function| frames.iter().any(|frame| frame.contains(function));
            let leaf = if is_in("adler32") { 'a' } else { 'b' };
            if (is_in("adler32") || is_in("crc32")) && is_in("py::") {
                proof.checked += count;
                if !is_right(&frames, leaf) {
                    proof.wrong.extend(vec![stack.to_owned(); count]);
                }
            }
        }
        proof
    }
}

/// Whether a folded stack has the Python frames that lead to `leaf`, each just before a frame of the interpreter.
fn is_right(frames: &[&str], leaf: char) -> bool {
    let python: Vec<&str> =
        frames.iter().filter_map(|frame| frame.strip_prefix("py::")?.split(':').next()).collect();
    let is_placed = |pair: &[&str]| {
        !pair[0].starts_with("py::")
            || ["py::", "_PyEval_EvalFrameDefault", "python3"].iter().any(|start| pair[1].starts_with(start))
    };
    let other = if leaf == 'a' { "_b" } else { "_a" };
    python.ends_with(&[&format!("via_{leaf}"), &format!("leaf_{leaf}")])
        && !python.iter().any(|function| function.ends_with(other))
        && (frames.contains(&"[truncated]") || frames.windows(2).all(is_placed))
}
