//! The form in which a [`Profile`] is written, which takes less than half the bytes of its plain encoding.
//!
//! As in `frame.rs`, a field or a column that has been released is never reordered or removed.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::columns::{ColumnReader, ColumnWriter, add_difference, difference};
use super::location::{FileOffset, Location, Module};
use super::profile::{Profile, Sample, StackNode, ThreadEntry};

#[derive(Serialize, Deserialize)]
pub struct PackedProfile<'a> {
    threads: Cow<'a, [ThreadEntry]>,
    modules: Cow<'a, [Module]>,
    /// The locations that are in no module.
    other_locations: Vec<Location>,
    location_count: usize,
    node_count: usize,
    sample_count: usize,
    /// This is padded to a byte for each location, node and sample, so that a small file cannot make its reader
    /// allocate much.
    #[serde(borrow)]
    columns: Cow<'a, [u8]>,
}

/// The last offset in each module, from which the next one counts. Modules whose numbers are congruent share one.
struct LastOffsets([u64; 64]);

impl LastOffsets {
    fn new() -> Self {
        Self([0; 64])
    }

    fn of(&mut self, module: u32) -> &mut u64 {
        &mut self.0[module as usize % self.0.len()]
    }
}

impl<'a> PackedProfile<'a> {
    pub fn of(profile: &'a Profile) -> Self {
        let Profile { threads, modules, locations, nodes, samples } = profile;
        let (mut places, mut offsets, mut other_locations) = (Vec::new(), Vec::new(), Vec::new());
        let mut last_offsets = LastOffsets::new();
        for location in locations {
            if let Location::Native { module, offset } = *location {
                places.push(u64::from(module) + 1);
                offsets.push(difference(offset.0, std::mem::replace(last_offsets.of(module), offset.0)));
            } else {
                places.push(0);
                other_locations.push(location.clone());
            }
        }
        let mut writer = ColumnWriter::default();
        writer.write(&places);
        writer.write(&offsets);
        let of_nodes: [fn(&StackNode) -> u32; 2] = [|node| node.caller_distance, |node| node.location];
        for field in of_nodes {
            writer.write(&Vec::from_iter(nodes.iter().map(|node| field(node).into())));
        }
        let of_samples: [fn(&Sample) -> u64; 5] = [
            |sample| sample.after_us,
            |sample| sample.thread.into(),
            |sample| sample.cpu.into(),
            |sample| sample.whole.into(),
            |sample| sample.weight,
        ];
        for field in of_samples {
            writer.write(&Vec::from_iter(samples.iter().map(field)));
        }
        write_sampled_nodes(&mut writer, samples);
        let mut columns = writer.finish();
        columns.resize(columns.len().max(locations.len() + nodes.len() + samples.len()), 0);
        Self {
            threads: threads.into(),
            modules: modules.into(),
            other_locations,
            location_count: locations.len(),
            node_count: nodes.len(),
            sample_count: samples.len(),
            columns: columns.into(),
        }
    }

    /// Returns `None` if the columns are damaged.
    pub fn unpack(self) -> Option<Profile> {
        let entries = self.location_count.checked_add(self.node_count)?.checked_add(self.sample_count)?;
        if entries > self.columns.len() {
            return None;
        }
        let mut reader = ColumnReader::new(&self.columns);
        Some(Profile {
            locations: read_locations(&mut reader, self.location_count, self.other_locations)?,
            nodes: read_nodes(&mut reader, self.node_count)?,
            samples: read_samples(&mut reader, self.sample_count)?,
            threads: self.threads.into_owned(),
            modules: self.modules.into_owned(),
        })
    }
}

/// A new stack's node is just above the highest one so far, and an old stack's can be any. So each gets a column.
fn write_sampled_nodes(writer: &mut ColumnWriter, samples: &[Sample]) {
    let (mut rises, mut others, mut highest) = (Vec::new(), Vec::new(), 0);
    for sample in samples {
        rises.push(sample.node.saturating_sub(highest).into());
        if sample.node > highest {
            highest = sample.node;
        } else {
            others.push(sample.node.into());
        }
    }
    writer.write(&rises);
    writer.write(&others);
}

