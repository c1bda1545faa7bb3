//! Tests of the pprof writer, mainly of how it fits a profile to its limits.

use std::collections::BTreeMap;

use super::fit::MERGED_ROOT;
use super::*;
use crate::synthetic::profile_of;

/// Decodes a profile into its stacks, root first, each with its number of samples.
fn stacks_of(bytes: &[u8]) -> BTreeMap<Vec<String>, u64> {
    let profile = proto::Profile::decode(bytes).unwrap();
    let name = |&location: &u64| {
        let function = profile.locations[location as usize - 1].lines[0].function;
        profile.strings[profile.functions[function as usize - 1].name as usize].clone()
    };
    let stack = |sample: &proto::Sample| sample.locations.iter().rev().map(name).collect();
    let stacks = BTreeMap::from_iter(profile.samples.iter().map(|it| (stack(it), it.values[0])));
    assert_eq!(stacks.len(), profile.samples.len());
    stacks
}

fn written(profile: &Profile, limits: Limits) -> Vec<u8> {
    let chosen = ChosenEvent::plain();
    let options = PprofOptions {
        inlines: false,
        span: 0..1,
        comments: Vec::new(),
        is_for_fleet: true,
        limits,
    };
    let mut bytes = Vec::new();
    write_pprof(&mut bytes, profile, &chosen, &options).unwrap();
    bytes
}

fn by_leaf(stacks: &BTreeMap<Vec<String>, u64>) -> BTreeMap<&str, u64> {
    let mut totals = BTreeMap::new();
    for (stack, samples) in stacks {
        *totals.entry(stack.last().unwrap().as_str()).or_default() += samples;
    }
    totals
}

/// A profile with 3,000 random stacks of one sample each, and one stack of 50 samples.
fn varied_profile(functions: usize) -> Profile {
    let names = Vec::from_iter((0..functions).map(|number| format!("function_{number}")));
    let mut random = fastrand::Rng::with_seed(7);
    let rare = (0..3000).map(|_| Vec::from_iter((0..12).map(|_| random.usize(..functions))));
    let stacks = Vec::from_iter(rare.chain(std::iter::repeat_n(vec![0, 1, 2], 50)));
    profile_of(&Vec::from_iter(names.iter().map(String::as_str)), &stacks)
}

#[test]
fn merging_keeps_the_total_the_frequent_stacks_and_each_functions_own_samples() {
    let profile = varied_profile(20);
    let all = written(&profile, Limits::NONE);
    let whole = stacks_of(&all);
    assert_eq!(written(&profile, Limits { samples: 3001, bytes: 2 * all.len() }), all);
    for limits in
        [Limits { samples: 3000, ..Limits::NONE }, Limits { bytes: 30_000, ..Limits::NONE }]
    {
        let bytes = written(&profile, limits);
        let merged = stacks_of(&bytes);
        assert!(merged.len() <= limits.samples && bytes.len() <= limits.bytes, "{limits:?}");
        assert_eq!(by_leaf(&merged), by_leaf(&whole));
        assert_eq!(merged[&["function_0", "function_1", "function_2"].map(String::from)[..]], 50);
        let (rare, kept): (Vec<_>, Vec<_>) = merged.iter().partition(|it| it.0[0] == MERGED_ROOT);
        assert!(kept.iter().all(|(stack, samples)| whole[*stack] == **samples));
        let samples: u64 = rare.iter().map(|it| it.1).sum();
        let comment = format!("the {samples} rarest stacks, with {samples} samples");
        assert!(String::from_utf8_lossy(&bytes).contains(&comment), "{comment}");
    }
}

#[test]
fn the_total_is_kept_when_even_the_leaves_are_too_many() {
    let stacks = stacks_of(&written(&varied_profile(400), Limits { samples: 200, ..Limits::NONE }));
    assert!(stacks.len() <= 200 && stacks.contains_key(&vec![MERGED_ROOT.to_owned()]));
    assert_eq!(stacks.values().sum::<u64>(), 3050);
}

#[test]
fn sample_types_are_names_that_collectors_accept() {
    let events = ["page-faults:u", "sched:sched_switch", "cpu/event=0x3c/", "9p:read", "samples"];
    assert_eq!(
        events.map(sample_type),
        ["page_faults_u", "sched_sched_switch", "cpu_event_0x3c", "event_9p_read", "event_samples"]
    );
}
