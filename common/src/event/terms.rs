//! Applies the terms between an event's slashes, as in `cpu/event=0x3c,period=1000/`.

use std::path::Path;

use perf_event_open_sys::bindings as sys;

use super::code::EventCode;
use super::definition::{Event, Rate, Scale};
use super::error::SpellingError;
use super::names;
use super::pmu::PmuDirectory;
use super::syntax::{parse_number, parse_raw, split_outside_brackets};

const MAX_UNIT_BYTES: usize = 32;

/// The terms that every event takes, besides those of its PMU.
const COMMON_TERMS: [&str; 6] = ["config", "config1", "config2", "name", "period", "freq"];

/// The terms of perf's that ask for what perftap always does.
const REDUNDANT_TERMS: [&str; 6] =
    ["inherit", "inherit=1", "no-overwrite", "time", "time=1", "call-graph=dwarf"];

/// The terms of perf's that perftap cannot honour, each with the reason and the remedy.
const REFUSED_TERMS: [(&[&str], &str); 10] = [
    (&["call-graph", "max-stack"], "stacks are always unwound whole, with DWARF; leave it out"),
    (&["stack-size"], "a window has one stack size; give it with --stack-size"),
    (&["inherit", "no-inherit"], "a window always follows new threads; leave it out"),
    (&["overwrite"], "the flight recorder keeps the latest samples; use --last"),
    (&["time"], "every sample has its time; leave it out"),
    (&["nr"], "a window ends at a time or a command; use --for"),
    (&["branch_type"], "a window holds no branch stacks; use the library's Sampler"),
    (&["percore"], "a window has a row for each CPU, and none for a core; leave it out"),
    (&["cpu"], "all events of a window are on the same CPUs; choose them with -C"),
    (
        &["aux-output", "aux-action", "aux-sample-size", "config3"],
        "perftap reads no hardware traces; use perf",
    ),
];

/// An event whose terms are being applied.
pub(super) struct Draft {
    /// The event. Its name is that of the PMU or the event that it began as.
    event: Event,
    /// Whether that name is a PMU's.
    is_named_after_pmu: bool,
    /// The PMU whose own terms the event takes.
    pmu: Option<PmuDirectory>,
    /// The terms as they were typed, if reports must show them to say which event is meant.
    shown_terms: Option<String>,
    /// The value of the `name` term.
    given_name: Option<String>,
}

impl Draft {
    pub fn of_name(name: &str, code: EventCode) -> Self {
        let event = Event::new(name, code);
        Self { event, is_named_after_pmu: false, pmu: None, shown_terms: None, given_name: None }
    }

    pub fn of_pmu(name: &str, kind: u32, pmu: Option<PmuDirectory>) -> Self {
        Self { is_named_after_pmu: true, pmu, ..Self::of_name(name, EventCode::of(kind, 0)) }
    }

    /// Returns a draft whose terms will name a generic event, on whichever PMUs the cores have.
    pub fn of_generic_pmu(name: &str) -> Self {
        Self::of_pmu(name, sys::PERF_TYPE_HARDWARE, None)
    }

    /// Returns `None` if the PMU has no event of this name.
    pub fn of_sysfs_event(pmu: PmuDirectory, name: &str) -> Option<Result<Self, SpellingError>> {
        let name = pmu.event_names().into_iter().find(|known| known.eq_ignore_ascii_case(name))?;
        let mut draft = Self::of_name(&format!("{}/{name}/", pmu.name), EventCode::of(pmu.kind()?, 0));
        draft.pmu = Some(pmu);
        Some(draft.apply_term_or_event(&name).map(|()| draft))
    }

