//! The code that has no function name, in the JSON. It has all that another tool needs to look the names up.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::analysis::Profile;
use crate::analysis::stack_sums::StackSums;

/// One instruction without a name.
#[derive(Serialize)]
pub struct UnnamedAddressJson<'a> {
    /// The offset in the module's file, or for the kernel the address.
    offset: u64,
    /// The placeholder that it has in `functions`.
    function: &'a str,
    #[serde(rename = "self")]
    self_samples: u64,
    #[serde(rename = "total")]
    total_samples: u64,
}

/// A module that has unnamed code on some stack.
#[derive(Serialize)]
pub struct UnnamedModuleJson<'a> {
    module: &'a str,
    path: &'a str,
    build_id: Option<&'a str>,
    #[serde(rename = "self")]
    self_samples: u64,
    /// These are sorted by offset.
    addresses: Vec<UnnamedAddressJson<'a>>,
}

impl<'a> UnnamedModuleJson<'a> {
    /// Returns the modules, the one with the most unnamed samples first.
    pub fn all(profile: &'a Profile) -> Vec<Self> {
        let tables = &*profile.tables;
        if !tables.locations.iter().any(|location| location.is_unnamed) {
            return Vec::new();
        }
        let mut sums = StackSums::new(tables.locations.len());
        for (stack_index, (stack, amount)) in profile.stacks.iter().enumerate() {
            sums.add_own(tables.nodes[stack.node as usize].location as usize, amount);
            for index in tables.location_indices(stack.node) {
                sums.add_total(index as usize, stack_index, amount);
            }
        }

        let mut by_module: BTreeMap<u32, Vec<UnnamedAddressJson<'a>>> = BTreeMap::new();
        for (index, (location, amounts)) in tables.locations.iter().zip(sums.finish()).enumerate() {
            if let Some(address) =
                location.address.filter(|_| location.is_unnamed && amounts.total.samples > 0)
            {
                by_module.entry(address.module).or_default().push(UnnamedAddressJson {
                    offset: address.offset.0,
                    function: &tables.functions[tables.own_function(index as u32)].name,
                    self_samples: amounts.own.samples,
                    total_samples: amounts.total.samples,
                });
            }
        }
        let mut modules = Vec::new();
        for (index, mut addresses) in by_module {
            let module = &tables.modules[index as usize];
            addresses.sort_by_key(|address| address.offset);
            modules.push(Self {
                module: &module.name,
                path: &module.path,
                build_id: module.build_id.as_deref(),
                self_samples: addresses.iter().map(|address| address.self_samples).sum(),
                addresses,
            });
        }
        modules.sort_by_key(|module| (Reverse(module.self_samples), module.path));
        modules
    }
}
