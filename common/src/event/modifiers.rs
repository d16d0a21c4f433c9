//! The letters that follow an event or a group, as in `cycles:upp`. perf-list(1) defines them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::error::SpellingError;

/// The highest value of `perf_event_attr::precise_ip`.
const MAX_PRECISE: u8 = 3;

/// The privilege levels in which an event is counted, as perf's `:u` and `:k` modifiers choose them.
/// The order of the variants is part of the protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Level {
    /// Neither is given. The event counts in user mode, and in the kernel too if this user may see it.
    #[default]
    Permitted,
    User,
    Kernel,
    Both,
}

impl Level {
    fn plus(self, other: Self) -> Self {
        match (self, other) {
            (level, Self::Permitted) | (Self::Permitted, level) => level,
            (own, other) if own == other => own,
            _ => Self::Both,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Modifiers {
    pub level: Level,
    /// `h` counts in the hypervisor. Like `u` and `k`, it leaves out the levels that are not named.
    pub hypervisor: bool,
    /// `G` counts while a KVM guest runs, and without `H` only then.
    pub guest: bool,
    /// `H` counts while no KVM guest runs, and without `G` only then.
    pub host: bool,
    /// `I` leaves out the time in which the CPU is idle.
    pub non_idle: bool,
    /// The number of `p`s, which bounds the skid of a sample's address.
    pub precise: u8,
    /// `P` samples as precisely as the PMU can.
    pub most_precise: bool,
    /// `S` puts the counts of the event's group into each sample.
    pub reads_group: bool,
    /// `D` keeps the event and its group on the PMU at all times.
    pub pinned: bool,
    /// `W` has the members of a group counted separately if they cannot be counted together.
    pub weak: bool,
    /// `e` keeps other events off the PMU while this one and its group are on it.
    pub exclusive: bool,
}

impl Modifiers {
    pub fn of_level(level: Level) -> Self {
        Self { level, ..Self::default() }
    }

    /// Parses modifiers without their colon. Letter case matters, except for `u` and `k`.
    pub(super) fn parse(letters: &str) -> Result<Self, SpellingError> {
        let mut parsed = Self::default();
        for letter in letters.chars() {
            let before = parsed;
            match letter {
                'u' | 'U' => parsed.level = parsed.level.plus(Level::User),
                'k' | 'K' => parsed.level = parsed.level.plus(Level::Kernel),
                'h' => parsed.hypervisor = true,
                'G' => parsed.guest = true,
                'H' => parsed.host = true,
                'I' => parsed.non_idle = true,
                'p' if parsed.precise == MAX_PRECISE => return Err(SpellingError::TooPrecise),
                'p' => parsed.precise += 1,
                'P' => parsed.most_precise = true,
                'S' => parsed.reads_group = true,
                'D' => parsed.pinned = true,
                'W' => parsed.weak = true,
                'e' => parsed.exclusive = true,
                'b' | 'R' | 'X' => return Err(SpellingError::PerfOnlyModifier(letter)),
                _ => return Err(SpellingError::UnknownModifier(letter)),
            }
            if parsed == before {
                return Err(SpellingError::RepeatedModifier(letter));
            }
        }
        Ok(parsed)
    }

    /// Adds a group's modifiers to those of a member, as perf does.
    pub(super) fn plus(self, group: Self) -> Result<Self, SpellingError> {
        let precise = self.precise + group.precise;
        if precise > MAX_PRECISE {
            return Err(SpellingError::TooPrecise);
        }
        Ok(Self {
            level: self.level.plus(group.level),
            hypervisor: self.hypervisor || group.hypervisor,
            guest: self.guest || group.guest,
            host: self.host || group.host,
            non_idle: self.non_idle || group.non_idle,
            precise,
            most_precise: self.most_precise || group.most_precise,
            reads_group: self.reads_group || group.reads_group,
            pinned: self.pinned || group.pinned,
            weak: self.weak || group.weak,
            exclusive: self.exclusive || group.exclusive,
        })
    }

    /// Returns only the modifiers that change what is counted.
    pub(super) fn filters(self) -> Self {
        let Self { level, hypervisor, guest, host, non_idle, .. } = self;
        Self { level, hypervisor, guest, host, non_idle, ..Self::default() }
    }

    /// Whether `u`, `k` or `h` is given.
    pub fn names_levels(self) -> bool {
        self.level != Level::Permitted || self.hypervisor
    }

    /// Whether nothing but `u` and `k` is given.
    pub(super) fn is_only_level(self) -> bool {
        self == Self::of_level(self.level)
    }
}

/// The letters have a fixed order, so that an event has the same name however they were typed.
impl fmt::Display for Modifiers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letters = [
            ("u", matches!(self.level, Level::User | Level::Both)),
            ("k", matches!(self.level, Level::Kernel | Level::Both)),
            ("h", self.hypervisor),
            ("G", self.guest),
            ("H", self.host),
            ("I", self.non_idle),
            ("p", self.precise >= 1),
            ("p", self.precise >= 2),
            ("p", self.precise >= 3),
            ("P", self.most_precise),
            ("S", self.reads_group),
            ("D", self.pinned),
            ("W", self.weak),
            ("e", self.exclusive),
        ];
        for (letter, is_given) in letters {
            if is_given {
                f.write_str(letter)?;
            }
        }
        Ok(())
    }
}
