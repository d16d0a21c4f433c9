//! What the unwinder asks about the sampled process. All of its I/O is behind [`CodeLookup`].

use perftap_common::recording::frame::Mark;

use super::arch::Arch;
use super::inference_cache::Inferences;
use super::plain_rule::PlainPoint;
use super::step::Step;
use crate::proc::Address;

/// Tells the unwinder what code is at an address of the sampled process.
pub trait CodeLookup {
    /// Returns `None` if no code is known to be at `address`.
    fn look_up(&mut self, address: Address) -> Option<CodePoint>;

    /// Does the same for code whose step is plain.
    fn look_up_plain(&mut self, arch: Arch, address: Address) -> Option<PlainPoint> {
        let CodePoint { location, step } = self.look_up(address)?;
        PlainPoint::of(arch, location, &step)
    }

    /// Returns the number of the location that stands for every address of no known code.
    fn unknown_location(&mut self) -> u32;

    /// Returns the number of a mark's location.
    fn mark(&mut self, mark: Mark) -> u32;

    /// Reads up to `length` bytes. A module's code comes from its file. Anything else comes from the process's
    /// memory, which may have changed since the sample.
    fn read(&mut self, address: Address, length: u64) -> Option<Vec<u8>>;

    /// Returns the cache that goes with the numbers of the locations.
    fn inferences(&mut self) -> &mut Inferences;
}

/// What is known about one address of code.
#[derive(Clone, Debug)]
pub struct CodePoint {
    /// The number of the address's location in the recording.
    pub location: u32,
    pub step: Step,
}