    /// Applies `TERM[=VALUE],...`, from left to right.
    pub fn apply(&mut self, terms: &str) -> Result<(), SpellingError> {
        let before = self.event.code;
        for term in split_terms(terms) {
            self.apply_term_or_event(term)?;
        }
        if self.is_named_after_pmu {
            self.shown_terms = Some(terms.into());
        } else if self.event.code != before {
            // The name of an event from sysfs is `pmu/name/` already, and becomes its first term.
            let (base, shown) = match self.event.name.strip_suffix('/').and_then(|name| name.split_once('/'))
            {
                Some((pmu, name)) => (pmu.to_owned(), format!("{name},{terms}")),
                None => (self.event.name.clone(), terms.to_owned()),
            };
            (self.event.name, self.shown_terms) = (base, Some(shown));
        }
        Ok(())
    }

    /// Returns the event, under a name that ends in the modifiers' `letters` unless the user chose it.
    pub fn finish(self, letters: &str) -> Event {
        let base = &self.event.name;
        let name = match (self.given_name, self.shown_terms) {
            (Some(name), _) => name,
            (None, Some(terms)) => format!("{base}/{terms}/{letters}"),
            (None, None) if letters.is_empty() => base.clone(),
            (None, None) => format!("{base}:{letters}"),
        };
        Event { name, ..self.event }
    }

    /// The name of one of the PMU's events stands for its terms, its scale and its unit.
    fn apply_term_or_event(&mut self, given: &str) -> Result<(), SpellingError> {
        let Some(named) = self.pmu.as_ref().and_then(|pmu| pmu.named_event(given)) else {
            return self.apply_term(given);
        };
        for term in split_terms(&named.terms) {
            self.apply_term(term)?;
        }
        if let Some(factor) = &named.scale {
            self.set_factor(factor)?;
        }
        match &named.unit {
            Some(unit) => self.set_unit(unit),
            None => Ok(()),
        }
    }

    fn apply_term(&mut self, term: &str) -> Result<(), SpellingError> {
        let (key, text) = term.split_once('=').map_or((term, "1"), |(key, text)| (key.trim(), text.trim()));
        if key == "name" {
            self.given_name = Some(text.trim_matches('\'').to_owned());
            return Ok(());
        }
        if let Some(format) = self.pmu.as_ref().and_then(|pmu| pmu.format(key)) {
            return self.set_field(key, &format, text);
        }
        match key.to_ascii_lowercase().as_str() {
            field @ ("config" | "config1" | "config2") => {
                self.set_field(key, &format!("{field}:0-63"), text)?
            }
            "bp_type" => self.event.code.breakpoint_access = number(text)? as u32,
            "period" => self.event.rate = Some(Rate::Period(rate_value(key, text)?)),
            "freq" => self.event.rate = Some(Rate::Hertz(rate_value(key, text)?)),
            "scale" => self.set_factor(text)?,
            "unit" => self.set_unit(text.trim_matches('\''))?,
            // This only ties an event to one of perf's own metrics.
            "metric-id" => {}
            _ if REDUNDANT_TERMS.contains(&term) => {}
            _ => self.apply_event_name(term).ok_or_else(|| self.refusal_of(key))?,
        }
        Ok(())
    }

    /// Applies a term that is a raw code, or on a core's PMU the name of a generic event.
    fn apply_event_name(&mut self, term: &str) -> Option<()> {
        if !self.is_named_after_pmu {
            return None;
        }
        let code = &mut self.event.code;
        if let Some(config) = parse_raw(term) {
            code.config = config;
            return Some(());
        }
        let generic = generic_event(term)?;
        let generic = match &self.pmu {
            Some(pmu) if !pmu.is_core() => return None,
            Some(pmu) if pmu.is_of_hybrid_cpu() => generic.on_core(pmu.kind()?)?,
            _ => generic,
        };
        (code.kind, code.config) = (generic.kind, generic.config);
        Some(())
    }

    fn refusal_of(&self, key: &str) -> SpellingError {
        if let Some((_, why)) = REFUSED_TERMS.iter().find(|(keys, _)| keys.contains(&key)) {
            return SpellingError::RefusedTerm { term: key.into(), why };
        }
        let mut known = self.pmu.as_ref().map(PmuDirectory::term_names).unwrap_or_default();
        known.extend(COMMON_TERMS.map(String::from));
        let nearest = names::nearest(key, known);
        SpellingError::UnknownTerm { owner: self.event.name.clone(), term: key.into(), nearest }
    }

