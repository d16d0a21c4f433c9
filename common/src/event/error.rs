//! The limits on events, and the errors of parsing them.

use std::path::PathBuf;

/// The most events that one window counts.
pub const MAX_EVENTS: usize = 64;

/// The most sets that windows count in rotation.
pub const MAX_SETS: usize = 16;

pub(super) const MAX_NAME_BYTES: usize = 128;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EventError {
    #[error("unknown event {name:?}; the nearest names are {} (`perftap list` shows all)", nearest.join(", "))]
    Unknown { name: String, nearest: Vec<String> },
    #[error("cannot use the event {spelling:?}: {why}")]
    Malformed { spelling: String, why: SpellingError },
    #[error("{0:?} is not a breakpoint; write mem:ADDRESS[/LENGTH][:r|w|rw|x], as in mem:0x601040/8:w")]
    Breakpoint(String),
    #[error("no event is given; name some, as in task-clock,page-faults")]
    Empty,
    #[error("more than {MAX_EVENTS} events are given; spread them over several windows")]
    TooMany,
    #[error("more than {MAX_SETS} sets of events are given; split them between runs")]
    TooManySets,
    #[error("an event's name has more than {MAX_NAME_BYTES} bytes; separate events with commas")]
    TooLong,
}

/// What is wrong with the spelling of one event or group.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SpellingError {
    #[error("{0:?} is no modifier; they are u, k, h, G, H, I, p, P, S, D, W and e")]
    UnknownModifier(char),
    #[error("the modifier {0} is given twice; remove one")]
    RepeatedModifier(char),
    #[error("the modifier {0} chooses a mode of `perf stat` that perftap does not have; leave it out")]
    PerfOnlyModifier(char),
    #[error("the highest precision is ppp; give fewer, or P for the highest that the PMU has")]
    TooPrecise,
    #[error("all modifiers go after one colon, as in cycles:upp")]
    SecondColon,
    #[error("D and e are for a whole group; put them after its }}")]
    NotLeader,
    #[error("a group cannot hold another; write them side by side")]
    NestedGroup,
    #[error("one event is needed here, and this is a group; count the group with -e")]
    GroupForOne,
    #[error("one event is needed here, and this stands for {0}; name one of them")]
    SeveralForOne(usize),
    #[error("perf works it out itself, and every window has it as `seconds`, `user-time` or `system-time`")]
    ToolEvent,
    #[error("its group is not closed; add a }}")]
    UnclosedGroup,
    #[error("it lacks its closing /")]
    UnclosedTerms,
    #[error("a name needs some text, and no quote or semicolon")]
    Name,
    #[error("this machine has no PMU {pmu:?}, and no such event; it has {}", known.join(", "))]
    UnknownPmu { pmu: String, known: Vec<String> },
    #[error("perftap cannot honour {term}, since {why}")]
    RefusedTerm { term: String, why: &'static str },
    #[error("a {0} of 0 takes no samples; give 1 or more, or leave it out")]
    ZeroRate(String),
    #[error("{0:?} is not a scale; give a number above 0, as in 6.1e-5")]
    Scale(String),
    #[error("{0:?} is not a unit; give a short word, as in MiB")]
    Unit(String),
    #[error("{owner} has no {term:?}; the nearest are {}", nearest.join(", "))]
    UnknownTerm { owner: String, term: String, nearest: Vec<String> },
    #[error("{0:?} is not a number; write it like 12 or 0x3c")]
    NotANumber(String),
    #[error("{value} does not fit {term}; give a smaller value")]
    ValueTooLarge { value: String, term: String },
    #[error("tracefs is not mounted; root can mount it with `mount -t tracefs none {mount_point}`")]
    NoTracefs { mount_point: &'static str },
    #[error("this user may not read {}; tracepoints need root", .0.display())]
    TracefsDenied(PathBuf),
}
