//! The kernel's decisions equal the model's. Each run records the same event once unfiltered and
//! once for each filter, so the unfiltered twin shows the fields of the samples that were dropped.
//!
//! `RECORDER_SEED` selects other expressions.

use recorder_tests::faults::{Gated, WANTED};
use recorder_tests::perf_data::{PerfData, Sample};
use recorder_tests::sandbox::Sandbox;
use recorder_tests::{host, sandbox};

use crate::filter_model::{Expression, Generator, OPERATORS, TERMS};

const ALL_FIELDS: &str =
    "-c 1 -P -T -d -W --sample-cpu --phys-data --data-page-size --code-page-size --transaction";

fn start_workload(sandbox: &Sandbox) -> Gated {
    Gated::new(sandbox.spawn("faults -g -t 1 -c 1 20 20"))
}

/// Records `workload` with an unfiltered twin as event 0, and then an event for each filter.
fn record(sandbox: &Sandbox, mut workload: Gated, filters: &[Expression]) -> PerfData {
    let twins = filters.iter().map(|filter| format!("-e minor-faults --filter '{}' ", filter.text));
    let (twins, pid) = (twins.collect::<String>(), workload.tids[0]);
    let recorder = sandbox.attach(&format!("-e minor-faults {twins} {ALL_FIELDS} -m 4M -p {pid}"));
    workload.work();
    recorder.finish().succeeds();
    sandbox.recording()
}

fn generator(sandbox: &Sandbox) -> Generator {
    let usable = TERMS.iter().filter(|term| !term.prepared || host::kernel_is_at_least(6, 3));
    let examples = record(sandbox, start_workload(sandbox), &[]).samples;
    Generator { rng: host::seeded(), terms: usable.collect(), examples }
}

/// Checks one batch of filters, and returns how many of them kept some samples but not all.
fn check(
    sandbox: &Sandbox,
    generator: &mut Generator,
    batch: impl FnOnce(&mut Generator) -> Vec<Expression>,
) -> usize {
    let workload = start_workload(sandbox);
    for (example, &tid) in generator.examples.iter_mut().zip(workload.tids.iter().cycle()) {
        (example.pid, example.tid) = (workload.tids[0], tid);
    }
    let filters = batch(generator);
    let recording = record(sandbox, workload, &filters);
    let stats = sandbox.stats();
    let all: Vec<_> = recording.samples_of(0).collect();
    assert!(all.len() > 120, "{stats:?}");

    let mut selective = 0;
    for (event, filter) in (1..).zip(&filters) {
        // Twins differ in their ids, which every event lists in the same order of tasks and CPUs.
        let as_seen_by_filter = |&sample: &&Sample| {
            let position = recording.events[0].ids.iter().position(|&id| id == sample.id).unwrap();
            Sample { id: recording.events[event].ids[position], ..sample.clone() }
        };
        let expected = identities(all.iter().map(as_seen_by_filter).filter(&filter.holds));
        let kept = identities(recording.samples_of(event).cloned());
        let (text, counts) = (&filter.text, (kept.len(), expected.len()));
        assert!(kept == expected, "{text}: (kept, expected) = {counts:?}, from {:x?}", all[0]);
        assert_eq!(stats.events[event].filtered as usize, all.len() - kept.len(), "{text}");
        selective += usize::from(!kept.is_empty() && kept.len() < all.len());
    }
    selective
}

fn identities(samples: impl Iterator<Item = Sample>) -> Vec<[u64; 4]> {
    let mut identities: Vec<_> = samples.map(|s| [s.id, s.tid, s.ip, s.addr]).collect();
    identities.sort_unstable();
    identities
}

#[test]
fn every_term_with_every_operator() {
    let sandbox = sandbox!(Paired);
    let mut generator = generator(&sandbox);
    let mut selective = 0;
    for term in generator.terms.clone() {
        selective += check(&sandbox, &mut generator, |generator| {
            OPERATORS.into_iter().map(|operator| generator.test(term, operator)).collect()
        });
    }
    assert!(selective >= 8, "only {selective} filters told samples apart");
}

#[test]
fn nested_expressions() {
    let sandbox = sandbox!(Paired);
    let mut generator = generator(&sandbox);
    let batch = |generator: &mut Generator| (0..10).map(|_| generator.filter()).collect();
    let selective: usize = (0..8).map(|_| check(&sandbox, &mut generator, batch)).sum();
    assert!(selective >= 8, "only {selective} filters told samples apart");
}

#[test]
fn time_is_the_recorded_time() {
    const BIT: u32 = 19;
    if !host::kernel_is_at_least(6, 3) {
        return host::not_applicable("needs Linux 6.3");
    }
    let sandbox = sandbox!(Paired);
    let events = format!("-e minor-faults -e minor-faults --filter 'time & {}'", 1 << BIT);
    let recording = sandbox.record(&format!("{events} -c 1 -d -m 4M -- faults 4000 0"));
    assert!(recording.samples_of(1).all(|sample| sample.time >> BIT & 1 == 1));

    // Each twin reads the clock itself, so their times differ. But both lie between the times of
    // the previous fault and the next.
    let all: Vec<_> = recording.samples_of(0).filter(|s| WANTED.contains(&s.addr)).collect();
    let kept: Vec<_> = recording.samples_of(1).map(|sample| sample.addr).collect();
    let mut verdicts = Vec::new();
    for [before, fault, after] in all.array_windows() {
        if before.time >> BIT == after.time >> BIT {
            verdicts.push(kept.contains(&fault.addr));
            assert_eq!(verdicts.last(), Some(&(fault.time >> BIT & 1 == 1)), "{fault:?}");
        }
    }
    assert!(verdicts.contains(&true) && verdicts.contains(&false));
}