fn read_sampled_nodes(reader: &mut ColumnReader<'_>, count: usize) -> Option<Vec<u64>> {
    let mut nodes = reader.read(count)?;
    let mut others = reader.read(nodes.iter().filter(|rise| **rise == 0).count())?.into_iter();
    let mut highest = 0_u64;
    for node in &mut nodes {
        highest = highest.checked_add(*node)?;
        *node = if *node == 0 { others.next()? } else { highest };
    }
    Some(nodes)
}

fn read_locations(
    reader: &mut ColumnReader<'_>,
    count: usize,
    others: Vec<Location>,
) -> Option<Vec<Location>> {
    let places = reader.read(count)?;
    let mut offsets = reader.read(count.checked_sub(others.len())?)?.into_iter();
    let (mut others, mut last_offsets) = (others.into_iter(), LastOffsets::new());
    let mut locations = Vec::with_capacity(count);
    for place in places {
        let Some(module) = place.checked_sub(1) else {
            locations.push(others.next()?);
            continue;
        };
        let module = module.try_into().ok()?;
        let offset = last_offsets.of(module);
        *offset = add_difference(*offset, offsets.next()?);
        locations.push(Location::Native { module, offset: FileOffset(*offset) });
    }
    Some(locations)
}

fn read_nodes(reader: &mut ColumnReader<'_>, count: usize) -> Option<Vec<StackNode>> {
    let (distances, locations) = (reader.read(count)?, reader.read(count)?);
    let mut nodes = Vec::with_capacity(count);
    for (distance, location) in distances.into_iter().zip(locations) {
        nodes.push(StackNode {
            caller_distance: distance.try_into().ok()?,
            location: location.try_into().ok()?,
        });
    }
    Some(nodes)
}

fn read_samples(reader: &mut ColumnReader<'_>, count: usize) -> Option<Vec<Sample>> {
    let [delays, threads, cpus, wholes, weights] = [(); 5].map(|()| reader.read(count));
    let (delays, threads, cpus, wholes, weights) = (delays?, threads?, cpus?, wholes?, weights?);
    let nodes = read_sampled_nodes(reader, count)?;
    let mut samples = Vec::with_capacity(count);
    for index in 0..count {
        samples.push(Sample {
            after_us: delays[index],
            thread: threads[index].try_into().ok()?,
            cpu: cpus[index].try_into().ok()?,
            node: nodes[index].try_into().ok()?,
            whole: wholes[index] != 0,
            weight: weights[index],
        });
    }
    Some(samples)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn native(module: u32, offset: u64) -> Location {
        Location::Native { module, offset: FileOffset(offset) }
    }

    fn example() -> Profile {
        let sample = |index: u32| Sample {
            after_us: 1000 + u64::from(index % 7),
            thread: index % 2,
            cpu: 3,
            node: index % 5,
            whole: index != 9,
            weight: 0,
        };
        Profile {
            locations: vec![
                native(0, 0x1234),
                Location::Unknown,
                native(64, u64::MAX - 9),
                native(0, 0x1200),
            ],
            nodes: Vec::from_iter((0..5).map(|index| StackNode { caller_distance: index, location: 3 })),
            samples: Vec::from_iter((0..200).map(sample)),
            ..Profile::default()
        }
    }

    #[test]
    fn a_profile_is_unpacked_as_it_was() {
        for profile in [example(), Profile::default()] {
            assert_eq!(PackedProfile::of(&profile).unpack().as_ref(), Some(&profile));
        }
        assert!(PackedProfile::of(&example()).columns.len() < 200 * 2);
    }

    #[test]
    fn a_few_bytes_cannot_stand_for_many_samples() {
        let mut profile = example();
        profile.samples = vec![profile.samples[0]; 500];
        assert_eq!(PackedProfile::of(&profile).unpack().as_ref(), Some(&profile));
        assert_eq!(PackedProfile { sample_count: 1 << 40, ..PackedProfile::of(&profile) }.unpack(), None);
    }
}