    fn set_field(&mut self, key: &str, format: &str, text: &str) -> Result<(), SpellingError> {
        if format.starts_with("config3") {
            return Err(self.refusal_of("config3"));
        }
        // A named event writes `?` for a value that the user is to give after it.
        let value = if text == "?" { 0 } else { number(text)? };
        set_bits(&mut self.event.code, format, value)
            .ok_or_else(|| SpellingError::ValueTooLarge { value: text.into(), term: key.into() })
    }

    fn set_factor(&mut self, text: &str) -> Result<(), SpellingError> {
        let factor = text.parse::<f64>().ok().filter(|factor| factor.is_finite() && *factor > 0.0);
        self.event.scale.get_or_insert_default().factor =
            factor.ok_or_else(|| SpellingError::Scale(text.into()))?;
        self.drop_neutral_scale();
        Ok(())
    }

    fn set_unit(&mut self, unit: &str) -> Result<(), SpellingError> {
        if unit.len() > MAX_UNIT_BYTES || !can_be_quoted(unit) {
            return Err(SpellingError::Unit(unit.into()));
        }
        self.event.scale.get_or_insert_default().unit = unit.into();
        self.drop_neutral_scale();
        Ok(())
    }

    fn drop_neutral_scale(&mut self) {
        self.event.scale.take_if(|scale| *scale == Scale::default());
    }
}

/// Whether one of `terms` is the name of a generic hardware event.
pub(super) fn has_generic_event(terms: &str) -> bool {
    split_terms(terms).into_iter().any(|term| generic_event(term).is_some())
}

/// Whether `text` can be written between quotes, in a spelling and in a formula.
pub(super) fn can_be_quoted(text: &str) -> bool {
    !text.contains(['\'', '"', ';']) && !text.contains(char::is_control)
}

fn generic_event(name: &str) -> Option<EventCode> {
    names::find(name).map(|(_, code)| code).filter(|code| code.needs_core_pmu())
}

fn split_terms(terms: &str) -> Vec<&str> {
    split_outside_brackets(terms, |c| c == ',')
}

fn number(text: &str) -> Result<u64, SpellingError> {
    parse_number(text).ok_or_else(|| SpellingError::NotANumber(text.into()))
}

/// The kernel refuses a period that has its highest bit set.
fn rate_value(key: &str, text: &str) -> Result<u64, SpellingError> {
    match number(text)? {
        0 => Err(SpellingError::ZeroRate(key.into())),
        value if value >> 63 != 0 => {
            Err(SpellingError::ValueTooLarge { value: text.into(), term: key.into() })
        }
        value => Ok(value),
    }
}

/// Spreads `value` over the bits that a format such as `config:0-7,32-35` names, low bits first.
/// Returns `None` if it does not fit, or if the format is malformed.
fn set_bits(code: &mut EventCode, format: &str, mut value: u64) -> Option<()> {
    let (field, ranges) = format.split_once(':')?;
    let field = match field {
        "config" => &mut code.config,
        "config1" => &mut code.config1,
        "config2" => &mut code.config2,
        _ => return None,
    };
    for range in ranges.split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        for bit in low.parse::<u32>().ok()?..=high.parse::<u32>().ok().filter(|high| *high < 64)? {
            *field = *field & !(1 << bit) | (value & 1) << bit;
            value >>= 1;
        }
    }
    (value == 0).then_some(())
}

/// Returns the code of the event that sysfs calls `name` on the PMU with this `kind`.
pub fn find_on_pmu(devices: &Path, kind: u32, name: &str) -> Option<EventCode> {
    let pmu = PmuDirectory::all(devices).into_iter().find(|pmu| pmu.kind() == Some(kind))?;
    Some(Draft::of_sysfs_event(pmu, name)?.ok()?.event.code)
}
